"""Planning the fewest builds that give every target each model at each precision."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import combinations

from farm.compat.gpus import RTX_CCS
from farm.compat.precisions import QUANTISED
from farm.compat.versions import is_exact, numbers, surely_before
from farm.config.models import ModelConfig
from farm.errors import BadInput
from farm.graph.accuracy.shapes import ANALYSIS_VERSION
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.obstacles import fitted_to, repairs_for
from farm.planner.data_set import Baseline
from farm.planner.hot_shapes import hot_profiles
from farm.planner.plugins import TargetPlugins
from farm.planner.profiles import ResolvedProfiles
from farm.planner.quantisation import Calibration, can_calibrate, converts_floats_to_fp16
from farm.planner.recipe import Compatibility, Hardware, Options, Platform, Recipe
from farm.planner.requirements import Requirements
from farm.planner.targets import ResolvedTarget
from farm.records import RTX, Blob, Entry, Evaluation, Profile, SideFile, Verification, WholeModel
from farm.util.hashing import hash_value
from farm.util.text import suggest

_LIBRARY_TACTICS = {"cublas", "cublas_lt", "cudnn"}
_FLOATS = {"float32": "fp32", "float64": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class ResolvedWhole:
    """A model of several parts as its job file has it now, also those parts that are not built.

    By a part's name in the manifest, `files` has its side files and `graphs` the hashes of its graphs,
    by precision or under "" for all.
    """

    record: WholeModel
    graphs: dict[str, dict[str, str]]
    files: dict[str, tuple[SideFile, ...]]

    def has_graph_of(self, entry: Entry) -> bool | None:
        """None if the graph of that precision was not read."""
        if entry.model not in self.graphs or entry.source is None:
            return False
        graphs = self.graphs[entry.model]
        graph = graphs.get("") or graphs.get(entry.precision)
        return graph == entry.source.sha256 if graph else None


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """One model at one precision with its graph at hand, and every target that it is for."""

    config: ModelConfig
    precision: str
    rank: int
    variant: str
    source: Source
    shapes: ResolvedProfiles
    targets: tuple[ResolvedTarget, ...]
    files: tuple[SideFile, ...] = ()
    verify: Verification | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    plugins: dict[str, TargetPlugins] = field(default_factory=dict)
    calibration: Calibration | None = None
    baseline: Baseline | None = None
    whole: ResolvedWhole | None = None

    @property
    def whole_name(self) -> str:
        return self.whole.record.name if self.whole else self.name

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def evaluation(self) -> Evaluation | None:
        return self.verify.evaluation if self.verify else None

    @property
    def private_files(self) -> Iterator[Blob]:
        """The user's data and code, which devices must not read."""
        verify = self.verify or Verification()
        code = self.evaluation.private_code if self.evaluation else None
        yield from filter(None, (verify.private_inputs, verify.private_outputs, code))
        for user in (self.calibration, self.baseline):
            yield from user.data.files if user else ()

    @property
    def analysis_inputs(self) -> list[object]:
        """All that an analysis depends on, but for the graph, its rewrites and its shapes."""
        data = (each.digest for each in (self.calibration, self.evaluation) if each)
        return [self.verify.samples[0] if self.verify else None, ANALYSIS_VERSION, *data]

    @cached_property
    def hot(self) -> tuple[Profile, ...]:
        return hot_profiles(self.config, self.source.info.inputs, self.shapes, is_variant=bool(self.variant))

    def plugins_of(self, target: ResolvedTarget) -> TargetPlugins:
        return self.plugins.get(target.config.name, TargetPlugins())


@dataclass(frozen=True, eq=False)
class Build:
    """One engine, and the targets of a model that it serves. `skipped` says why there can be none.

    `candidate` names a build that tuning tries in the place of the plain one.
    """

    model: ResolvedModel
    targets: tuple[ResolvedTarget, ...]
    recipe: Recipe | None
    requirements: Requirements
    skipped: str | None = None
    candidate: str | None = None

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(target.config.name for target in self.targets))

    @property
    def external(self) -> bool:
        return self.targets[0].config.external

    @property
    def key(self) -> str | None:
        version = self.requirements.version
        return self.recipe.key(version) if self.recipe and is_exact(version) else None

    @property
    def ccs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(target.cc for target in self.targets if target.cc))

    @property
    def name(self) -> str:
        model, first = self.model, self.targets[0]
        variant = f" {model.variant}" if model.variant else ""
        version = f" {first.written}" if len(first.config.version) > 1 else ""
        split = any(len(target.config.cc) > len(self.ccs) for target in self.targets)
        ccs = f" (CC {', '.join(self.ccs)})" if split else ""
        candidate = f" [{self.candidate}]" if self.candidate else ""
        targets = ", ".join(self.target_names)
        return f"{model.name} {model.precision}{variant} for {targets}{version}{ccs}{candidate}"

    def recipes(self) -> Iterator[Recipe]:
        """Its own recipe, then the RTX recipes whose engines would serve its targets too, narrowest first."""
        yield from filter(None, [self.recipe])
        if self.recipe is None or not self.targets[0].on_cpu or "7.5" in self.recipe.hardware.ccs:
            return
        asked = {str(target.cc) for target in self.targets}
        others = [cc for cc in RTX_CCS if cc not in asked and cc != "7.5"]
        for count in range(len(others) + 1):
            for more in combinations(others, count):
                hardware = Hardware(tuple(sorted(asked.union(more), key=numbers)))
                if hardware != self.recipe.hardware:
                    yield replace(self.recipe, hardware=hardware)


