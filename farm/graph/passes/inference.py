"""The types and shapes that ONNX infers for a model, kept apart from it.

Inference makes up dimension names, and TensorRT reads meaning into names.
"""

from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from farm.graph.walk import all_graphs

Sizes = tuple[int | str | None, ...]


def flattened(proto: onnx.ModelProto) -> ir.Model:
    """The model sorted and without local functions, since each call may have other types and shapes."""
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.graph.sort()
    return InlinePass()(model).model if model.functions else model


def _forget_shapes(proto: onnx.ModelProto) -> None:
    for depth, graph in enumerate(all_graphs(proto)):
        del graph.value_info[:]
        for value in (*graph.output, *(graph.input if depth else ())):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for dimension in (each for value in proto.graph.input for each in value.type.tensor_type.shape.dim):
        if dimension.dim_value < 0:
            dimension.ClearField("dim_value")


class Inferred:
    """What is known of each value of a flattened model, as it was when this was made.

    Exporters leave the sizes of their example in `declared` shapes. Without those, only the inputs' count.
    """

    def __init__(self, model: ir.Model, *, declared: bool = True) -> None:
        proto = ir.serde.serialize_model(model)
        if not declared:
            _forget_shapes(proto)
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        nodes = zip(model.graph.all_nodes(), ir.from_proto(proto).graph.all_nodes(), strict=True)
        self._twins = {
            value: twin
            for node, other in nodes
            for value, twin in zip(
                (*node.inputs, *node.outputs), (*other.inputs, *other.outputs), strict=False
            )
            if value is not None and twin is not None
        }

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return self._twins[value].dtype if value in self._twins else None

    def shape(self, value: ir.Value | None) -> Sizes | None:
        """Each dimension is a size, a name or None. The result is None if even the rank is unknown."""
        if value not in self._twins or (shape := self._twins[value].shape) is None:
            return None
        return tuple(each if isinstance(each, int) else each.value for each in shape)

    def type_proto(self, value: ir.Value | None, shape: Sizes | None = None) -> onnx.TypeProto:
        """With `shape` in the place of the value's own. It is empty for an omitted input."""
        if (dtype := self.dtype(value)) is None:
            return onnx.TypeProto()
        return onnx.helper.make_tensor_type_proto(dtype, shape or self.shape(value))
