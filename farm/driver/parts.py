"""What a submit has to know of a model with several parts, also of those that it was not asked to build."""

from collections.abc import Sequence

from farm.config.models import RANGES, ModelConfig
from farm.deploy.names import ENGINE, ENTRY, KERNEL_CACHE
from farm.driver.graphs import Graphs, about
from farm.driver.job_files import JobFiles, require_portable_names
from farm.graph.info import Source
from farm.planner.dependent_dims import dimension_names
from farm.planner.plan import ResolvedWhole
from farm.planner.targets import ResolvedTarget
from farm.records import Entry, WholeModel
from farm.store.metadata import METADATA_FILE
from farm.util.hashing import hash_value


def pin_published(parts: Sequence[ModelConfig], held: Sequence[Entry], graphs: Graphs) -> None:
    """Pin the graphs of all that the channel has of these parts, to tell which engines still belong."""

    def published(part: ModelConfig) -> tuple[str, ...]:
        precisions = {entry.precision for entry in held if entry.model == part.name}
        return tuple(
            sorted(precisions.intersection(part.onnx) if isinstance(part.onnx, dict) else precisions)
        )

    graphs.pin((part, published(part)) for part in parts)


def is_in_place(
    part: ModelConfig, targets: Sequence[ResolvedTarget], held: Sequence[Entry], graphs: Graphs
) -> bool:
    """Whether the channel serves each of the targets with an engine from one of the part's present graphs."""
    present = {source.sha256 for source in graphs.of(part).values()}
    own = [e for e in held if e.model == part.name and e.source and e.source.sha256 in present]
    return all(
        any(
            (entry.target, entry.target_version) == (target.config.name, target.written)
            and (entry.built_for.ampere_plus or target.cc in (None, *entry.built_for.cc))
            for entry in own
        )
        for target in targets
    )


def resolve_whole(whole: ModelConfig, graphs: Graphs, files: JobFiles) -> ResolvedWhole:
    parts = {name: whole.part(name) for name in whole.parts}
    commits, shipped = graphs.commits(parts.values()), {}
    with about(whole):
        shared = files.side_files(whole, commits)
    layout = [file.name for file in shared]
    for name, part in parts.items():
        with about(part):
            own = files.side_files(part, commits)
        shipped[part.name] = tuple({file.name: file for file in (*shared, *own)}.values())
        inside = (ENGINE, ENTRY, KERNEL_CACHE, METADATA_FILE, *(f.name for f in own if f not in shared))
        layout += (f"{name}/{file}" for file in inside)
    with about(whole):
        require_portable_names(whole.name, layout)
    hashes = {p.name: {key: each.sha256 for key, each in graphs.of(p).items()} for p in parts.values()}
    named = {
        name: [(file.name, file.sha256) for file in each] for name, each in (shipped | {"": shared}).items()
    }
    record = WholeModel(
        name=whole.name, part_names=tuple(parts), files=shared, digest=hash_value([hashes, named])
    )
    return ResolvedWhole(record, hashes, shipped)


def with_own_ranges(part: ModelConfig, whole: ModelConfig, source: Source) -> ModelConfig:
    """A model may give ranges that only some of its parts have a use for."""
    inputs = {tensor.name for tensor in source.info.inputs}
    known = {"dims": dimension_names(source.info.inputs, part.dims), "shapes": inputs, "values": inputs}
    foreign = {key: getattr(whole, key).keys() - known[key] for key in RANGES}
    own = {
        key: {n: each for n, each in getattr(part, key).items() if n not in foreign[key]} for key in RANGES
    }
    return part.model_copy(update=own)
