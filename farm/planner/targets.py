"""Which targets are possible, and what building for each one takes."""

from dataclasses import dataclass, replace

from farm.compat import gpus
from farm.compat.precisions import LEAST_CC, has_precision
from farm.compat.versions import numbers, surely_before
from farm.config.models import TargetConfig
from farm.errors import BadInput
from farm.planner.requirements import Requirements
from farm.records import CLASSIC, RTX
from farm.util.text import suggest

_AMPERE_PLUS_CCS = tuple(cc for cc in gpus.KNOWN_CCS if numbers(cc) >= (8, 0) and cc not in gpus.JETSON_CCS)


@dataclass(frozen=True)
class Defaults:
    """Choices for a whole submit, which a target's own keys override."""

    forward_compatible: bool = False
    same_cc_compatible: bool = False
    image: str | None = None


@dataclass(frozen=True)
class ToolchainVersion:
    """The toolchain that a partial version stands for."""

    version: str
    cuda: int | None = None
    l4t: str | None = None


@dataclass(frozen=True)
class ResolvedTarget:
    """A target with its defaults settled, for one of its compute capabilities at one of its versions.

    `version` starts as `written`, the job file's prefix, and the version resolver makes it exact. `cc` is
    None for an Ampere-plus target that names no GPU. `exempt` lists the submit's flags that it cannot have.
    """

    config: TargetConfig
    runtime: str
    written: str
    version: str
    cc: str | None
    gpu: str | None
    arch: str
    forward_compatible: bool
    same_cc_compatible: bool
    image: str | None
    exempt: tuple[str, ...]
    cuda: int | None = None
    l4t: str | None = None

    @property
    def on_cpu(self) -> bool:
        return self.runtime == RTX and self.cc in gpus.RTX_CCS

    @property
    def cross(self) -> bool:
        """Built on Linux for Windows."""
        return self.runtime == CLASSIC and self.config.os == "windows" and not self.config.external

    @property
    def exact_gpu(self) -> str | None:
        tied = self.runtime == CLASSIC and not self.same_cc_compatible and not self.config.ampere_plus
        return self.gpu if tied else None

    @property
    def requirements(self) -> Requirements:
        return Requirements(
            runtime=self.runtime,
            version=self.version,
            cuda=self.cuda,
            ccs=() if self.on_cpu else (self.cc,) if self.cc else _AMPERE_PLUS_CCS,
            gpu=self.exact_gpu,
            os=None if self.runtime == RTX else "linux" if self.cross else self.config.os,
            arch=self.arch,
            l4t=self.l4t,
            image=self.image,
            lean=self.forward_compatible,
        )

    @property
    def caution(self) -> str | None:
        """A warning for a target that lists the GB10's CC but cannot serve a GB10."""
        if self.config.arch or not _is_gb10_among_others(self.config, self.cc):
            return None
        return (
            f"{self.config.subject} is built for x86_64, so it does not serve the GB10 (CC 12.1), whose CPU "
            "is aarch64. A GB10 needs a target of its own:  gb10: {runtime: tensorrt-rtx, cc: 12.1}"
        )

    def lacks(self, precision: str) -> str | None:
        """Why this target cannot have an engine of that precision."""
        if self.config.ampere_plus and precision in ("fp8", "fp4"):
            return f"an Ampere-plus engine cannot use {precision}"
        if self.cc and not has_precision(self.cc, precision):
            return f"{precision} needs CC {LEAST_CC[precision]} or newer, not {self.cc}"
        first = {"bf16": "9", "fp8": "9", "fp4": "10.8"}.get(precision)
        if self.runtime == CLASSIC and first and surely_before(self.version, first):
            return f"{precision} needs TensorRT {first} or newer"
        return None


def resolve_target(config: TargetConfig, defaults: Defaults) -> list[ResolvedTarget]:
    """Refuses a target that could never be built, or has a key that its runtime would ignore."""
    if config.runtime is None:
        raise BadInput(f"{config.subject} has no runtime.\nAdd:  runtime: tensorrt  (or tensorrt-rtx)")
    gpu, ccs = _hardware(config)
    return [
        _target(config, defaults, version, version, cc, gpu)
        for version in config.version or ("",)
        for cc in ccs
    ]


def at_version(target: ResolvedTarget, toolchain: ToolchainVersion, defaults: Defaults) -> ResolvedTarget:
    """A target at its exact version. The rules that depend on the version are applied again."""
    exact = _target(target.config, defaults, target.written, toolchain.version, target.cc, target.gpu)
    return replace(
        exact, cuda=exact.cuda or toolchain.cuda, l4t=toolchain.l4t if target.cc in gpus.JETSON_CCS else None
    )


def _hardware(config: TargetConfig) -> tuple[str | None, tuple[str | None, ...]]:
    if config.gpu is None:
        if not config.cc and not config.ampere_plus:
            raise BadInput(f"{config.subject} names no GPU.\nAdd:  gpu: L4  or  cc: 8.9")
        for cc in config.cc:
            if cc not in gpus.KNOWN_CCS and numbers(cc) < numbers(gpus.KNOWN_CCS[-1]):
                raise BadInput(
                    f"{config.subject}: no usable GPU has CC {cc}. Known: {', '.join(gpus.KNOWN_CCS)}."
                )
        return None, config.cc or (None,)
    known = gpus.cc_of(config.gpu)
    if known is None and len(config.cc) != 1:
        raise BadInput(
            f'{config.subject}: unknown GPU "{config.gpu}". '
            f"{suggest(gpus.gpu_model(config.gpu), gpus.MODELS)}\n"
            "For a GPU that is not in the table, also give its cc."
        )
    if known and config.cc not in ((), (known,)):
        raise BadInput(f"{config.subject}: {config.gpu} has CC {known}, not {', '.join(config.cc)}. Drop cc.")
    return gpus.gpu_model(config.gpu), (known or config.cc[0],)


