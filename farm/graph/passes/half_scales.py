"""QuantizeLinear and DequantizeLinear in fp16, where the nodes that they feed were converted to fp16.

TensorRT runs a layer in int8 or fp8 only if no cast stands between it and its DequantizeLinear nodes.
The type of such a node is that of its scale.
"""

import numpy as np
import onnx
import onnx_ir as ir

from farm.graph.lazy_weights import Weights, convert
from farm.graph.passes.edit import Editor, constant, operator, tensor_dtype

_HALF = ir.DataType.FLOAT16
_REARRANGING = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# TensorRT refuses a scale of 0.
_SMALLEST_SCALE = float(np.finfo(np.float16).smallest_subnormal)


def halve_scales(proto: onnx.ModelProto, weights: Weights) -> onnx.ModelProto:
    """`proto` comes from `to_half`. The fp32 nodes that this replaces are left in it, unused."""
    model = ir.serde.deserialize_model(proto)
    twins = _Twins(Editor(model), weights)
    for node in list(model.graph.all_nodes()):
        is_inner_cast = operator(node) == "Cast" and not node.outputs[0].is_graph_output()
        if is_inner_cast and node.attributes.get_int("to") == _HALF and (twin := twins.of(node.inputs[0])):
            for user, index in list(node.outputs[0].uses()):
                user.replace_input_with(index, twin)
    return ir.serde.serialize_model(model)


def _has_plain_scale(node: ir.Node) -> bool:
    scale = constant(node.inputs[1]) if node.inputs[1] else None
    return scale is not None and scale.dtype == ir.DataType.FLOAT and "precision" not in node.attributes


class _Twins:
    """The fp16 twins of dequantised values. Each value and each scale gets one at most."""

    def __init__(self, editor: Editor, weights: Weights) -> None:
        self._editor, self._weights = editor, weights
        self._made: dict[ir.Value, ir.Value] = {}

    def of(self, value: ir.Value | None) -> ir.Value | None:
        """None for a value that no DequantizeLinear gives."""
        node = value.producer() if value else None
        if node is None or not node.inputs or (source := node.inputs[0]) is None:
            return None
        if operator(node) in _REARRANGING:
            twin = self.of(source)
            return self._copy(node, twin) if twin else None
        if operator(node) != "DequantizeLinear" or not _has_plain_scale(node):
            return None
        if "output_dtype" in node.attributes:
            return None
        before = source.producer()
        if before and operator(before) == "QuantizeLinear" and _has_plain_scale(before):
            source = self._made.get(source) or self._copy(before, self._narrowed(before), self._scale(before))
        return self._copy(node, source, self._scale(node))

    def _copy(self, node: ir.Node, *inputs: ir.Value) -> ir.Value:
        """The result of a node like `node`, with these as its first inputs."""
        if (old := node.outputs[0]) not in self._made:
            assert node.graph is not None
            self._made[old] = new = ir.Value(name=self._editor.name(old, "half"))
            given = [*inputs, *node.inputs[len(inputs) :]]
            copy = ir.Node("", node.op_type, given, node.attributes.values(), outputs=[new], name=new.name)
            node.graph.insert_after(node, copy)
        return self._made[old]

    def _narrowed(self, quantise: ir.Node) -> ir.Value:
        value = quantise.inputs[0]
        assert value is not None
        node = value.producer()
        if node and operator(node) == "Cast" and node.inputs[0] and tensor_dtype(node.inputs[0]) == _HALF:
            return node.inputs[0]
        if (tensor := constant(value)) is not None:
            return self._editor.initializer(value, tensor, _HALF)
        return self._editor.cast(value, _HALF)

    def _scale(self, node: ir.Node) -> ir.Value:
        scale = node.inputs[1]
        tensor = constant(scale) if scale else None
        assert scale is not None and tensor is not None
        if scale not in self._made:
            values = np.concatenate(list(self._weights.arrays(tensor))).clip(min=_SMALLEST_SCALE)
            halved = ir.tensor(convert(values, _HALF).reshape(tensor.shape.numpy()))
            self._made[scale] = self._editor.initializer(scale, halved, _HALF)
        return self._made[scale]
