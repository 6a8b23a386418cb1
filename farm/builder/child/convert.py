"""One `polygraphy convert`, in a process that stays warm."""

import os
from functools import cache
from typing import Any

from polygraphy.backend.trt import NetworkFromOnnxPath, get_trt_logger
from polygraphy.tools import main as polygraphy
from polygraphy.tools.registry import TOOL_REGISTRY

from farm.system.tensorrt_version import import_runtime
from farm.system.tensors import numpy_name

_parse = NetworkFromOnnxPath.call_impl
# The last graph's builder, network and parser, which are only valid together.
_parsed: dict[str, Any] = {}


def convert(request: dict[str, Any]) -> dict[str, Any]:
    """Run the command, and describe the inputs and outputs as TensorRT's network has them.

    request: {runtime, arguments, folder, valued: [input names], network: a name under which to keep the
    parsed graph for the next request, or null}
    """
    _streamline(request["runtime"])
    described: dict[str, Any] = {}
    name = request["network"] or ""

    def parse(loader: Any) -> Any:
        if name not in _parsed:
            _parsed.clear()
            _parsed[name] = _parse(loader)
        network = _parsed[name][1]
        described["inputs"] = [_tensor(network.get_input(i), True) for i in range(network.num_inputs)]
        described["outputs"] = [_tensor(network.get_output(i), False) for i in range(network.num_outputs)]
        _require_values(described["inputs"], request["valued"])
        return _parsed[name]

    NetworkFromOnnxPath.call_impl = parse
    home = os.getcwd()
    os.chdir(request["folder"])
    try:
        if polygraphy(request["arguments"]) != 0:
            raise RuntimeError("")
    finally:
        os.chdir(home)
        _parsed.pop("", None)
    return described


@cache
def _streamline(runtime: str) -> None:
    """Spare each build the parsers of Polygraphy's other tools, and thousands of lines that it would drop."""
    TOOL_REGISTRY[:] = [tool for tool in TOOL_REGISTRY if tool.name == "convert"]
    logger, warning = type(get_trt_logger()), int(import_runtime(runtime).Logger.WARNING)
    log = logger.log
    logger.log = lambda self, level, text: log(self, level, text) if int(level) <= warning else None


def _tensor(tensor: Any, is_input: bool) -> dict[str, Any]:
    try:
        shape = list(tensor.shape)
    except ValueError:  # the rank is known only at run time
        shape = [-1]
    return {
        "name": tensor.name,
        "dtype": numpy_name(tensor.dtype),
        "shape": shape,
        "shape_tensor": is_input and bool(tensor.is_shape_tensor),
    }


def _require_values(inputs: list[dict[str, Any]], valued: list[str]) -> None:
    """Polygraphy would freeze a shape tensor to 1, or take values for a shape, and carry on."""
    for tensor in inputs:
        name = tensor["name"]
        if tensor["shape_tensor"] and name not in valued:
            raise RuntimeError(f'TensorRT reads input "{name}" as a shape. Give its range under "values".')
        if name in valued and not tensor["shape_tensor"]:
            raise RuntimeError(f'TensorRT does not read input "{name}" as a shape. Remove it from "values".')
