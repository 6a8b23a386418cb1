"""One `polygraphy convert` in a process that stays warm, and the merging of its timing caches."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from polygraphy.backend.trt import NetworkFromOnnxPath, get_trt_logger
from polygraphy.tools import main as polygraphy
from polygraphy.tools.registry import TOOL_REGISTRY

from farm.system.plugins import load_plugin
from farm.system.tensorrt_version import import_runtime, load_lean_runtime
from farm.system.tensors import numpy_name

_parse = NetworkFromOnnxPath.call_impl
# The last graph's builder, network and parser, which are only valid together.
_parsed: dict[str, Any] = {}
# The plugin libraries that the forward-compatible engine under way is to carry.
to_embed: list[str] = []
_EMBED_PLUGINS = ["--trt-config-postprocess-script", str(Path(__file__).with_name("embed_plugins.py"))]


def convert(request: dict[str, Any]) -> dict[str, Any]:
    """Run the command, and describe the inputs and outputs as TensorRT's network has them.

    request: {runtime, arguments, folder, valued: [input names], plugins: [files in the folder],
              forward_compatible, network: a name under which to keep the parsed graph, or null}
    """
    _streamline(request["runtime"], any(word.startswith(("-v", "--verb")) for word in request["arguments"]))
    described: dict[str, Any] = {}
    name, forward = request["network"] or "", request["forward_compatible"]
    plugins = [Path(request["folder"], file) for file in request["plugins"]]
    if forward and not load_lean_runtime():
        raise RuntimeError(
            "The toolchain has lost its lean runtime, which a forward-compatible engine embeds."
        )
    for plugin in plugins:
        # Polygraphy only opens a library, which registers nothing if the library lists its plugins.
        if not load_plugin(request["runtime"], plugin) and forward:
            raise RuntimeError(
                f"The plugin {plugin.name} exports no getCreators, so a forward-compatible engine cannot "
                "carry it. Export getCreators and setLoggerFinder from it, or drop forward_compatible."
            )

    def parse(loader: Any) -> Any:
        if name not in _parsed:
            _parsed.clear()
            _parsed[name] = _parse(loader)
        _, network, parser = _parsed[name]
        if forward:
            to_embed[:] = [*map(str, plugins), *parser.get_used_vc_plugin_libraries()]
        described["inputs"] = [_tensor(network.get_input(i)) for i in range(network.num_inputs)]
        described["outputs"] = [_tensor(network.get_output(i)) for i in range(network.num_outputs)]
        _require_values(described["inputs"], request["valued"])
        return _parsed[name]

    NetworkFromOnnxPath.call_impl = parse
    home = os.getcwd()
    os.chdir(request["folder"])
    try:
        if polygraphy([*request["arguments"], *(_EMBED_PLUGINS if forward else ())]) != 0:
            raise RuntimeError("")
    finally:
        os.chdir(home)
        _parsed.pop("", None)
    return described


def merge_timings(request: dict[str, Any]) -> dict[str, Any]:
    """Add the timings in the file `other` to the file `into`, if TensorRT takes them.

    request: {runtime, into, other}
    """
    builder = import_runtime(request["runtime"]).Builder(get_trt_logger())
    config, into = builder.create_builder_config(), Path(request["into"])
    ours, theirs = (config.create_timing_cache(path.read_bytes()) for path in (into, Path(request["other"])))
    if ours and theirs and ours.combine(theirs, False):
        into.write_bytes(bytes(ours.serialize()))
    return {}


@cache
def _streamline(runtime: str, verbose: bool) -> None:
    """Spare each build the parsers of Polygraphy's other tools, and thousands of lines that it would drop."""
    TOOL_REGISTRY[:] = [tool for tool in TOOL_REGISTRY if tool.name == "convert"]
    if verbose:
        return
    logger, warning = type(get_trt_logger()), int(import_runtime(runtime).Logger.WARNING)
    log = logger.log
    logger.log = lambda self, level, text: log(self, level, text) if int(level) <= warning else None


def _tensor(tensor: Any) -> dict[str, Any]:
    try:
        shape = list(tensor.shape)
    except ValueError:  # the rank is known only at run time
        shape = [-1]
    return {
        "name": tensor.name,
        "dtype": numpy_name(tensor.dtype),
        "shape": shape,
        "shape_tensor": bool(tensor.is_shape_tensor),
    }


def _require_values(inputs: list[dict[str, Any]], valued: list[str]) -> None:
    """Polygraphy would freeze a shape tensor to 1, or take values for a shape, and carry on."""
    for tensor in inputs:
        name = tensor["name"]
        if tensor["shape_tensor"] and name not in valued:
            raise RuntimeError(f'TensorRT reads input "{name}" as a shape. Give its range under "values".')
        if name in valued and not tensor["shape_tensor"]:
            raise RuntimeError(f'TensorRT does not read input "{name}" as a shape. Remove it from "values".')
