"""A request with its job files read and its graphs pinned: all that a driver anywhere needs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast, get_args

from farm.builder.process import ENGINE_FILE, LOG_FILE
from farm.config.addresses import on_disk
from farm.config.fields import clean_name
from farm.config.models import ModelConfig, ShapeOptions
from farm.config.shapes import require_known_settings, shape_options, variant_name
from farm.driver.options import SubmitOptions
from farm.driver.selection import Selected, asked_precisions, select
from farm.errors import BadInput
from farm.graph.info import Source
from farm.graph.sources.resolve import resolve
from farm.planner.plan import Build, ResolvedModel, plan_builds
from farm.planner.profiles import ResolvedProfiles, resolve_profiles
from farm.planner.targets import Defaults, resolve_target
from farm.records import Blob, Level, SideFile, Verification
from farm.store import layout
from farm.store.store import describe_file
from farm.util.files import misplaced
from farm.util.progress import Progress
from farm.util.text import parse_duration, suggest
from farm.worker.tasks import MODES

T = TypeVar("T")
_RESERVED_FILES = (ENGINE_FILE, "entry.json", "kernel.cache")


@dataclass(frozen=True)
class ResolvedSubmit:
    """`uploads` has the path of each side file and sample by its hash."""

    jobs: tuple[ResolvedModel, ...]
    targets: tuple[str, ...] | None
    defaults: Defaults
    uploads: dict[str, str]
    channel: str
    mode: str
    use_local_images: bool
    wait: float
    timeout: float
    concurrency: int | None
    require_check: Level | None
    rebuild: bool
    upgrade: bool
    allow_partial: bool
    prune: bool
    single_writer: bool

    def selects(self, target: str) -> bool:
        return self.targets is None or target in self.targets


def _one_of(option: str, value: str, choices: tuple[str, ...]) -> str:
    if value.lower() not in choices:
        raise BadInput(f'{option} "{value}" is not one of its choices. {suggest(value, choices)}')
    return value.lower()


def _without_jobs(request: SubmitOptions) -> ResolvedSubmit:
    """The options are checked before anything is downloaded."""
    layout.channel_key(request.channel)
    if request.concurrency is not None and request.concurrency < 1:
        raise BadInput(f"--concurrency {request.concurrency}: must be 1 or more.")
    level = request.require_check and _one_of("--require-check", request.require_check, get_args(Level))
    return ResolvedSubmit(
        jobs=(),
        targets=None,
        defaults=Defaults(request.trt_forward_compatible, request.trt_same_cc_compatible, request.image),
        uploads={},
        channel=request.channel,
        mode=_one_of("--compilation-mode", request.compilation_mode, MODES),
        use_local_images=request.use_local_images,
        wait=parse_duration(request.wait),
        timeout=parse_duration(request.timeout),
        concurrency=request.concurrency,
        require_check=cast(Level | None, level or None),
        rebuild=request.rebuild,
        upgrade=request.upgrade,
        allow_partial=request.allow_partial,
        prune=request.prune,
        single_writer=request.single_writer,
    )


def options_of(request: SubmitOptions) -> ShapeOptions:
    return shape_options(
        request.batch_size, request.static_batch, request.static_shape, request.settings, request.dims
    )


def resolve_submit(request: SubmitOptions, progress: Progress) -> ResolvedSubmit:
    order, options, selection = _without_jobs(request), options_of(request), select(request)
    order = replace(order, targets=selection.targets)
    require_known_settings((each.model for each in selection.models), options)
    targets = {target.name: target for each in selection.models for target in each.targets}
    wants = {name: resolve_target(target, order.defaults) for name, target in targets.items()}
    for want in (want for name in filter(order.selects, wants) for want in wants[name]):
        if order.mode == "container" and want.image is None and not want.config.external:
            raise BadInput(f"{want.config.subject} has no image to build in.\nAdd:  --image NAME")
    graphs = _Sources(request, selection.models, progress)
    _require_known_dims(options, graphs.sources)
    jobs, files = [], _Files()
    for each in selection.models:
        model, own = each.model, tuple(want for target in each.targets for want in wants[target.name])
        side_files = _about(model, files.side_files)
        for precision in each.precisions:
            source = graphs.of(model, precision)
            shaped = resolve_profiles(model, source.info.inputs, options)
            variant = _variant(request, model, source, shaped, options)
            verify = files.verification(model, source, shaped)
            ranked = model.precisions or (source.info.precision,)
            name = precision or source.info.precision
            rank = ranked.index(name) if name in ranked else len(ranked)
            jobs.append(ResolvedModel(model, name, rank, variant, source, shaped, own, side_files, verify))
    order = replace(order, jobs=tuple(jobs), uploads=files.paths)
    # What the planner refuses is said before the store or a cluster is touched.
    builds = plan_builds(order.jobs, lambda job, want: want, order.selects)
    if asked_precisions(request):
        _require_possible(builds, named_targets=order.targets is not None)
    return order


def _about(model: ModelConfig, act: Callable[[ModelConfig], T]) -> T:
    try:
        return act(model)
    except BadInput as error:
        raise BadInput(f"{model.subject}: {error}" if model.place else str(error)) from error


class _Sources:
    """Every graph that a selection needs, fetched side by side, each once."""

    def __init__(self, request: SubmitOptions, selected: tuple[Selected, ...], progress: Progress) -> None:
        folder = request.onnx_dir
        users = {
            each.model.graph(precision): each.model for each in selected for precision in each.precisions
        }

        places = _copies(users, Path(folder).expanduser()) if folder else {}

        def fetch(address: str) -> Source:
            def pinned(_: ModelConfig) -> Source:
                return resolve(places.get(address, address), token=request.api_key, progress=progress)

            return _about(users[address], pinned)

        pool = ThreadPoolExecutor(8)
        try:
            self._sources = dict(zip(users, pool.map(fetch, users), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.sources = list(self._sources.values())

    def of(self, model: ModelConfig, precision: str | None) -> Source:
        return self._sources[model.graph(precision)]


def _copies(addresses: Iterable[str], folder: Path) -> dict[str, str]:
    """Repositories may have the same layout, and one file must not stand for two graphs."""
    places = {address: on_disk(address, folder) for address in addresses if "://" in address}
    owners: dict[str, str] = {}
    for address, place in places.items():
        if owners.setdefault(place, address) != address:
            raise BadInput(
                f"--onnx-dir: {place} would stand for both {owners[place]} and {address}.\n"
                "Put each repository in a folder of its name, or select the models of one."
            )
    return places


def _require_known_dims(options: ShapeOptions, sources: list[Source]) -> None:
    shapes = (tensor.shape or () for source in sources for tensor in source.info.inputs)
    known = {size for shape in shapes for size in shape if isinstance(size, str)}
    for name in sorted(options.dims.keys() - known):
        raise BadInput(f'--dim {name}: no selected graph has a dimension "{name}". {suggest(name, known)}')


def _variant(
    request: SubmitOptions,
    model: ModelConfig,
    source: Source,
    shaped: ResolvedProfiles,
    options: ShapeOptions,
) -> str:
    """Shapes that differ from the job file's get a slot of their own."""
    if request.variant:
        return clean_name(request.variant)
    if options == ShapeOptions() or not model.place:
        return ""
    try:
        changed = resolve_profiles(model, source.info.inputs, ShapeOptions()) != shaped
    except BadInput:  # the job file leaves its shapes to the command line
        return ""
    return variant_name(options) if changed else ""