def plan_builds(
    models: Iterable[ResolvedModel],
    resolve_version: Callable[[ResolvedModel, ResolvedTarget], ResolvedTarget],
    selected: Callable[[str], bool] = lambda name: True,
) -> list[Build]:
    """Targets are grouped before `selected` filters them, so part of a fleet gets the same engines."""
    builds = []
    for model in models:
        groups: dict[object, list[ResolvedTarget]] = {}
        for target in (resolve_version(model, target) for target in model.targets):
            if not target.config.precision or model.precision in target.config.precision:
                alike = (_kind(target), tuple(file.sha256 for file in model.plugins_of(target).for_build))
                groups.setdefault(target.lacks(model.precision) or alike, []).append(target)
        for kind, targets in groups.items():
            if chosen := tuple(target for target in targets if selected(target.config.name)):
                requirements = _requirements(targets)
                if isinstance(kind, str):
                    builds.append(Build(model, chosen, None, requirements, kind))
                else:
                    builds.append(Build(model, chosen, _recipe(model, targets), requirements))
    return builds


def _kind(target: ResolvedTarget) -> tuple[object, ...]:
    """Targets of one kind share an engine. RTX refuses fp32 for CC 7.5, so that CC gets its own."""
    any_cc = target.config.ampere_plus or (target.on_cpu and target.cc != "7.5")
    hardware = None if any_cc else (target.cc, target.exact_gpu)
    return (
        _platform(target),
        _compatibility(target),
        target.version,
        target.image,
        target.config.external,
        hardware,
    )


def _requirements(targets: list[ResolvedTarget]) -> Requirements:
    needs = [target.requirements for target in targets]
    return replace(
        needs[0],
        ccs=tuple(sorted({cc for requirements in needs for cc in requirements.ccs}, key=numbers)),
        cuda=max((requirements.cuda for requirements in needs if requirements.cuda), default=None),
    )


def _platform(target: ResolvedTarget) -> Platform:
    return Platform(
        runtime=target.runtime,
        os=None if target.runtime == RTX else target.config.os,
        arch=target.arch,
        cross=target.cross,
        cuda=target.config.cuda,
        l4t=".".join(target.l4t.split(".")[:2]) if target.l4t else None,
    )


def _compatibility(target: ResolvedTarget) -> Compatibility:
    return Compatibility(target.forward_compatible, target.same_cc_compatible, target.config.ampere_plus)


def _recipe(model: ResolvedModel, targets: list[ResolvedTarget]) -> Recipe:
    target, config, info = targets[0], model.config, model.source.info
    _require_reachable_precision(model)
    _require_known_types(model, target)
    options = _options(model, target)
    calibrate, quantised = model.calibration is not None, model.precision in QUANTISED
    if quantised:
        halve = converts_floats_to_fp16(
            config, info, calibrate=calibrate, strongly_typed=options.strongly_typed
        )
    else:
        halve = options.strongly_typed and model.precision != info.precision
    half = ("fp16" if quantised else model.precision) if halve else None
    wide = info.doubles or any(tensor.dtype == "int64" for tensor in (*info.inputs, *info.outputs))
    ccs = () if target.config.ampere_plus else tuple(sorted({str(each.cc) for each in targets}, key=numbers))
    measured = calibrate or (half == "fp16" and config.analyze)
    fitted = fitted_to(info, model.shapes.profiles)
    repairs = repairs_for(info, target.runtime, target.version, stays_in_fp32=not halve)
    return Recipe(
        graph=model.source.sha256,
        rewrites=Rewrites(
            precision=half,
            keep_fp32=tuple(sorted(config.keep_fp32)) if halve or calibrate else (),
            truncate=config.truncate_long_and_double and bool(wide),
            unname_dims=model.shapes.unname_dims,
            open_batch=model.shapes.open_batch,
            repairs=tuple(sorted({*repairs, *fitted.repairs})),
            fix_dims=fitted.fix_dims or model.shapes.fix_dims,
            io_types=_io_types(config, info),
            quantised=model.precision if quantised and (halve or calibrate) else None,
            calibrate=calibrate,
            # TensorRT 8 takes weights only as floats. Later ones get a graph of a quarter of the size.
            float_weights=calibrate and target.runtime != RTX and surely_before(target.version, "9"),
        ),
        profiles=model.shapes.profiles,
        options=options,
        hardware=Hardware(ccs, target.exact_gpu, use_gpu=target.runtime == RTX and not target.on_cpu),
        platform=_platform(target),
        compatibility=_compatibility(target),
        plugins=model.plugins_of(target).for_build,
        fixed=model.shapes.fixed,
        added=model.hot,
        analysis=hash_value(model.analysis_inputs) if measured else None,
    )


