"""An fp32 graph with its layers in int8 or fp8, in the QDQ form that TensorRT takes."""

import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.graph.info import Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import constant, operator
from farm.graph.passes.half_scales import halve_scales
from farm.graph.passes.mixed_precision import KEEP, named_nodes, to_half
from farm.graph.passes.opset import raise_opset
from farm.graph.walk import all_nodes

_OPERATORS = ["Conv", "Gemm", "MatMul"]
# The first opsets with a scale for each channel, and with fp8 values or fp16 scales.
_PER_CHANNEL_OPSET, _NARROW_OPSET = 13, 19
_LARGEST_FP8 = 448.0
_LARGEST_FP8_KERNEL = 32


class Quantiser:
    """The quantised forms of one prepared graph, which differ in the layers that they quantise.

    A layer is a convolution or matrix product of an activation with stored weights. `layers` has the
    activation of each by its id, in the graph's order, and `model` is the graph that has those ids.
    `slow` are the layers that TensorRT has no fast kernel for in this precision.
    """

    def __init__(self, model: onnx.ModelProto, weights: Weights, rewrites: Rewrites) -> None:
        precision, half = str(rewrites.quantised), bool(rewrites.precision)
        opset = _NARROW_OPSET if half or precision == "fp8" else _PER_CHANNEL_OPSET
        wanted = f"{precision} with fp16 around it" if half else precision
        # The opset converter adds nodes without names.
        self.model = named_nodes(raise_opset(named_nodes(model, rewrites.keep_fp32), opset, wanted))
        self._weights, self._precision, self._rewrites = weights, precision, rewrites
        self._stored: dict[str, ir.TensorProtocol] = {}
        self._fragments: dict[tuple[str, float], onnx.GraphProto] = {}
        self.layers: dict[str, str] = {}
        self.slow: set[str] = set()
        for node in ir.serde.deserialize_model(self.model).graph:
            if (weight := _weight(node)) is not None and node.inputs[0] is not None:
                self.layers[str(node.name)] = str(node.inputs[0].name)
                self._stored[str(node.name)] = weight
                kernel, groups = math.prod(weight.shape.numpy()[2:]), node.attributes.get_int("group", 1)
                if precision == "fp8" and (groups != 1 or kernel > _LARGEST_FP8_KERNEL):
                    self.slow.add(str(node.name))

    def rewrite(self, ranges: Mapping[str, float], kept_fp32: Collection[str] = ()) -> onnx.ModelProto:
        model = self.quantised(ranges)
        if not self._rewrites.precision:
            return model
        present = {node.name for node in all_nodes(model)}
        kept = present.intersection(kept_fp32)
        halved = to_half(model, self._weights, Rewrites("fp16", half_norms=self._rewrites.half_norms), kept)
        return _pruned(halve_scales(halved, self._weights))

    def quantised(self, ranges: Mapping[str, float]) -> onnx.ModelProto:
        """`ranges` has the layers to quantise, each with the largest magnitude of its activation."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        nodes: dict[object, onnx.NodeProto] = {}
        constants: dict[str, TensorProto] = {}
        for index, node in enumerate(model.graph.node):
            if node.name in ranges and node.name in self.layers:
                fragment = self._fragment(node, ranges[node.name])
                # Layers that read one tensor get nodes of one name for it, and so share them.
                nodes |= {each.name: each for each in fragment.node if each.name != node.name}
                constants |= {each.name: each for each in fragment.initializer}
                node.input[:2] = next(each for each in fragment.node if each.name == node.name).input
            nodes[index] = node
        ordered = onnx.GraphProto(node=list(nodes.values()), initializer=list(constants.values()))
        del model.graph.node[:]
        model.graph.MergeFrom(ordered)
        return _pruned(model)

    def _fragment(self, node: onnx.NodeProto, largest: float) -> onnx.GraphProto:
        if (node.name, largest) not in self._fragments:
            stored = self._stored[node.name]
            weight = np.concatenate(list(self._weights.arrays(stored))).reshape(stored.shape.numpy())
            fragment = _quantise_layer(node, weight, largest, self._precision, self._rewrites.float_weights)
            for tensor in fragment.initializer:
                self._weights.take(tensor, Path())
            # Protobuf frees cleared fields only with the whole message.
            self._fragments[node.name, largest] = onnx.GraphProto.FromString(fragment.SerializeToString())
        return self._fragments[node.name, largest]


def write_ranges(path: Path, precision: str, ranges: Mapping[str, float]) -> None:
    """With the source, this file is all that it takes to quantise a graph the same way again."""
    path.write_text(json.dumps({"precision": precision, "ranges": ranges}, sort_keys=True), "utf-8")


def read_ranges(path: Path) -> tuple[str, dict[str, float]]:
    document = json.loads(path.read_bytes())
    return document["precision"], document["ranges"]


def _weight(node: ir.Node) -> ir.TensorProtocol | None:
    if operator(node) not in _OPERATORS or node.doc_string == KEEP:
        return None
    activation, weight = (constant(value) if value else None for value in node.inputs[:2])
    if activation is not None or weight is None or weight.dtype != ir.DataType.FLOAT or not weight.size:
        return None
    return weight if node.op_type == "Conv" or len(weight.shape) == 2 else None


def _pruned(model: onnx.ModelProto) -> onnx.ModelProto:
    return ir.serde.serialize_model(RemoveUnusedNodesPass()(ir.serde.deserialize_model(model)).model)


def _quantise_layer(
    node: onnx.NodeProto, weight: NDArray[Any], largest: float, precision: str, float_weights: bool
) -> onnx.GraphProto:
    """The layer without its bias, behind the nodes that ONNX Runtime's quantiser puts on its inputs.

    Given a whole graph, that needs all weights in memory, and rounds a tensor for every node that reads
    it, also for a layer that was left out.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    x, w = f"{node.input[0]}__{precision}", f"{node.input[1]}__{precision}_weight{'_t' * transposed}"
    layer = helper.make_node(node.op_type, [x, w], ["y"], name=node.name)
    layer.attribute.extend(node.attribute)
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in (x, "y"))
    graph = helper.make_graph([layer], "layer", inputs, outputs, [numpy_helper.from_array(weight, w)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _NARROW_OPSET)])
    options: dict[str, Any] = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "AddQDQPairToWeight": float_weights,
        "OpTypesToExcludeOutputQuantization": _OPERATORS,
    }
    kind = QuantType.QInt8 if precision == "int8" else QuantType.QFLOAT8E4M3FN
    if precision == "fp8":
        # Its own scale for fp8 cuts off all beyond 4.5 standard deviations.
        zero = np.array(0, ml_dtypes.float8_e4m3fn)
        options["TensorQuantOverrides"] = {
            name: [{"scale": np.array((most or 1.0) / _LARGEST_FP8, np.float32), "zero_point": zero}]
            for name, most in ((x, largest), (w, float(np.abs(weight).max())))
        }
    bounds = np.array(-largest, np.float32), np.array(largest, np.float32)
    ranges = TensorsData(CalibrationMethod.MinMax, {x: bounds})
    quantiser = QDQQuantizer(
        model, precision == "int8", False, kind, kind, ranges, [], [], _OPERATORS, options
    )
    result: onnx.GraphProto = quantiser.quantize_model().graph
    own = {x: node.input[0], w: node.input[1]}
    for each in result.node:
        each.input[:] = [own.get(name, name) for name in each.input]
    return onnx.GraphProto(node=result.node, initializer=[t for t in result.initializer if t.name != w])