def _require_possible(builds: list[Build], *, named_targets: bool) -> None:
    """A precision that the user named is an error for a target that they named, or if no target has it."""
    skipped = [build for build in builds if build.skipped]
    if skipped and (named_targets or len(skipped) == len(builds)):
        raise BadInput(f"{skipped[0].targets[0].config.subject}: {skipped[0].skipped}.")


class _Files:
    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self._blobs: dict[str, Blob] = {}

    def _blob(self, path: str) -> Blob:
        if path not in self._blobs:
            try:
                self._blobs[path] = describe_file(Path(path))
            except OSError as error:
                advice = misplaced(Path(path)) or ""
                raise BadInput(f"{path} cannot be read: {error.strerror}.\n{advice}".strip()) from error
            self.paths[self._blobs[path].sha256] = path
        return self._blobs[path]

    def _listed(self, model: ModelConfig) -> Iterator[SideFile]:
        for paths, plugin in ((model.builder.plugins, True), (model.files, False)):
            yield from (
                SideFile(**dict(self._blob(path)), name=Path(path).name, plugin=plugin) for path in paths
            )

    def side_files(self, model: ModelConfig) -> tuple[SideFile, ...]:
        files, taken = tuple(self._listed(model)), set(_RESERVED_FILES)
        for file in files:
            if file.name.lower() in taken or (file.plugin and file.name == LOG_FILE):
                raise BadInput(
                    f'the name "{file.name}" is taken in the folder that a pull writes. Rename the file.'
                )
            taken.add(file.name.lower())
        return files

    def verification(
        self, model: ModelConfig, source: Source, shaped: ResolvedProfiles
    ) -> Verification | None:
        verify = model.verify
        if verify.inputs is None:
            plain = verify.atol is None and verify.rtol is None
            return None if plain else Verification(atol=verify.atol, rtol=verify.rtol)
        from farm.graph.accuracy.cases import check_samples

        inputs, outputs = Path(verify.inputs), Path(verify.outputs) if verify.outputs else None
        _about(model, lambda _: check_samples(source.info, shaped.profiles, inputs, outputs))
        return Verification(
            inputs=self._blob(str(inputs)),
            outputs=self._blob(str(outputs)) if outputs else None,
            atol=verify.atol,
            rtol=verify.rtol,
        )
