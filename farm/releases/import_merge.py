"""Putting an imported engine into a manifest."""

from farm.errors import BadInput
from farm.records import Entry, Manifest
from farm.releases.imported import present_graphs
from farm.store.channel_memory import ChannelMemory
from farm.store.metadata import METADATA_FILE


def with_import(
    entry: Entry, manifest: Manifest, memory: ChannelMemory, channel: str
) -> tuple[Manifest, Entry]:
    """The new manifest, and the entry as it stands there."""
    published = _as_part(_published(entry, manifest, memory), manifest, channel)
    others = (other for other in manifest.engines if not _replaces(entry, other))
    return manifest.with_engines([*others, published]), published


def _published(entry: Entry, manifest: Manifest, memory: ChannelMemory) -> Entry:
    """The entry as it joins the manifest: with its rank, and stale if the channel has left its graph."""
    published = _among(entry, manifest)
    if entry.source is None:
        return published
    # With no other engine left, the whole model goes back, and the gates warn of that.
    graphs = present_graphs(entry, (other for other in manifest.engines if not _replaces(entry, other)))
    left = published.stale or memory.moved_on_at(entry)
    return published.model_copy(update={"stale": bool(left and graphs and entry.source.sha256 not in graphs)})


def _as_part(entry: Entry, manifest: Manifest, channel: str) -> Entry:
    """An engine joins a model of several parts only as another build of a graph that this has there."""
    family = [e for e in manifest.engines if e.whole and entry.model in (e.whole.name, *e.whole.models)]
    if not family:
        return entry
    place = (entry.model, entry.source and entry.source.sha256, entry.part_set[1:])
    same = (e for e in family if (e.model, e.source and e.source.sha256, e.part_set[1:]) == place)
    if (held := min(same, key=lambda each: each.stale, default=None)) and not any(
        file.name != METADATA_FILE and file not in held.files for file in entry.files
    ):
        files = tuple(file for file in held.files if not file.plugin)
        shared = {"whole": held.whole, "files": files, "metadata": held.metadata, "stale": held.stale}
        return entry.model_copy(update=shared)
    places = dict.fromkeys(f"{each.target} ({each.built_for.version})" for each in family)
    raise BadInput(
        f'"{family[0].whole_name}" is a model of several parts in channel "{channel}". An import can '
        "only be another build of one part: with --onnx naming that part's present graph, no --files, and a "
        f"--target and version that the model has: {', '.join(places)}.\nOr import it under another name."
    )


def _replaces(entry: Entry, other: Entry) -> bool:
    """A target keeps engines of other versions, and of other CCs, beside the import."""
    new, old = entry.built_for, other.built_for
    same_version = other.target_version == entry.target_version or old.version == new.version
    return other.slot[:-1] == entry.slot[:-1] and same_version and not {*old.cc}.isdisjoint(new.cc)


def _among(entry: Entry, manifest: Manifest) -> Entry:
    """The entry with the job file's rank for its precision, or else ranked after the job file's."""
    built = [other for other in manifest.engines if other.model == entry.model and not other.imported]
    last = max((other.rank + 1 for other in built), default=0)
    rank = min((other.rank for other in built if other.precision == entry.precision), default=last)
    for other in manifest.engines:
        if (other.slot, other.sha256, other.built_for) == (entry.slot, entry.sha256, entry.built_for):
            return _again(entry.model_copy(update={"rank": rank}), other)
    return entry.model_copy(update={"rank": rank})


def _again(entry: Entry, held: Entry) -> Entry:
    """A second import of the same bytes keeps what it does not say anew. Another graph voids the checks."""
    same_graph = entry.source is None or (held.source and held.source.sha256 == entry.source.sha256)
    listed, large = (
        [[file for file in each.files if (file.name == METADATA_FILE) == wanted] for each in (entry, held)]
        for wanted in (False, True)
    )
    files = (*(listed[0] or listed[1]), *(large[0] or large[1]))
    fields = {
        "labels": held.labels | entry.labels,
        "metadata": entry.metadata or held.metadata,
        "files": files,
    }
    graph = {
        name: getattr(entry, name) for name in ("source", "graph_inputs", "graph_outputs") if entry.source
    }
    return (held if same_graph else entry).model_copy(update=fields | graph)