def _target(
    config: TargetConfig, defaults: Defaults, written: str, version: str, cc: str | None, gpu: str | None
) -> ResolvedTarget:
    flags, exempt = {}, []
    for key, obstacle in _obstacles(config, version, cc).items():
        own = getattr(config, key)
        if own and obstacle:
            raise BadInput(f"{config.subject} cannot have {key}: {obstacle}.\nRemove that key.")
        asked = getattr(defaults, key) if own is None else own
        flags[key] = asked and not obstacle
        if asked and obstacle:
            exempt.append(f"{key}: {obstacle}")
    target = ResolvedTarget(
        config=config,
        runtime=str(config.runtime),
        written=written,
        version=version,
        cc=cc,
        gpu=gpu,
        arch=config.arch or gpus.default_arch(gpu, None if _is_gb10_among_others(config, cc) else cc),
        forward_compatible=flags["forward_compatible"],
        same_cc_compatible=flags["same_cc_compatible"],
        image=config.image or defaults.image,
        exempt=tuple(exempt),
        cuda=config.cuda,
    )
    if problem := _rtx_problem(target) if config.runtime == RTX else _classic_problem(target):
        raise BadInput(f"{config.subject}: {problem}")
    return target


def _is_gb10_among_others(config: TargetConfig, cc: str | None) -> bool:
    """Whether this is the GB10's CC in an RTX list, whose one engine is for one CPU architecture."""
    return config.runtime == RTX and cc == "12.1" and len(set(config.cc)) > 1


def _obstacles(config: TargetConfig, version: str, cc: str | None) -> dict[str, str | None]:
    """For each compatibility key, why this target cannot have it."""

    def older(release: str) -> str | None:
        return f"it needs TensorRT {release} or newer" if surely_before(version, release) else None

    def below(least: str) -> str | None:
        return f"it needs CC {least} or newer" if cc and numbers(cc) < numbers(least) else None

    if config.runtime == RTX:
        by_cc = "TensorRT-RTX ignores it, and serves the compute capabilities in cc"
        return {
            "forward_compatible": "TensorRT-RTX engines never move between releases",
            "same_cc_compatible": by_cc,
            "ampere_plus": by_cc,
        }
    jetson = "a Jetson has no hardware compatibility" if cc in gpus.JETSON_CCS else None
    wider = "ampere_plus already covers more" if config.ampere_plus else None
    cross = config.os == "windows" and not config.external
    windows = "a build on Linux cannot embed the runtime for Windows (with external: true, Windows builds it)"
    return {
        "forward_compatible": older("8.6") or (windows if cross else None),
        "same_cc_compatible": jetson or wider or below("7.5") or older("10.9"),
        "ampere_plus": jetson or below("8.0") or older("8.6"),
    }


def _rtx_problem(target: ResolvedTarget) -> str | None:
    if target.version and numbers(target.version)[0] >= 8:
        return (
            f"{target.version} is a version of classic TensorRT. "
            "Use runtime: tensorrt, or a version like 1.7."
        )
    if not target.on_cpu and not target.config.allow_unsupported_gpu:
        return (
            f"NVIDIA does not support TensorRT-RTX on CC {target.cc}.\n"
            "Use classic TensorRT:  runtime: tensorrt\n"
            "To try it anyway, on such a GPU:  allow_unsupported_gpu: true"
        )
    if target.cc == "12.1" and surely_before(target.version, "1.5"):
        return f"TensorRT-RTX {target.version} lacks CC 12.1. Use 1.5 or newer."
    return None


def _classic_problem(target: ResolvedTarget) -> str | None:
    version, cc = target.version, target.cc or "8.0"
    first, dropped = gpus.KNOWN_SINCE.get(cc, "8"), gpus.DROPPED_IN.get(cc)
    if target.config.allow_unsupported_gpu:
        return "allow_unsupported_gpu is only for tensorrt-rtx. Remove that key."
    if surely_before(version, first):
        return f"CC {cc} needs TensorRT {first} or newer, not {version}."
    if dropped and numbers(version) >= numbers(dropped):
        return f"TensorRT {dropped} dropped CC {cc}. Give an older version."
    if cc in gpus.JETSON_CCS and (target.config.os, target.arch) != ("linux", "aarch64"):
        return "a Jetson runs linux on aarch64."
    if target.cross and (target.arch != "x86_64" or surely_before(version, "10.2")):
        return (
            "only TensorRT 10.2 or newer builds for Windows on Linux, and only on x86_64.\n"
            "Add:  external: true"
        )
    if target.gpu is None and not target.same_cc_compatible and not target.config.ampere_plus:
        return (
            "a classic engine is tied to one GPU model, and cc names none.\n"
            "Add:  gpu: MODEL  or, from TensorRT 10.9,  same_cc_compatible: true"
        )
    return None
