"""Reading the job files and pinning the graphs, which gives all that a driver anywhere needs."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from farm.config.addresses import model_path
from farm.config.models import ModelConfig, ShapeOptions
from farm.config.shapes import require_known_settings
from farm.driver.model_resolver import ModelResolver
from farm.driver.options import SubmitOptions
from farm.driver.selection import Selection, select
from farm.errors import BadInput
from farm.graph.info import Source
from farm.planner.dependent_dims import dimension_names
from farm.planner.plan import Build, ResolvedModel, plan_builds
from farm.planner.targets import Defaults, ResolvedTarget, resolve_target
from farm.records import Entry
from farm.store.channels import read_channel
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


def resolve_submit(
    options: SubmitOptions,
    progress: Progress,
    *,
    publishes: bool = True,
    warm_up: Callable[[], None] | None = None,
) -> ResolvedSubmit:
    """A run that `publishes` must not replace another model of the channel, nor leave one without a part.

    `warm_up` is called while a graph that is new to this machine is read, unless all targets are external.
    """
    selection = select(options)
    require_known_settings(selection.models, options.shape_options)
    targets = _resolve_targets(options, selection)
    chosen = [
        each
        for name in targets
        if selection.named is None or name in selection.named
        for each in targets[name]
    ]

    def listen(event: Event) -> None:
        progress(event)
        if (
            warm_up
            and event.activity in ("download", "inspect")
            and not all(t.config.external for t in chosen)
        ):
            warm_up()

    resolver = ModelResolver(options, selection, targets, listen)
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
    cautions = [target.caution for target in chosen]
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


def _require_known_dims(
    options: ShapeOptions, sources: Iterable[Source], models: Iterable[ModelConfig]
) -> None:
    known = {name for source in sources for name in dimension_names(source.info.inputs, options.dims)}
    known.update(name for model in models for profile in (model, *model.profiles) for name in profile.dims)
    for name in sorted(options.dims.keys() - known):
        raise BadInput(f'--dim {name}: no selected graph has a dimension "{name}". {suggest(name, known)}')


def _require_possible(builds: list[Build], *, named_targets: bool) -> None:
    """A precision that the user named is an error for a target that they named, or if no target has it."""
    skipped = [build for build in builds if build.skipped]
    if skipped and (named_targets or len(skipped) == len(builds)):
        raise BadInput(f"{skipped[0].targets[0].config.subject}: {skipped[0].skipped}.")
