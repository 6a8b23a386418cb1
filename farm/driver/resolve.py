"""Reading the job files and pinning the graphs, which gives all that a driver anywhere needs."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from farm.config.addresses import model_path
from farm.config.fields import clean_name
from farm.config.models import ModelConfig, ShapeOptions
from farm.config.shapes import require_known_settings, variant_name
from farm.driver.graphs import Graphs, about
from farm.driver.job_files import JobFiles
from farm.driver.options import SubmitOptions
from farm.driver.parts import is_in_place, pin_published, resolve_whole, with_own_ranges
from farm.driver.selection import Precisions, Selection, listed_precisions, select
from farm.errors import BadInput
from farm.graph.info import Source
from farm.graph.sources.resolve import materialise
from farm.planner.dependent_dims import dimension_names
from farm.planner.plan import Build, ResolvedModel, ResolvedWhole, plan_builds
from farm.planner.profiles import ResolvedProfiles, resolve_profiles
from farm.planner.quantisation import CALIBRATED
from farm.planner.targets import Defaults, ResolvedTarget, resolve_target
from farm.records import Entry
from farm.store.channels import read_channel
from farm.store.metadata import split_metadata
from farm.store.store import Store, describe_file
from farm.util.progress import Event, Progress
from farm.util.text import suggest
from farm.worker.options import RunOptions


@dataclass(frozen=True)
class ResolvedSubmit:
    """A submit with its job files read and its graphs pinned to their hashes.

    `targets` is None for all of them. `uploads` has the path of each side file, sample and calibration
    file by its hash.
    """

    options: RunOptions
    models: tuple[ResolvedModel, ...]
    targets: tuple[str, ...] | None
    uploads: dict[str, str]

    def selects(self, target: str) -> bool:
        return self.targets is None or target in self.targets

    @property
    def defaults(self) -> Defaults:
        return _defaults(self.options)

    @cached_property
    def builds(self) -> list[Build]:
        """The builds as far as the job files tell, with partial versions left open."""
        return plan_builds(self.models, lambda model, target: target, self.selects)


def _defaults(options: RunOptions) -> Defaults:
    return Defaults(options.trt_forward_compatible, options.trt_same_cc_compatible, options.image)


def resolve_submit(options: SubmitOptions, progress: Progress, *, publishes: bool = True) -> ResolvedSubmit:
    """A run that `publishes` must not replace another model of the channel, nor leave one without a part."""
    selection = select(options)
    require_known_settings(selection.models, options.shape_options)
    targets = _resolve_targets(options, selection)
    resolver = _Resolver(options, selection, targets, progress)
    resolver.graphs.pin((model, selection.precisions[model.name]) for model in selection.models)
    _require_known_dims(options.shape_options, resolver.graphs.sources.values(), selection.models)
    reads_channel = publishes and (selection.unnamed or selection.wholes)
    release = read_channel(options.opened, options.channel) if reads_channel else None
    held = release.manifest.engines if release else ()
    others = resolver.parts_to_add(held) if publishes else []
    models = [
        m
        for each in selection.models
        for m in resolver.resolve(each, selection.precisions[each.name], options)
    ]
    # The options for shapes were meant for the parts that the user named.
    plain = SubmitOptions(precision=options.precision)
    models += (m for part, precisions in others for m in resolver.resolve(part, precisions, plain))
    chosen = (name for name in targets if selection.named is None or name in selection.named)
    cautions = [target.caution for name in chosen for target in targets[name]]
    for warning in filter(None, dict.fromkeys([*(model.shapes.warning for model in models), *cautions])):
        progress(Event("warning", warning))
    resolved = ResolvedSubmit(options.for_nodes(), tuple(models), selection.named, resolver.files.paths)
    # What the planner refuses is said before the store or a cluster is touched.
    builds = resolved.builds
    if options.precisions:
        _require_possible(builds, named_targets=selection.named is not None)
    if publishes and selection.unnamed:
        _require_own_names(
            [model for model in models if model.name in selection.unnamed], held, options, progress
        )
    return resolved


class _Resolver:
    """Makes a `ResolvedModel` of each selected model and precision."""

    def __init__(
        self,
        options: SubmitOptions,
        selection: Selection,
        targets: dict[str, list[ResolvedTarget]],
        progress: Progress,
    ) -> None:
        self.graphs, self.files = Graphs(options, progress), JobFiles(options, progress)
        self._options, self._selection, self._progress = options, selection, progress
        self._targets = {
            model.name: tuple(
                target for each in selection.targets[model.name] for target in targets[each.name]
            )
            for model in selection.models
        }
        self._wholes = dict(selection.wholes)
        self._resolved: dict[str, ResolvedWhole] = {}

    def parts_to_add(self, held: Sequence[Entry]) -> list[tuple[ModelConfig, Precisions]]:
        """The parts that were not selected, but that the channel lacks or has with other weights."""
        added, selection = [], self._selection
        for name, whole in {whole.name: (name, whole) for name, whole in selection.wholes.items()}.values():
            parts = [whole.part(each) for each in whole.parts]
            pin_published(parts, held, self.graphs)
            targets = [
                t for t in self._targets[name] if selection.named is None or t.config.name in selection.named
            ]
            for part in (part for part in parts if part.name not in selection.wholes):
                if self._options.upgrade or not is_in_place(part, targets, held, self.graphs):
                    self._wholes[part.name], self._targets[part.name] = whole, self._targets[name]
                    added.append((part, listed_precisions(part, self._options.precisions)))
        if added:
            names = ", ".join(part.name for part, _ in added)
            why = f'a model is published whole, and "{self._options.channel}" has no such engine yet'
            self._progress(Event("note", f"Adding {names}: {why}."))
        self.graphs.pin(added)
        return added

    def resolve(
        self, listed: ModelConfig, precisions: Precisions, asked: SubmitOptions
    ) -> Iterator[ResolvedModel]:
        graphs, files, progress = self.graphs, self.files, self._progress
        config, targets = _with_fp16_as_the_rest(listed, graphs.sources, progress), self._targets[listed.name]
        if (of := self._wholes.get(config.name)) and of.name not in self._resolved:
            self._resolved[of.name] = resolve_whole(of, graphs, files)
        whole = self._resolved[of.name] if of else None
        with about(config):
            side_files = (
                whole.files[config.name] if whole else files.side_files(config, graphs.commits([config]))
            )
            plugins = files.plugins(config, side_files, targets, self._selection.local)
        for wanted in precisions if config is listed or asked.precisions else config.precisions:
            source = graphs.sources[config.graph(wanted)]
            precision = wanted or source.info.precision
            ranged = with_own_ranges(config, of, source) if of else config
            shapes = resolve_profiles(ranged, source.info.inputs, asked.shape_options)
            with about(config):
                _require_known_patterns(config, source, self._options.api_key, progress)
                baseline = files.baseline(config, graphs.sources.get(config.baseline_graph or "", source))
                verify = files.verification(config, source, shapes.profiles, baseline)
                calibration = files.calibration(config, source, precision)
            variant = _variant(asked, ranged, source, shapes)
            ranked = config.precisions or (source.info.precision,)
            rank = ranked.index(precision) if precision in ranked else len(ranked)
            metadata, large = split_metadata(source.info.metadata)
            shipped = (*side_files, files.side_file(large)) if large else side_files
            known = (ranged, precision, rank, variant, source, shapes, targets, shipped, verify, metadata)
            yield ResolvedModel(*known, plugins, calibration, baseline, whole)
        if config.calibration and not {*config.precisions, *asked.precisions}.intersection(CALIBRATED):
            progress(
                Event("warning", f"{config.subject} has calibration, but neither int8 nor fp8 in precision.")
            )


def _require_own_names(
    models: list[ResolvedModel], published: Sequence[Entry], options: SubmitOptions, progress: Progress
) -> None:
    """Two graphs may well get one name from their addresses, as det/best.onnx and seg/best.onnx do."""
    current = [entry for entry in published if not entry.stale]
    for model in models:
        graph = str(model.config.onnx)
        places = {model_path(graph), model_path(model.source.address)}
        held = [(e.whole_name, e.source) for e in current if e.source]
        namesakes = [source for name, source in held if name == model.name]
        if namesakes and not any(
            source.sha256 == model.source.sha256 or model_path(source.address) in places
            for source in namesakes
        ):
            raise BadInput(
                f'{graph} would be called "{model.name}", and replace the model of that name in channel '
                f'"{options.channel}", which is {namesakes[0].address}.\n'
                f"To keep both, name it:  --models {shlex.quote(f'NAME={graph}')}\n"
                f"To replace that model:  --models {shlex.quote(f'{model.name}={graph}')}"
            )
        other = next((name for name, source in held if model_path(source.address) in places), None)
        if other and not namesakes:
            warning = (
                f'{graph} is called "{model.name}" here. Channel "{options.channel}" has it as "{other}", '
                f"which this does not update.\nTo update that:  --models {shlex.quote(f'{other}={graph}')}"
            )
            progress(Event("warning", warning))


def upload_files(resolved: ResolvedSubmit, store: Store) -> None:
    """Put side files, plugins, samples and calibration data into the store, before anything names them."""
    files = [file for model in resolved.models for file in model.files]
    for whole in (model.whole for model in resolved.models if model.whole):
        files += chain(whole.record.files, *whole.files.values())
    for plugins in (each for model in resolved.models for each in model.plugins.values()):
        files += (*plugins.for_build, *plugins.shipped)
    samples = [blob for model in resolved.models for blob in model.private_files]
    for blobs, private in ((files, False), (samples, True)):
        for digest in store.missing(blobs, private=private):
            path = Path(resolved.uploads[digest])
            if (blob := describe_file(path)).sha256 != digest:
                raise BadInput(f"{path} changed during the submit. Run it again.")
            store.put_file(path, blob=blob, private=private)


def _resolve_targets(options: SubmitOptions, selection: Selection) -> dict[str, list[ResolvedTarget]]:
    configs = {each.name: each for model in selection.models for each in selection.targets[model.name]}
    targets = {name: resolve_target(config, _defaults(options)) for name, config in configs.items()}
    for name in (name for name in targets if selection.named is None or name in selection.named):
        if options.mode == "container" and targets[name][0].image is None and not configs[name].external:
            raise BadInput(f"{configs[name].subject} has no image to build in.\nAdd:  --image NAME")
    return targets


def _with_fp16_as_the_rest(model: ModelConfig, sources: dict[str, Source], progress: Progress) -> ModelConfig:
    """One quantised graph cannot give an fp16 engine, so `[int8, fp16]` means int8 with fp16 around it."""
    if not isinstance(model.onnx, str) or "fp16" not in model.precision or model.float_precision == "fp32":
        return model
    info = sources[model.onnx].info
    if not info.quantised or info.precision not in model.precision:
        return model
    said = f"its graph is quantised, so it gets one {info.precision} engine with the rest in fp16"
    progress(Event("note", f"{model.subject}: {said}."))
    others = tuple(each for each in model.precision if each != "fp16")
    return model.model_copy(update={"precision": others, "float_precision": "fp16"})


def _require_known_patterns(
    model: ModelConfig, source: Source, token: str | None, progress: Progress
) -> None:
    """A misspelt `keep_fp32` pattern would leave a node in fp16 that is known to overflow."""
    if model.keep_fp32 and (source.info.precision == "fp32" or model.float_precision == "fp16"):
        from farm.graph.passes.mixed_precision_patterns import unmatched_patterns

        graph = materialise(source, token=token, progress=progress)
        for message in unmatched_patterns(graph, model.keep_fp32).values():
            raise BadInput(message)


def _require_known_dims(
    options: ShapeOptions, sources: Iterable[Source], models: Iterable[ModelConfig]
) -> None:
    known = {name for source in sources for name in dimension_names(source.info.inputs, options.dims)}
    known.update(name for model in models for profile in (model, *model.profiles) for name in profile.dims)
    for name in sorted(options.dims.keys() - known):
        raise BadInput(f'--dim {name}: no selected graph has a dimension "{name}". {suggest(name, known)}')


def _variant(options: SubmitOptions, model: ModelConfig, source: Source, shapes: ResolvedProfiles) -> str:
    """Shapes that differ from the job file's get a slot of their own."""
    if options.variant:
        return clean_name(options.variant)
    if options.shape_options == ShapeOptions() or not model.place:
        return ""
    try:
        changed = resolve_profiles(model, source.info.inputs, ShapeOptions()) != shapes
    except BadInput:  # the job file leaves its shapes to the command line
        return ""
    return variant_name(options.shape_options) if changed else ""


def _require_possible(builds: list[Build], *, named_targets: bool) -> None:
    """A precision that the user named is an error for a target that they named, or if no target has it."""
    skipped = [build for build in builds if build.skipped]
    if skipped and (named_targets or len(skipped) == len(builds)):
        raise BadInput(f"{skipped[0].targets[0].config.subject}: {skipped[0].skipped}.")
