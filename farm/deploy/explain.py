"""The words for a pull that finds nothing, with the way out."""

import json
import re
from collections.abc import Sequence

from farm.compat.device import Device
from farm.compat.gpus import RTX_CCS, cc_of, gpu_model
from farm.compat.rules import incompatibility, is_jetson, version_cautions
from farm.compat.versions import LEAN, runtime_title
from farm.deploy.choose import Choice, EngineQuery, Rejection
from farm.errors import NoEngineFits
from farm.records import CLASSIC, RTX, Entry
from farm.util.text import one_line, suggest


class NothingFits(NoEngineFits):
    """The `NoEngineFits` error, with the reason against each engine."""

    def __init__(self, message: str, rejected: Sequence[Rejection] = ()) -> None:
        super().__init__(message)
        self.rejected = tuple(rejected)
        self.document: dict[str, object] = {"pulled": [], "rejected": [r.to_json() for r in rejected]}


def describe_device(device: Device) -> str:
    runtimes = [f"{runtime_title(name)} {version}" for name, version in sorted(device.runtimes.items())]
    return f"{device.gpu or 'the GPU'} (CC {device.cc}, {', '.join(runtimes) or 'no TensorRT'})"


def describe_model(entry: Entry) -> str:
    return f"{entry.model} ({entry.variant})" if entry.variant else entry.model


def describe_entry(entry: Entry) -> str:
    variant = f" ({entry.variant})" if entry.variant else ""
    return f"{entry.precision}{variant} for {entry.target}"


def slug(*words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")


def target_line(device: Device, runtime: str) -> str:
    """The line of a job file that builds for this device."""
    version, lean = device.runtimes[runtime], runtime == LEAN
    runtime = CLASSIC if lean else runtime
    if runtime == RTX:
        name, fields = slug("cc", device.cc, "rtx"), [f"cc: [{device.cc}]"]
    else:
        model = gpu_model(device.gpu) if device.gpu else None
        name = slug(model or f"cc{device.cc}", "trt" + ".".join(version.split(".")[:2]))
        fields = [f"gpu: {model}"] if model else ["same_cc_compatible: true"]
        fields += [] if model and cc_of(model) else [f"cc: {device.cc}"]
    fields.append(f"version: {json.dumps(version)}")
    fields += ["forward_compatible: true"] if lean else []
    fields += [f"os: {device.os}"] if device.os != "linux" and runtime != RTX else []
    fields += [f"arch: {device.arch}"] if device.arch != "x86_64" else []
    fields += ["external: true"] if is_jetson(device) else []
    return f"{name}: {{runtime: {runtime}, {', '.join(fields)}}}"


def explain(choice: Choice, query: EngineQuery) -> str:
    """Why a model has no engine for the caller."""
    who = describe_device(query.device) if query.device else f'target "{query.target}"'
    labels = [describe_entry(rejection.engine) for rejection in choice.rejected]
    width = max(map(len, labels), default=0)
    rows = [f"  {label:<{width}}   {r.reason}" for label, r in zip(labels, choice.rejected, strict=True)]
    return "\n".join([f'No engine of "{choice.model}" fits {who}:', *rows, *_advice(choice, query)])


def _advice(choice: Choice, query: EngineQuery) -> list[str]:
    entries, device = [rejection.engine for rejection in choice.rejected], query.device
    targets = {entry.target for entry in entries}
    if query.target is not None and query.target not in targets:
        return [f'It has no target "{query.target}". {suggest(query.target, targets)}']
    usable = [entry for entry in entries if query.format.loads_rtx or entry.built_for.runtime != RTX]
    if device is None or any(incompatibility(entry, device) is None for entry in usable):
        return []
    if not device.runtimes:
        built = entries[0].built_for
        return [f"Install TensorRT, or name the one that will load it:  --runtime {built.runtime}=VERSION"]
    used = {entry.built_for.runtime for entry in entries}
    for runtime in sorted(device.runtimes, key=lambda name: (name not in used, name)):
        if runtime != RTX or (device.cc in RTX_CCS and query.format.loads_rtx):
            return [f"Add to your job file:  {target_line(device, runtime)}"]
    cause = f"CC {device.cc}" if query.format.loads_rtx else query.format.title
    return [f"TensorRT-RTX does not serve {cause}. Install TensorRT there, or add --runtime tensorrt=VERSION"]


def cautions(entry: Entry, query: EngineQuery) -> list[str]:
    """What the taker of an engine should know."""
    about, built, device = f'"{entry.model}" ({describe_entry(entry)})', entry.built_for, query.device
    found = [
        f"{about} {doubt}" for doubt in version_cautions(entry, device.runtimes if device else query.runtimes)
    ]
    found += (f"{about} {doubt}" for doubt in query.format.cautions(entry))
    if entry.stale:
        found.append(f"{about} may hold other weights than the model's other engines.")
    if device and device.cuda and built.cuda and device.cuda != built.cuda:
        found.append(
            f"{about} was built with TensorRT for CUDA {built.cuda}, and the device's is for CUDA "
            f"{device.cuda}. It may not load."
        )
    return list(map(one_line, found))
