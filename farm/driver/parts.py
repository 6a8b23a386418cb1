"""What a submit has to know of a model with several parts, also of those that it was not asked to build."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

from farm.config.models import RANGES, ModelConfig, ProfileConfig
from farm.config.shapes import variant_name
from farm.deploy.names import ENGINE, ENTRY, KERNEL_CACHE
from farm.driver.graphs import Graphs, about
from farm.driver.job_files import JobFiles, require_portable_names
from farm.driver.options import SubmitOptions
from farm.graph.info import Source
from farm.planner.dependent_dims import dimension_names
from farm.planner.plan import ResolvedWhole
from farm.planner.targets import ResolvedTarget
from farm.records import Entry, WholeModel
from farm.store.metadata import METADATA_FILE
from farm.util.hashing import hash_value

Ranges = TypeVar("Ranges", bound=ProfileConfig)


def is_in_place(
    part: ModelConfig,
    targets: Sequence[ResolvedTarget],
    held: Sequence[Entry],
    graphs: Graphs,
    options: SubmitOptions,
) -> bool:
    """Whether each target has an engine of the part's present graph that goes with what `options` build."""
    present = {source.sha256 for source in graphs.of(part).values()}
    variants = ("", options.variant or variant_name(options.shape_options))
    precisions = set(options.precisions).intersection(part.precisions)
    own = [
        entry
        for entry in held
        if entry.model == part.name
        and entry.source
        and entry.source.sha256 in present
        and entry.variant in variants
        and (entry.precision in precisions or not precisions)
    ]
    return all(
        any(
            (entry.target, entry.target_version) == (target.config.name, target.written)
            and (entry.built_for.ampere_plus or target.cc in (None, *entry.built_for.cc))
            for entry in own
        )
        for target in targets
    )


def has_older_weights(
    part: ModelConfig, targets: Sequence[ResolvedTarget], held: Sequence[Entry], graphs: Graphs
) -> bool:
    """Whether a target has the part in the job file's shapes, but only from a graph that it had before."""
    present = {source.sha256 for source in graphs.of(part).values()}
    own = [(e.target, e.source.sha256) for e in held if e.model == part.name and e.source and not e.variant]
    behind = {target for target, _ in own} - {target for target, graph in own if graph in present}
    return any(target.config.name in behind for target in targets)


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
        name=whole.name,
        part_names=tuple(parts),
        precisions={name: part.precisions for name, part in parts.items()},
        files=shared,
        digest=hash_value([hashes, named]),
    )
    return ResolvedWhole(record, hashes, shipped)


def with_own_ranges(part: ModelConfig, whole: ModelConfig, graphs: Graphs, source: Source) -> ModelConfig:
    """The part without those of its model's ranges that are for other parts.

    A name that no part has is left in, to be refused like any other slip.
    """
    own = whole.parts[part.name.removeprefix(f"{whole.name}.")]
    pinned = [graphs.of(whole.part(name)).values() for name in whole.parts]

    def narrowed(ranges: Ranges, written: ProfileConfig) -> Ranges:
        def has(graph: Source, key: str, name: str) -> bool:
            inputs = graph.info.inputs
            return name in (
                dimension_names(inputs, ranges.dims) if key == "dims" else [t.name for t in inputs]
            )

        def stays(key: str, name: str) -> bool:
            # `farm analyze` reads only the graphs of the parts that it was asked for.
            is_known = not all(pinned) or any(has(graph, key, name) for graph in chain(*pinned))
            return name in getattr(written, key) or has(source, key, name) or not is_known

        kept = {key: {n: each for n, each in getattr(ranges, key).items() if stays(key, n)} for key in RANGES}
        return ranges.model_copy(update=kept)

    profiles = own.profiles or tuple(narrowed(each, ProfileConfig()) for each in part.profiles)
    return narrowed(part, own).model_copy(update={"profiles": profiles})