def _io_types(model: ModelConfig, info: GraphInfo) -> tuple[tuple[str, str], ...]:
    """The tensors whose type `io_precision` changes. Names win over globs, later globs over earlier."""
    tensors = {tensor.name: _FLOATS.get(tensor.dtype) for tensor in (*info.inputs, *info.outputs)}
    asked: dict[str, str] = {}
    for pattern, precision in sorted(model.io_precision.items(), key=lambda item: item[0] in tensors):
        names = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not (floats := [name for name in names if tensors[name]]):
            advice = "Only floats can change their type." if names else suggest(pattern, tensors)
            raise BadInput(
                f'{model.subject}: io_precision "{pattern}" matches no float input or output. {advice}'
            )
        asked |= dict.fromkeys(floats, precision)
    return tuple(sorted((name, precision) for name, precision in asked.items() if precision != tensors[name]))


def _require_reachable_precision(model: ResolvedModel) -> None:
    info, precision, subject = model.source.info, model.precision, model.config.subject
    if precision in QUANTISED:
        if precision not in info.quantised and not model.calibration:
            own = "\nOr have the farm do it, with real inputs:  calibration: FILE.npz"
            raise BadInput(
                f"{subject} asks for {precision}, but its graph is {info.precision}, not "
                f"quantised to {precision}.\n"
                "Quantise it first (NVIDIA's Model Optimizer can), then:  onnx: "
                f"{{{precision}: quantised.onnx}}{own if can_calibrate(info, precision) else ''}"
            )
    elif info.precision not in (precision, "fp32"):
        raise BadInput(
            f"{subject} asks for {precision}, but its graph is {info.precision}; only an fp32 "
            "graph is converted.\n"
            f"Use:  precision: {info.precision}"
            + ("\nFor fp16 around its quantised nodes, add:  float_precision: fp16" if info.quantised else "")
        )


def _require_known_types(model: ResolvedModel, target: ResolvedTarget) -> None:
    if model.config.truncate_long_and_double:
        return
    info, advice = model.source.info, "\nAdd:  truncate_long_and_double: true"
    if info.doubles:
        raise BadInput(
            f'{model.config.subject}: tensor "{info.doubles[0]}" is float64, which TensorRT lacks.{advice}'
        )
    if target.runtime != RTX and surely_before(target.version, "9"):
        for tensor in info.inputs:
            if tensor.dtype == "int64":
                raise BadInput(
                    f'{model.config.subject}: input "{tensor.name}" is int64, which TensorRT '
                    f'{target.version} of target "{target.config.name}" lacks.{advice}'
                )


def _options(model: ResolvedModel, target: ResolvedTarget) -> Options:
    builder, rtx = model.config.builder, target.runtime == RTX
    types_only_in_graph = rtx or numbers(target.version) >= (11,)

    def refuse(setting: str, cause: str) -> BadInput:
        return BadInput(
            f'{model.config.subject} has {setting}, but for target "{target.config.name}" {cause}.\n'
            "Remove it, or leave that target out of the model's targets."
        )

    if rtx and not builder.tf32:
        raise refuse("tf32: false", "TensorRT-RTX always uses TF32")
    if types_only_in_graph and (gone := _LIBRARY_TACTICS.intersection(builder.tactic_sources or ())):
        raise refuse(f"the tactic source {min(gone)}", "TensorRT has no such source")
    typed = types_only_in_graph or (builder.strongly_typed and not surely_before(target.version, "9"))
    if not typed and model.config.keep_fp32 and model.precision in ("fp16", "bf16"):
        raise refuse("keep_fp32", "the builder's flags choose the types")
    return Options(
        strongly_typed=typed,
        precision_flag=None if typed or model.precision in ("fp32", "fp4") else model.precision,
        tf32=builder.tf32,
        optimization_level=builder.optimization_level,
        workspace=builder.workspace,
        tactic_sources=None if builder.tactic_sources is None else tuple(sorted(builder.tactic_sources)),
        extra_args=builder.extra_args,
        env=tuple(sorted(builder.env.items())),
    )
