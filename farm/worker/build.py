"""One build: fetch the graph, rewrite it, run Polygraphy, upload the engine."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.builder.log_parser import inconsistent_profile, is_parse_error
from farm.builder.process import ENGINE_FILE, GRAPH_FILE, LOG_FILE
from farm.builder.toolchain import Toolchain
from farm.errors import FarmError, Transient
from farm.graph.info import GraphTensor, Source
from farm.graph.obstacles import explain_failure, obstacles_for
from farm.graph.rewrite_cache import as_analysed
from farm.planner.recipe import Recipe
from farm.records import RTX, Analysis, Blob, BuildRecord, BuiltFor, EngineArtifact, Tensor, ranges_of
from farm.store import layout
from farm.store.chunks import make_index
from farm.system.cuda import Gpu
from farm.system.host import host_l4t, host_os
from farm.util.hashing import hash_value
from farm.util.masking import MASK
from farm.util.progress import Event
from farm.util.text import format_size
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Completed, Task
from farm.worker.timing_cache import SharedTimingCache

# A builder that held a larger graph would sit on memory that is promised to other builds.
_WARM_UP_TO = 512 << 20
_INDEX_FILE = "model.chunks"


def build_place(recipe: Recipe, version: str) -> str:
    return layout.build_key(recipe.digest, recipe.toolchain(version))


@dataclass(frozen=True)
class BuildTask(Task[BuildRecord]):
    """Build one engine and upload it. `valued` are the inputs whose ranges hold values."""

    kind, activity = BuildRecord, "build"

    source: Source
    recipe: Recipe
    valued: tuple[str, ...]
    analysis: Analysis | None = None

    @property
    def ranges(self) -> Blob | None:
        return ranges_of(self.analysis)

    @property
    def place(self) -> str:
        return build_place(self.recipe, self.requirements.version)

    def describe(self, result: Completed[BuildRecord]) -> str:
        return f"{format_size(result.record.engine.size)} in {result.seconds:.1f} s"

    def run(self, context: TaskContext) -> BuildRecord:
        return BuildRecord(key=self.key, engine=_build(self, context))


def _build(task: BuildTask, context: TaskContext) -> EngineArtifact:
    recipe = task.recipe
    settings = [f"{name}={MASK}" for name, _ in recipe.options.env]
    command = " ".join([*settings, shlex.join(recipe.command())])
    (context.folder / LOG_FILE).write_text(f"# {context.toolchain.title}\n$ {command}\n", "utf-8")
    original = context.graph(task.source)
    context.progress(Event("build", task.name))
    if recipe.rewrites.open_batch or recipe.rewrites.repairs or recipe.rewrites.faster_forms:
        from farm.graph.equivalence import confirm_rewrites

        if doubt := confirm_rewrites(original, task.source, recipe.rewrites, recipe.profiles[0]):
            context.progress(Event("warning", f"{task.name}: {doubt}"))
    ranges = context.fetch(task.ranges, "ranges.json") if task.ranges else None
    graph = as_analysed(original, task.source.sha256, recipe.rewrites, task.analysis, ranges)
    for plugin in recipe.plugins:
        context.fetch(plugin, plugin.name)
    reads = [graph, *(graph.parent / file.name for file in task.source.files[1:])]
    try:
        network = _convert_with_timings(task, context, graph, reads if graph == original else [graph.parent])
    except Transient:
        raise
    except FarmError as error:
        # TensorRT stops at its first obstacle, and the user should learn of all of them at once.
        obstacles = obstacles_for(task.source.info, context.toolchain.runtime, context.toolchain.version)
        raise FarmError(explain_failure(str(error), obstacles, with_plugins=bool(recipe.plugins))) from error
    if cause := inconsistent_profile((context.folder / LOG_FILE).read_text("utf-8", "replace")):
        raise FarmError(cause)
    context.free()
    context.require_unchanged(task.source, original)
    blob = context.upload(context.folder / ENGINE_FILE, task.name)
    chunks = None
    if index := make_index(context.folder / ENGINE_FILE):
        (context.folder / _INDEX_FILE).write_bytes(index)
        chunks = context.upload(context.folder / _INDEX_FILE, None)
    # A caller gets each output in the graph's type, unless io_precision chose another.
    outputs = tuple(t for t in task.source.info.outputs if t.name not in dict(recipe.rewrites.io_types))
    return EngineArtifact(
        **dict(blob),
        chunks=chunks,
        command=recipe.command(),
        inputs=_tensors(network["inputs"], task.source.info.inputs),
        outputs=_tensors(network["outputs"], outputs),
        profiles=recipe.all_profiles,
        analysis=task.analysis,
        computes_in="fp32" if _stayed_in_fp32(graph, recipe) else None,
        built_for=built_for(recipe, context.toolchain, context.gpu),
    )


def _stayed_in_fp32(graph: Path, recipe: Recipe) -> bool:
    if not recipe.rewrites.precision or recipe.rewrites.quantised:
        return False
    from farm.graph.passes.mixed_precision import computes_in_16_bits

    return not computes_in_16_bits(graph)


def _convert(
    task: BuildTask, context: TaskContext, graph: Path, reads: list[Path], *extra: str
) -> dict[str, Any]:
    recipe = task.recipe
    arguments = [str(graph) if word == GRAPH_FILE else word for word in recipe.command()[1:]]
    # RTX gives the same bytes from a network that it has built before, so that is parsed only once.
    alike = [digest for part, digest in recipe.parts.items() if part != "shapes"]
    request = {
        "op": "convert",
        # Polygraphy would go by the file's name, which may end in anything.
        "arguments": [*arguments, "--model-type", "onnx", *extra],
        "folder": str(context.folder),
        "valued": task.valued,
        "plugins": [plugin.name for plugin in recipe.plugins],
        "forward_compatible": recipe.compatibility.forward,
        "network": hash_value([alike, str(graph)]) if recipe.platform.runtime == RTX else None,
    }
    return context.builder.call(
        context.toolchain,
        request,
        context.folder,
        reads=reads,
        # A plugin cannot be unloaded, and a flag may change the state of Polygraphy.
        keep_warm=task.source.size <= _WARM_UP_TO and not (recipe.plugins or recipe.options.extra_args),
        environment=dict(recipe.options.env),
    )


def _convert_with_timings(
    task: BuildTask, context: TaskContext, graph: Path, reads: list[Path]
) -> dict[str, Any]:
    if task.recipe.platform.runtime == RTX or context.gpu is None or not context.settings.timing_caches:
        return _convert(task, context, graph, reads)
    timings, network = SharedTimingCache(task.recipe, context), None
    load, save = ("--load-timing-cache", timings.file.name), ("--save-timing-cache", timings.file.name)
    if timings.fetch():
        try:
            network = _convert(task, context, graph, reads, *load, *save)
        except FarmError as error:
            log = (context.folder / LOG_FILE).read_text(errors="replace")
            if isinstance(error, Transient) or is_parse_error(log):
                raise
            context.progress(Event("note", f"{task.name}: trying again without the shared timing cache."))
            timings.file.unlink()
    network = network or _convert(task, context, graph, reads, *save)
    timings.publish()
    return network


def _tensors(described: list[dict[str, Any]], originals: tuple[GraphTensor, ...]) -> tuple[Tensor, ...]:
    dtypes = {tensor.name: tensor.dtype for tensor in originals}
    return tuple(Tensor(**each, source_dtype=dtypes.get(each["name"], each["dtype"])) for each in described)


def built_for(recipe: Recipe, toolchain: Toolchain, gpu: Gpu | None) -> BuiltFor:
    """The GPU and the toolchain are the ones that the builder really had."""
    return BuiltFor(
        runtime=toolchain.runtime,
        version=toolchain.version,
        cuda=toolchain.cuda,
        cc=(gpu.cc,) if gpu else recipe.hardware.ccs,
        gpu=gpu.name if gpu else None,
        os=recipe.platform.os or host_os(),
        arch=recipe.platform.arch,
        l4t=host_l4t() if gpu else None,
        forward_compatible=recipe.compatibility.forward,
        same_cc_compatible=recipe.compatibility.same_cc,
        ampere_plus=recipe.compatibility.ampere_plus,
        host_code=recipe.compatibility.forward or bool(recipe.plugins),
        unsupported_gpu=recipe.hardware.use_gpu,
        multiprocessors=gpu.multiprocessors if gpu else None,
        gpu_memory=gpu.memory if gpu else None,
        embeds_plugins=recipe.compatibility.forward and bool(recipe.plugins),
    )
