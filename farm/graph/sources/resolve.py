"""Graphs by address: pinned to their bytes on the driver, and put on a worker's disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import BadInput, FarmError, Transient
from farm.graph.files import check_data_files, check_length, missing_data, reading_graph
from farm.graph.info import GraphSummary, Source, SourceFile
from farm.graph.sources.downloads import (
    NoSuchFile,
    Remote,
    RemoteFile,
    assemble,
    download,
    exclusively,
    holds,
    keep_loose,
    loose_path,
)
from farm.graph.sources.hub import HubFolder, HubOffline
from farm.graph.sources.metadata_cache import recall, remember
from farm.graph.sources.s3 import BucketFolder
from farm.records import Blob
from farm.util.extras import require
from farm.util.hashing import fingerprint, hash_value, remembered_hash
from farm.util.progress import Event, Progress, silent, transfer

if TYPE_CHECKING:
    from farm.store.store import Store


def resolve(address: str, *, token: str | None = None, progress: Progress = silent) -> Source:
    """Pin and inspect the graph at a path, at hf://org/repo[@revision]/path or at s3://bucket/key."""
    if address.startswith("hf://"):
        return _resolve_hub(address, token, progress)
    if address.startswith("s3://"):
        return _resolve_remote(BucketFolder(address), address, None, progress)
    if "://" in address:
        raise BadInput(
            f'"{address}" is not an address that graphs are fetched from.\n'
            "Give a path, hf://org/repo/path/model.onnx or s3://bucket/path/model.onnx."
        )
    return _resolve_local(Path(address).absolute(), progress)


def materialise(
    source: Source, *, token: str | None = None, store: Store | None = None, progress: Progress = silent
) -> Path:
    """The path of the graph, with its external data beside it and all bytes as they were pinned.

    If a local file changes during a build, a second call raises, or returns another path: that of
    the copy from `store`. Either way the build did not read what was planned.
    """
    if not source.is_local:
        return _materialise_remote(source, token, progress)
    if (changed := _first_changed(source)) is None:
        return Path(source.address)
    if store is None:
        raise _changed(changed)

    def fetch(file: SourceFile, path: Path) -> None:
        if store.missing([_blob(file)], private=True):
            raise _changed(changed)
        with transfer("download", str(_local_path(source, file)), file.size, progress) as moved:
            store.get_file(file.sha256, path, moved, private=True)

    return assemble(source, fetch)


def share(source: Source, store: Store, progress: Progress = silent) -> None:
    """Put a local source's files into the store, for workers that cannot see them.

    They are private: an entry names its graph's hash, so any device could fetch a public copy.
    """
    if not source.is_local:
        return
    missing = store.missing(map(_blob, source.files), private=True)
    if missing and (changed := _first_changed(source)):
        raise _changed(changed)
    for file in {file.sha256: file for file in source.files if file.sha256 in missing}.values():
        path = _local_path(source, file)
        with transfer("upload", str(path), file.size, progress) as moved, reading_graph(path, str(path)):
            store.put_file(path, moved, blob=_blob(file), private=True)
        if not holds(path, file):
            store.discard(file.sha256, private=True)
            raise _changed(path)


def token_for(source: Source, given: str | None) -> str | None:
    """The token that another machine needs for a graph: the one `given`, or else the user's saved login.

    The login is not sent for a graph that the hub gives to anyone.
    """
    if not source.address.startswith("hf://"):
        return None
    return given or HubFolder(source.address, None, source.revision).needed_login()


def _source(address: str, revision: str | None, files: Sequence[SourceFile], summary: GraphSummary) -> Source:
    # The names of the data files, and so their order, are part of the graph's bytes.
    digest = hash_value([file.sha256 for file in files]) if len(files) > 1 else files[0].sha256
    return Source(address, revision, digest, tuple(files), summary.info)


def _inspect(path: Path, shown: str) -> GraphSummary:
    """onnx is slow to import, and a submit of graphs that were seen before does without it."""
    require("build", "onnx")
    from farm.graph.inspect import read_summary

    return read_summary(path, shown)


def _resolve_local(path: Path, progress: Progress) -> Source:
    shown = str(path)
    with reading_graph(path, shown):
        before = fingerprint(path)
        files = [SourceFile(path.name, remembered_hash(path), before[0])]
        if (summary := recall(GraphSummary, files[0].sha256)) is None:
            progress(Event("inspect", shown))
            summary = _inspect(path, shown)
            if fingerprint(path) != before:
                raise Transient(f"{shown} is being written to.\nTry again when its export has finished.")
            remember(summary, files[0].sha256)
    check_data_files(path.parent, summary.data_lengths, shown)
    for name in summary.info.data_files:
        data = path.parent / name
        with reading_graph(data, str(data)):
            files.append(SourceFile(name, remembered_hash(data), data.stat().st_size))
    return _source(shown, None, files, summary)


