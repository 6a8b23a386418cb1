"""Whether this machine can do its part, with a remedy for whatever is amiss."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal

from farm.builder.containers import container_engine
from farm.builder.toolchain import find_gpus, find_toolchains
from farm.config.options import ApiKey
from farm.errors import BadInput, FarmError
from farm.records import CLASSIC
from farm.store import layout
from farm.store.backends.base import Backend
from farm.store.backends.folder import FolderBackend
from farm.store.options import (
    StoreOption,
)
from farm.store.store import StoreLike, open_store
from farm.util.extras import require
from farm.util.options import Option

if TYPE_CHECKING:
    from farm.cluster.protocol import NodeStatus
    from farm.worker.settings import RunSettings

_BUILD_MODULES = ("ray", "onnx", "onnxruntime", "polygraphy", "huggingface_hub", "psutil")


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor found. A `note` limits what can be done here; a `problem` is broken."""

    topic: str
    state: Literal["ok", "note", "problem"]
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class DoctorResult:
    """All that the doctor found."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.state != "problem" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "findings": [asdict(finding) for finding in self.findings]}


def doctor(
    *,
    store: StoreOption = None,
    address: Annotated[str | None, Option("A running Ray cluster to look at.")] = None,
    api_key: ApiKey = None,
) -> DoctorResult:
    examinations: dict[str, tuple[Callable[[], Iterator[Finding]], str]] = {
        "packages": (_packages, ""),
        "toolchains": (_toolchains, ""),
        "GPUs": (_gpus, "Check the NVIDIA driver with nvidia-smi."),
        "containers": (_containers, ""),
        "cluster": (lambda: _cluster(address, store), "Check the address, and that the head node is up."),
        "store": (lambda: _store(store), "Check --store, the credentials, and the rights in docs/store.md."),
        "hub token": (lambda: _hub_token(api_key), ""),
    }
    findings: list[Finding] = []
    for topic, (examine, remedy) in examinations.items():
        try:
            for finding in examine():
                findings.append(finding)
        except FarmError as error:
            cause, _, advice = str(error).partition("\n")
            findings.append(
                Finding(topic, "problem", cause, remedy if "farm doctor" in advice else advice or remedy)
            )
    return DoctorResult(tuple(findings))


def _packages() -> Iterator[Finding]:
    if missing := [module for module in _BUILD_MODULES if find_spec(module) is None]:
        detail = f"enough to pull; building needs {', '.join(missing)}"
        yield Finding("packages", "note", detail, "Install trt-farm[build].")
    else:
        yield Finding("packages", "ok", "everything for building is installed")


def _toolchains() -> Iterator[Finding]:
    toolchains, problems = find_toolchains()
    for toolchain in toolchains:
        yield Finding("toolchains", "ok", f"{toolchain.title} in {toolchain.python}")
        if toolchain.runtime == CLASSIC and not toolchain.lean:
            detail = f"{toolchain.title} has no lean runtime, so it builds no forward-compatible engines"
            release = toolchain.version.rpartition(".")[0]
            yield Finding(
                "toolchains", "note", detail, f'Install it there:  pip install "tensorrt-lean=={release}.*"'
            )
    for python, problem in problems.items():
        remedy = "Install TensorRT, Polygraphy and NumPy there, or take it out of FARM_TOOLCHAINS."
        yield Finding("toolchains", "problem", f"{python}: {problem}", remedy)
    if not toolchains and not problems:
        remedy = "Install trt-farm[rtx] or trt-farm[tensorrt], or build with --image."
        yield Finding("toolchains", "note", "no TensorRT here", remedy)


def _gpus() -> Iterator[Finding]:
    gpus = find_gpus()
    for index, gpu in enumerate(gpus):
        yield Finding("GPUs", "ok", f"{index}: {gpu.name}, CC {gpu.cc}")
    if not gpus:
        remedy = "For classic TensorRT and for checks, use a GPU machine or --address."
        yield Finding("GPUs", "note", "none: only TensorRT-RTX builds here, unchecked", remedy)


def _containers() -> Iterator[Finding]:
    try:
        yield Finding("containers", "ok", " ".join(container_engine()))
    except FarmError as error:
        yield Finding("containers", "note", str(error), "Install one if you build with --image.")


def _cluster(address: str | None, store: StoreLike) -> Iterator[Finding]:
    if address is None:
        yield Finding("cluster", "ok", "none given: a submit starts its own Ray on loopback")
        return
    require("build", "psutil")
    from farm.cluster.pool import RayPool

    with _with_lease(store) as settings, closing(RayPool(settings, address, lambda event: None)) as pool:
        pool.await_probes()
        for status in sorted(pool.statuses(), key=lambda status: status.node.name):
            yield from _node(status, settings)


@contextmanager
def _with_lease(address: StoreLike) -> Iterator["RunSettings"]:
    """Settings with which nodes try the store, if this machine can put a file there for them to find."""
    from farm.driver.pools import store_settings
    from farm.worker.settings import RunSettings

    settings, key = RunSettings("", diagnose=True), f"{layout.PROBES}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with suppress(FarmError):
            backend = open_store(address).backend
            if not isinstance(backend, FolderBackend) or backend.root.is_dir():
                backend.write(key, b"")
                stack.callback(backend.delete, key)
                settings = RunSettings(
                    backend.url, lease_key=key, store_settings=store_settings(), diagnose=True
                )
        yield settings


def _node(status: "NodeStatus", settings: "RunSettings") -> Iterator[Finding]:
    node = status.node
    if not status.probed:
        yield Finding("cluster", "problem", f"{node.name} does not answer", "See that it is not overloaded.")
        return
    yield Finding("cluster", "ok", f"{node.name}: {node.describe()}")
    for name, problem in node.problems:
        yield Finding("cluster", "problem", f"{name}: {problem}", f"Mend that on {node.name}.")
    if status.store_problem:
        # A node that builds nothing needs the store only to drive a detached submit.
        state: Literal["problem", "note"] = "problem" if node.cpus or node.gpus else "note"
        remedy = f"Check the network and the credentials of {node.name}. A folder must be mounted there."
        yield Finding("store", state, f"{node.name} cannot use it: {status.store_problem}", remedy)
    elif not settings.lease_key:
        remedy = "Give a --store that exists, and that this machine can write."
        yield Finding("store", "note", f"it was not tried from {node.name}", remedy)
    elif node.toolchains or not node.problems:
        yield Finding("store", "ok", f"{node.name} can read and write it")


def _store(address: StoreLike) -> Iterator[Finding]:
    backend = open_store(address).backend
    backend.read(layout.channel_key("latest"))
    root = backend.root if isinstance(backend, FolderBackend) else None
    absent = [folder for folder in (root, *root.parents) if not folder.exists()] if root else []
    if not absent:
        yield Finding("store", "ok", f"{backend.url} can be read")
        yield from _writes(backend)
        return
    remedy = "The first submit makes it. If you meant another, give --store."
    yield Finding("store", "note", f"{backend.url} does not exist yet", remedy)
    try:
        yield from _writes(backend)
    finally:
        for folder in (absent[0] / layout.PROBES, *absent):
            with suppress(OSError):
                folder.rmdir()


def _writes(backend: Backend) -> Iterator[Finding]:
    key = f"{layout.PROBES}{uuid.uuid4().hex}"
    try:
        next(backend.list(layout.CHANNELS), None)
        backend.write(key, b"")
        backend.delete(key)
    except BadInput as error:
        remedy = "That is enough to pull. For a builder's rights, see docs/store.md."
        yield Finding("store", "note", f"it cannot be written: {str(error).splitlines()[0]}", remedy)
        return
    yield Finding("store", "ok", "files can be listed, written and deleted there")
    if backend.honours_conditions():
        yield Finding("store", "ok", "conditional writes are honoured")
    else:
        remedy = "Upgrade the server, or write from one place at a time with --single-writer."
        yield Finding("store", "problem", "conditional writes are ignored", remedy)


def _hub_token(api_key: str | None) -> Iterator[Finding]:
    if find_spec("huggingface_hub") is None:
        return
    import huggingface_hub

    remedy = "For gated models:  hf auth login, or set HF_TOKEN, or give --api-key."
    token = api_key or huggingface_hub.get_token()
    if token is None:
        yield Finding("hub token", "note", "none: public models only", remedy)
        return
    try:
        yield Finding("hub token", "ok", f"valid, for {huggingface_hub.HfApi().whoami(token)['name']}")
    except Exception as error:  # the hub's errors differ by release, and may quote the token
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            yield Finding("hub token", "problem", "the hub refuses it", remedy)
        else:
            yield Finding("hub token", "note", "the hub could not be asked about it", "Check the network.")
