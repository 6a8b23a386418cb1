"""What a piece of work needs of a machine, and what machines have."""

from dataclasses import dataclass

from farm.builder.toolchain import Toolchain
from farm.compat.gpus import gpu_model, same_gpu
from farm.compat.versions import numbers, runtime_title, starts_with
from farm.records import CLASSIC
from farm.system.cuda import Gpu


@dataclass(frozen=True)
class Node:
    """A machine as it was probed. `problems` says why an image or interpreter gave no toolchain."""

    id: str
    name: str
    os: str = "linux"
    arch: str = "x86_64"
    l4t: str | None = None
    cpus: int = 1
    memory: int = 0
    gpus: tuple[Gpu, ...] = ()
    toolchains: tuple[Toolchain, ...] = ()
    problems: tuple[tuple[str, str], ...] = ()

    def describe(self, with_gpus: bool = True) -> str:
        gpus = sorted({f"{gpu_model(gpu.name)} (CC {gpu.cc})" for gpu in self.gpus}) or ["no GPU"]
        toolchains = dict.fromkeys(map(_with_lean, self.toolchains)) or ["no TensorRT"]
        hardware = ", ".join([*(gpus if with_gpus else ()), f"{self.os} {self.arch}"])
        return f"{hardware}, with {', '.join(toolchains)}"


def _with_lean(toolchain: Toolchain) -> str:
    return toolchain.title + (
        " (no lean runtime)" if toolchain.runtime == CLASSIC and not toolchain.lean else ""
    )


@dataclass(frozen=True)
class Requirements:
    """What a task needs of a node: a GPU of one of `ccs`, or none if that is empty, and a toolchain.

    `version` may be a prefix. With no `runtime` it needs no TensorRT, and runs on any architecture.
    `memory` is the least that the node must have, in bytes. `lean` asks for TensorRT's lean runtime too.
    """

    runtime: str | None
    version: str = ""
    cuda: int | None = None
    ccs: tuple[str, ...] = ()
    gpu: str | None = None
    os: str | None = None
    arch: str = "x86_64"
    l4t: str | None = None
    image: str | None = None
    memory: int = 0
    lean: bool = False

    def takes_gpu(self, gpu: Gpu | None) -> bool:
        if gpu is None:
            return not self.ccs
        return gpu.cc in self.ccs and (self.gpu is None or same_gpu(self.gpu, gpu.name))

    def takes_hardware(self, node: Node) -> bool:
        # Work that needs no TensorRT may also run on a GPU node that advertises no CPUs.
        has_cpu = node.cpus > 0 or (self.runtime is None and bool(node.gpus))
        return (
            (self.runtime is None or node.arch == self.arch)
            and self.os in (None, node.os)
            and node.memory >= self.memory
            and (self.l4t is None or numbers(self.l4t)[:2] == numbers(node.l4t or "")[:2])
            and (any(map(self.takes_gpu, node.gpus)) if self.ccs else has_cpu)
        )

    def toolchains_on(self, node: Node) -> list[Toolchain]:
        """The node's toolchains that will do. An image is taken only where no local one will."""
        fitting = [
            toolchain
            for toolchain in node.toolchains
            if toolchain.runtime == self.runtime
            and starts_with(toolchain.version, self.version)
            and self.cuda in (None, toolchain.cuda)
            and toolchain.image in (None, self.image)
            and (toolchain.lean or not self.lean)
        ]
        return [toolchain for toolchain in fitting if toolchain.image is None] or fitting

    def toolchain_on(self, node: Node) -> Toolchain | None:
        return max(self.toolchains_on(node), key=lambda found: numbers(found.version), default=None)

    def met_by(self, node: Node) -> bool:
        return self.takes_hardware(node) and (self.runtime is None or bool(self.toolchains_on(node)))

    def describe(self) -> str:
        if self.runtime is None:
            return "a CPU"
        toolchain = " ".join(filter(None, (runtime_title(self.runtime), self.version)))
        toolchain += f" for CUDA {self.cuda}" if self.cuda else ""
        toolchain += " with its lean runtime (pip's tensorrt-lean, of the same version)" if self.lean else ""
        gpu = f"a GPU of CC {' or '.join(self.ccs)}" if self.ccs else "a CPU"
        platform = " ".join(filter(None, (self.os, self.arch, self.l4t and f"L4T {self.l4t}")))
        return f"{toolchain} and {f'{self.gpu} (CC {self.ccs[0]})' if self.gpu else gpu} on {platform}"
