"""Adopting an engine that was built elsewhere."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from farm.compat.device import Device
from farm.compat.precisions import clean_precision
from farm.compat.versions import clean_runtime
from farm.config.addresses import file_address
from farm.config.fields import clean_name
from farm.deploy.options import DeviceFile, Gpu, find_device
from farm.driver.job_files import reading, require_portable_names
from farm.errors import BadInput, FarmError
from farm.graph.info import GraphTensor, Source
from farm.graph.sources.side_files import find_files
from farm.records import CLASSIC, RTX, Blob, DeclaredTensor, Entry, Manifest, SideFile, SourceRef
from farm.releases.engine_file import open_engine_file
from farm.releases.gates import Gates
from farm.releases.import_merge import with_import
from farm.releases.imported import ImportFlags, built_for, slot_name
from farm.store.channels import (
    DEFAULT_CHANNEL,
    Move,
    Release,
    move_channel,
    read_channel,
    recall,
    require_writable,
)
from farm.store.leases import writing
from farm.store.metadata import split_metadata
from farm.store.options import (
    Channel,
    Noting,
    Waiving,
    Writing,
)
from farm.store.rollouts import require_no_rollout
from farm.store.store import Store, describe_file, resuming_uploads
from farm.util.extras import require
from farm.util.hashing import fingerprint
from farm.util.options import Argument, Option, takes
from farm.util.progress import Progress, transfer


@dataclass(frozen=True)
class ImportOptions(Waiving, Noting, Writing):
    """The options of `import_engine`."""

    file: Annotated[str | os.PathLike[str], Argument("The engine.")]
    _: KW_ONLY
    model: Annotated[str, Option("The name to pull it by.")]
    precision: Annotated[str, Option("The precision that it was built in.")]
    device: DeviceFile = None
    runtime: Annotated[
        str | None, Option("What built it: tensorrt or tensorrt-rtx.", metavar="NAME[=VERSION]")
    ] = None
    gpu: Gpu = 0
    target: Annotated[str | None, Option("Its target. Default: named from the device.")] = None
    variant: Annotated[str | None, Option("The variant of the model that it is.")] = None
    onnx: Annotated[str | os.PathLike[str] | None, Option("The graph that it was built from, to record.")] = (
        None
    )
    files: Annotated[
        str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None,
        Option(
            "A side file, folder, pattern or address, as in a job file; repeatable.",
            metavar="FILE",
            many=True,
        ),
    ] = None
    forward_compatible: Annotated[
        bool, Option("It was built version-compatible.", ("--trt-forward-compatible",))
    ] = False
    same_cc_compatible: Annotated[
        bool, Option("It was built for any GPU of the same CC.", ("--trt-same-cc-compatible",))
    ] = False
    ampere_plus: Annotated[bool, Option("It was built for CC 8.0 and up.")] = False
    channel: Channel = DEFAULT_CHANNEL


@takes(ImportOptions)
def import_engine(options: ImportOptions) -> Entry:
    """Publish an engine file as unchecked. `device` is where it was built; by default, this machine.

    `runtime` is `tensorrt` or `tensorrt-rtx`, with `=VERSION` if the device has another or none.
    """
    path, keys = Path(options.file).expanduser(), options.keys
    note, waivers, runtime = options.note, options.allowed, options.runtime
    channel, progress = options.channel, options.progress
    versioned = runtime if runtime and "=" in runtime else None
    builder = find_device(options.device, versioned, options.gpu, progress)
    name = clean_runtime(runtime) if runtime and not versioned else _only_runtime(builder)
    flags = ImportFlags(options.forward_compatible, options.same_cc_compatible, options.ampere_plus)
    with open_engine_file(path) as offered:
        place, before = built_for(offered, builder, name, flags), fingerprint(offered.plan)
        source = _graph(os.fspath(options.onnx), progress) if options.onnx is not None else None
        metadata, large = split_metadata(offered.metadata or (source.info.metadata if source else {}))
        files = _side_files(options, large)
        entry = Entry(
            model=clean_name(options.model),
            precision=clean_precision(options.precision),
            variant=clean_name(options.variant) if options.variant else "",
            target=slot_name(place) if options.target is None else clean_name(options.target),
            target_version=place.version,
            built_for=place,
            unchecked=place.cc,
            imported=True,
            labels=note.labels,
            metadata=metadata,
            files=tuple(file for *_, file in files),
            **describe_file(offered.plan).to_json(),
        )
        entry = _with_graph(entry, source) if source else entry
        known = read_channel(options.opened, channel)
        require_writable(known, channel, keys)
        if known:
            require_no_rollout(known.step, "import")
        with resuming_uploads(options.opened) as opened, writing(opened, progress) as lease:
            _upload(opened, offered.plan, entry, before, progress)
            entry = entry.model_copy(update={"chunks": opened.put_index(offered.plan)})
            for side_path, hashed_as, file in files:
                _upload(opened, side_path, file, hashed_as, progress)
            gates = Gates(opened, keys, channel, "import", waivers)
            published = entry

            def change(current: Release | None) -> Manifest:
                nonlocal published
                manifest = current.manifest if current else Manifest()
                manifest, published = with_import(entry, manifest, recall(opened, current), channel)
                return manifest

            move = Move(channel, "import", change, gates.admit, gates.step_fields, note, known=known)
            move_channel(lease, move, keys, progress)
    gates.warn(progress)
    return published


def _side_files(options: ImportOptions, metadata: Path | None) -> list[tuple[Path, list[int], SideFile]]:
    """Each with its path, and its fingerprint from before it was hashed."""
    given = options.files
    listed = [given] if isinstance(given, str | os.PathLike) else list(given or ())
    paths, commits = set[tuple[str, Path]](), dict[str, str]()
    for item in listed:
        paths.update(
            find_files(file_address(os.fspath(item), Path()), commits, None, options.progress).items()
        )
    require_portable_names(clean_name(options.model), (name for name, _ in paths))
    files = []
    for name, path in [*sorted(paths), *([(metadata.name, metadata)] if metadata else [])]:
        with reading(path):
            files.append((path, fingerprint(path), SideFile(**dict(describe_file(path)), name=name)))
    return files


def _only_runtime(device: Device) -> str:
    if list(device.runtimes) not in ([CLASSIC], [RTX]):
        raise BadInput(f"Say what built the engine:  --runtime {CLASSIC}  or  --runtime {RTX}")
    return next(iter(device.runtimes))


def _graph(address: str, progress: Progress) -> Source:
    require("build", "onnx")
    from farm.graph.sources.resolve import resolve

    return resolve(address, progress=progress)


def _with_graph(entry: Entry, source: Source) -> Entry:
    fields = {
        "source": SourceRef(address=source.address, revision=source.revision, sha256=source.sha256),
        "graph_inputs": tuple(map(_declared, source.info.inputs)),
        "graph_outputs": tuple(map(_declared, source.info.outputs)),
    }
    return entry.model_copy(update=fields)


def _declared(tensor: GraphTensor) -> DeclaredTensor:
    return DeclaredTensor(
        name=tensor.name,
        dtype=None if tensor.dtype == "unknown" else tensor.dtype,
        shape=tensor.shape and tuple(size if isinstance(size, int) else -1 for size in tensor.shape),
        shape_tensor=tensor.shape_tensor,
    )


def _upload(store: Store, path: Path, blob: Blob, hashed_as: list[int], progress: Progress) -> None:
    changed = FarmError(f"{path} changed during the import. Import it when its build has ended.")
    if fingerprint(path) != hashed_as:
        raise changed
    if store.missing([blob]):
        with transfer("upload", path.name, blob.size, progress) as sent:
            store.put_file(path, sent, blob=blob)
        if fingerprint(path) != hashed_as:
            store.discard(blob.sha256)
            raise changed
