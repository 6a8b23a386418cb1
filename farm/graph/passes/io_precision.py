"""`io_precision`: float inputs and outputs in another type than the source graph's."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from farm.graph.passes.edit import Editor, freeze_weights, operator
from farm.graph.passes.opset import for_bfloat16
from farm.graph.walk import default_opset

_TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def set_io_types(proto: onnx.ModelProto, precisions: Mapping[str, str]) -> onnx.ModelProto:
    """Where the graph already casts to that type or from it, the cast goes and none is added."""
    if "bf16" in precisions.values() and default_opset(proto) < 13:
        proto = for_bfloat16(proto)
    model = ir.serde.deserialize_model(proto)
    if not default_opset(proto):  # a graph of plugins alone, which now needs Cast
        model.opset_imports[""] = 13
    freeze_weights(model)
    graph, editor = model.graph, Editor(model)
    types = {
        v: _TYPES[precisions[str(v.name)]] for v in (*graph.inputs, *graph.outputs) if v.name in precisions
    }
    for value, dtype in types.items():
        node = value.producer()
        if (
            node
            and operator(node) == "Concat"
            and any(each and types.get(each) == dtype for each in node.inputs)
        ):
            _join_as(editor, node, dtype)
        elif not value.is_graph_input():
            _retype_output(graph, editor, value, dtype)
    for value in (value for value in graph.inputs if value in types):
        _retype(editor, value, types[value])
    return ir.serde.serialize_model(model)


def _join_as(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    """Concatenate in `dtype`, so that a decoder's cache is not cast on its way from input to output."""
    for index, value in enumerate(node.inputs):
        if value is not None:
            node.replace_input_with(index, editor.cast(value, dtype))
    _retype(editor, node.outputs[0], dtype)


def _retype_output(graph: ir.Graph, editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    producer = value.producer()
    inner = producer.inputs[0] if producer and operator(producer) == "Cast" else None
    if inner is None or inner.dtype != dtype or inner.producer() is None or inner.is_graph_output():
        editor.replace_output(graph, value, editor.cast(value, dtype))
        return
    editor.replace_output(graph, value, inner)
    if producer and not value.uses():
        graph.remove(producer, safe=True)


def _retype(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    """Change a value's type, and give its readers the one that they had."""
    before, readers = value.dtype, []
    value.type = ir.TensorType(dtype)
    for node, index in list(value.uses()):
        result = node.outputs[0]
        if operator(node) == "Cast" and result.dtype == dtype and not result.is_graph_output() and node.graph:
            ir.convenience.replace_all_uses_with(result, value)
            node.graph.remove(node, safe=True)
        elif operator(node) not in ("Cast", "Shape", "Size"):
            readers.append((node, index))
    if readers and before:
        as_before = editor.cast(value, before)
        for node, index in readers:
            node.replace_input_with(index, as_before)
