"""Writing a first job file, for a graph or for the folder of an export."""

import os
import posixpath
import re
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from farm.config.addresses import graph_address, name_for
from farm.config.fields import clean_name
from farm.config.options import ApiKey
from farm.config.registry import DEFAULT_JOBS, Registry, load_registry
from farm.driver.options import PathLike
from farm.errors import BadInput, FarmError
from farm.graph.obstacles import describe_obstacle, obstacles_for
from farm.graph.sources.checkpoints import WEIGHTS, no_graph
from farm.graph.sources.export_folder import ExportFolder, list_folder
from farm.graph.sources.resolve import materialise, resolve
from farm.planner import job_template
from farm.planner.profiles import as_key
from farm.planner.stated_sizes import PartConfigs
from farm.records import RTX
from farm.util.extras import require
from farm.util.options import Argument, Option
from farm.util.progress import Event, Progress, silent

_HUB_SNAPSHOT = re.compile(r"models--(?:[\w.-]+--)?([\w.-]+)[/\\]snapshots[/\\][0-9a-f]{40,64}")


def init(
    onnx: Annotated[
        PathLike | None, Argument("A graph, the folder of an export, or hf://org/repo. Default: MiniLM.")
    ] = None,
    *,
    jobs: Annotated[PathLike, Option("The folder to write into.", metavar="DIR")] = DEFAULT_JOBS,
    name: Annotated[str | None, Option("The model's name. Default: from its path.")] = None,
    api_key: ApiKey = None,
    progress: Progress = silent,
) -> Path:
    """Write a job file for a graph, an export or MiniLM, into the folder `jobs`. Nothing is overwritten.

    An export becomes one model, with a part for each graph and with its tokenizer and configs as side files.
    The ranges come from those configs or are guesses, and the graphs ran at them on the CPU. If not, a
    warning says so. For a checkpoint, the error has the command that exports it.
    """
    folder = Path(jobs)
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder}: is a file, and init writes into a folder.")
    registry = load_registry(folder) if folder.exists() else Registry()
    if onnx is None:
        path = _free_path(folder, name or "minilm", registry)
        text = job_template.MINILM.replace("minilm:", f"{as_key(path.stem)}:")
    else:
        require("build", "onnx", "onnx_ir", "onnxruntime")
        address = graph_address(os.fspath(onnx), Path())
        export, graph = _open(address, api_key, progress)
        named_by = _HUB_SNAPSHOT.sub(r"\1", export.address(graph or "model.onnx"))
        path = _free_path(folder, name or name_for(named_by), registry)
        text = _model_text(export, graph, path)
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(job_template.job_text(text, with_targets=not registry.targets))
    return path


def _free_path(folder: Path, name: str, registry: Registry) -> Path:
    path = folder / f"{clean_name(name)}.yaml"
    if (declared := registry.find(path.stem)) or path.exists():
        taken = declared.subject if declared else path
        raise BadInput(f"{taken} is there already. Edit it, or choose another name:  --name NAME")
    return path


def _open(address: str, token: str | None, progress: Progress) -> tuple[ExportFolder, str | None]:
    """The folder that `address` names; or that of the graph that it names, and the graph."""
    is_remote = "://" in address
    parent, file = posixpath.split(address) if is_remote else os.path.split(address)
    if not file.lower().endswith(".onnx") if is_remote else os.path.isdir(address):
        export = list_folder(address, token, progress)
        if export.parts():
            return export, None
        if export.names or not is_remote or not file:
            raise no_graph(export)
    export = ExportFolder(parent.rstrip("/"), (file,), token, progress)
    # A graph can do without the configs beside it. Listing its folder on S3 would list all below it too.
    if not address.startswith("s3://"):
        with suppress(FarmError):
            export = list_folder(parent, token, progress, depth=1)
    if file.endswith(WEIGHTS) and file in export.names and (is_remote or "config.json" in export.names):
        raise no_graph(export)
    return export, Path(address[len(export.root) + 1 :]).as_posix()


def _model_text(export: ExportFolder, alone: str | None, path: Path) -> str:
    """A graph that is named `alone` ships no side files and needs none: they may be another's."""
    from farm.planner.shape_search import find_shapes

    graphs = {Path(alone).stem: alone} if alone else export.parts()
    sources = {
        part: resolve(export.address(graph), token=export.token, progress=export.progress)
        for part, graph in graphs.items()
    }
    configs = dict.fromkeys(graphs, PartConfigs({}, {}))
    with suppress(FarmError) if alone else nullcontext():
        configs = {part: PartConfigs.of(part, export.configs(graph)) for part, graph in graphs.items()}
    found = find_shapes(sources, configs, partial(materialise, token=export.token, progress=export.progress))

    def written(address: str) -> str:
        if "://" in address or not Path(address).is_relative_to(Path.cwd()):
            return address
        relative = Path(os.path.relpath(address, path.parent.resolve())).as_posix()
        return f"./{relative}" if relative.startswith("~") else relative

    shared = [] if alone else export.side_files(graphs.values())
    parts, taken = {}, [*shared, *graphs.values()]
    for part in found:
        graph, source, doubt = graphs[part], sources[part], found[part].doubt
        place = f"{path}: {part}" if len(graphs) > 1 else path
        if doubt:
            export.progress(Event("warning", f"{place}: {doubt} Set them by hand."))
        for obstacle in obstacles_for(source.info, RTX):
            if not obstacle.repair:
                export.progress(
                    Event("warning", f"{place}: TensorRT-RTX refuses {describe_obstacle(obstacle, 1)}")
                )
        own = (
            [] if alone else [name for name in export.beside(posixpath.dirname(graph)) if name not in shared]
        )
        files = [written(export.pattern(name)) for name in own]
        parts[part] = job_template.PartDraft(written(source.address), files, source.info, found[part])
        taken += own
    files = [written(export.pattern(name)) for name in shared]
    return job_template.model_text(path.stem, parts, files, [] if alone else export.others(taken))
