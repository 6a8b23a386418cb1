"""`truncate_long_and_double`: 32-bit inputs and outputs, and no doubles anywhere."""

import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper

from farm.graph.lazy_weights import convert, embed
from farm.graph.passes.edit import Editor, freeze_weights, tensor_dtype
from farm.graph.walk import all_nodes, all_tensor_types, all_tensors, default_opset

_TYPE_ATTRIBUTES = {"to", "dtype", "output_datatype", "output_dtype", "stash_type", "softmax_precision"}


def truncate(proto: onnx.ModelProto) -> onnx.ModelProto:
    _doubles_to_floats(proto)
    if not default_opset(proto):  # a graph of plugins alone, which now needs Cast
        proto.opset_import.add(domain="", version=13)
    model = ir.serde.deserialize_model(proto)
    freeze_weights(model)
    _cast_longs(model)
    return ir.serde.serialize_model(model)


def _doubles_to_floats(model: onnx.ModelProto) -> None:
    for declared in all_tensor_types(model):
        if declared.elem_type == TensorProto.DOUBLE:
            declared.elem_type = TensorProto.FLOAT
    for tensor in all_tensors(model):
        if tensor.data_type == TensorProto.DOUBLE:
            if tensor.data_location != TensorProto.EXTERNAL:
                embed(tensor, convert(numpy_helper.to_array(tensor), ir.DataType.FLOAT).tobytes())
            tensor.data_type = TensorProto.FLOAT
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT


def _cast_longs(model: ir.Model) -> None:
    """Integers stay 64 bits wide inside, since ONNX requires int64 for shapes and many indices."""
    graph, editor = model.graph, Editor(model)
    for value in graph.inputs:
        if tensor_dtype(value) == ir.DataType.INT64:
            value.type = ir.TensorType(ir.DataType.INT32)
            if uses := list(value.uses()):
                wide = editor.cast(value, ir.DataType.INT64)
                for node, index in uses:
                    node.replace_input_with(index, wide)
    for value in dict.fromkeys(graph.outputs):
        if tensor_dtype(value) == ir.DataType.INT64:
            editor.replace_output(graph, value, editor.cast(value, ir.DataType.INT32))
