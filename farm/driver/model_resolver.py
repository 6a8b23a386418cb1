"""From a model of a job file to what its builds need: its graphs, shapes, files and other parts."""

from collections.abc import Iterator, Sequence

from farm.config.fields import clean_name
from farm.config.models import ModelConfig, ShapeOptions
from farm.config.shapes import variant_name
from farm.driver.graphs import Graphs, about
from farm.driver.job_files import JobFiles
from farm.driver.options import SubmitOptions
from farm.driver.parts import has_older_weights, is_in_place, resolve_whole, with_own_ranges
from farm.driver.selection import Precisions, Selection, listed_precisions, precisions_of
from farm.errors import BadInput
from farm.graph.info import Source
from farm.graph.sources.resolve import materialise
from farm.planner.plan import ResolvedModel, ResolvedWhole
from farm.planner.profiles import ResolvedProfiles, resolve_profiles
from farm.planner.quantisation import CALIBRATED
from farm.planner.targets import ResolvedTarget
from farm.records import Entry
from farm.store.metadata import split_metadata
from farm.util.progress import Event, Progress


class ModelResolver:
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
        """The parts that the channel would lack, or have with other weights, in the job file's shapes."""
        added, selection = [], self._selection
        for name, whole in {whole.name: (name, whole) for name, whole in selection.wholes.items()}.values():
            parts = [whole.part(each) for each in whole.parts]
            # The graphs of all that the channel has tell which of its engines still belong.
            published = [(p, tuple(sorted({e.precision for e in held if e.model == p.name}))) for p in parts]
            self.graphs.pin((part, precisions_of(part, has)) for part, has in published if has)
            targets = [
                t for t in self._targets[name] if selection.named is None or t.config.name in selection.named
            ]
            lacking = [
                part
                for part in parts
                if part.name not in selection.wholes
                and (
                    self._options.upgrade or not is_in_place(part, targets, held, self.graphs, self._options)
                )
            ]
            outdated = [
                part
                for part in parts
                if part not in lacking
                and has_older_weights(part, targets, held, self.graphs)
                and (part.name not in selection.wholes or self._makes_variant(part))
            ]
            # The older engines stay only if all do: beside one part of the new release they serve no device.
            for part in lacking + (outdated if outdated != parts else []):
                self._wholes[part.name], self._targets[part.name] = whole, self._targets[name]
                added.append((part, listed_precisions(part, self._options.precisions)))
        if added:
            names = ", ".join(part.name for part, _ in added)
            why = f'a model is published whole, and "{self._options.channel}" has no such engine yet'
            self._progress(Event("note", f"Adding {names}: {why}."))
        self.graphs.pin(added)
        return added

    def _makes_variant(self, part: ModelConfig) -> bool:
        source = self.graphs.sources[part.graph(self._selection.precisions[part.name][0])]
        return bool(self._shaped(part, source, self._options)[2])

    def _shaped(
        self, model: ModelConfig, source: Source, asked: SubmitOptions
    ) -> tuple[ModelConfig, ResolvedProfiles, str]:
        """The model with the ranges that are for this graph, their profiles, and the name of the variant."""
        if whole := self._wholes.get(model.name):
            model = with_own_ranges(model, whole, self.graphs, source)
        shapes = resolve_profiles(model, source.info.inputs, asked.shape_options)
        return model, shapes, _variant(asked, model, source, shapes)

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
            ranged, shapes, variant = self._shaped(config, source, asked)
            with about(config):
                _require_known_patterns(config, source, self._options.api_key, progress)
                baseline = files.baseline(config, graphs.sources.get(config.baseline_graph or "", source))
                verify = files.verification(config, source, shapes.profiles, baseline)
                calibration = files.calibration(config, source, precision)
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