def _resolve_hub(address: str, token: str | None, progress: Progress) -> Source:
    hub = HubFolder(address, token)
    asked, names_commit = hub.identity, hub.is_pinned
    earlier = recall(Source, asked)
    try:
        hub.pin()
        source = recall(Source, hub.identity)
        source = source or remember(_resolve_remote(hub, address, hub.revision, progress), hub.identity)
    except Transient as error:
        # Only the hub knows where a branch or a tag is now, so a cached answer could give old weights.
        if not (names_commit or isinstance(error, HubOffline)):
            raise
        if earlier:
            source, found = earlier, "as found earlier"
        elif hub.keep_to_cache():
            source, found = _resolve_remote(hub, address, hub.revision, progress), "from the hub's cache"
        else:
            raise
        progress(Event("warning", f"{str(error).splitlines()[0]} Using commit {source.revision}, {found}."))
    if source != earlier:
        remember(source, asked)
    return replace(source, address=address)


def _resolve_remote(remote: Remote, address: str, revision: str | None, progress: Progress) -> Source:
    listing = remote.stat(remote.graph)
    with exclusively(listing.identity) as partial:
        graph = _known_file(remote.graph, listing)
        summary = recall(GraphSummary, graph.sha256) if graph else None
        if graph is None or summary is None:
            arriving = partial / "graph"
            graph = _download_and_hash(remote, remote.graph, listing, arriving, progress)
            summary = remember(_inspect(arriving, address), graph.sha256)
            keep_loose(arriving, graph)
    files = [graph]
    for name, length in summary.data_lengths.items():
        try:
            files.append(pin_file(remote, name, progress))
        except NoSuchFile:
            raise missing_data(name, address) from None
        check_length(name, files[-1].size, length, address)
    return _source(address, revision, files, summary)


def pin_file(remote: Remote, name: str, progress: Progress, *, fetch: bool = False) -> SourceFile:
    """A file's hash. It is downloaded if nothing else tells that, or to have it at its `loose_path`."""
    listing = remote.stat(name)
    with exclusively(listing.identity) as partial:
        if (file := _known_file(name, listing)) is None or (fetch and not holds(loose_path(file), file)):
            file = _download_and_hash(remote, name, listing, partial / "data", progress)
            keep_loose(partial / "data", file)
    return file


def _known_file(name: str, listing: RemoteFile) -> SourceFile | None:
    """A file's hash and size, if they can be had without its bytes."""
    if listing.sha256 and listing.size is not None:
        return SourceFile(name, listing.sha256, listing.size)
    file = recall(SourceFile, listing.identity)
    return replace(file, name=name) if file else None


def _download_and_hash(
    remote: Remote, name: str, listing: RemoteFile, path: Path, progress: Progress
) -> SourceFile:
    """Download a file to `path`, and remember its hash."""
    file = download(remote, name, listing, path, progress)
    if listing.sha256 and listing.sha256 != file.sha256:
        raise remote.mismatch(name)
    if not listing.sha256 and (listing.size not in (None, file.size) or remote.stat(name) != listing):
        raise Transient(f"{remote.url(name)} changed, or was cut short, during its download.\nTry again.")
    return remember(file, listing.identity)


def _materialise_remote(source: Source, token: str | None, progress: Progress) -> Path:
    @cache  # an S3 client is slow to make, and most calls fetch nothing
    def remote() -> Remote:
        if source.address.startswith("hf://"):
            return HubFolder(source.address, token, source.revision)
        return BucketFolder(source.address, patient=True)

    def fetch(file: SourceFile, path: Path) -> None:
        if download(remote(), file.name, file, path, progress) != file:
            raise remote().mismatch(file.name)

    return assemble(source, fetch)


def _blob(file: SourceFile) -> Blob:
    return Blob(sha256=file.sha256, size=file.size)


def _local_path(source: Source, file: SourceFile) -> Path:
    return Path(source.address).parent / file.name


def _first_changed(source: Source) -> Path | None:
    paths = ((_local_path(source, file), file) for file in source.files)
    return next((path for path, file in paths if not holds(path, file)), None)


def _changed(path: Path) -> FarmError:
    how = "has changed since the build was planned"
    if not path.exists():
        how += ": it is gone, or this machine cannot see it"
    return FarmError(f"{path} {how}.\nSubmit again.")
