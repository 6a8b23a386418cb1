"""Storing int32 biases as floats, since TensorRT cannot dequantise int32."""

import numpy as np
import onnx

from farm.graph.operators import NodeRefusal
from farm.graph.scope import ReadTensor, Scope, attribute, constant_node, operand, scopes
from farm.graph.walk import default_opset

NAME = "fold_int32_bias"


def refusal(node: onnx.NodeProto, scope: Scope) -> NodeRefusal | None:
    if node.op_type != "DequantizeLinear":
        return None
    tensor = scope.stored(operand(node, 0))
    if tensor is None or tensor.data_type != onnx.TensorProto.INT32:
        return None
    foldable = all(scope.is_constant(name) for name in node.input if name) and not attribute(
        node, "block_size"
    )
    return NodeRefusal("TensorRT does not dequantise int32.", repair=NAME if foldable else None)


def fold_int32_bias(model: onnx.ModelProto, read: ReadTensor) -> None:
    opset = default_opset(model)
    for scope in reversed(list(scopes(model))):
        replacements = {}
        for place, node in enumerate(scope.body.node):
            if (found := refusal(node, scope)) and found.repair:
                values, scale, *zero = (scope.evaluate(name, opset, read) for name in node.input if name)
                along = [1] * values.ndim
                if scale.size > 1:
                    along[attribute(node, "axis", 1)] = -1
                steps = values - (zero[0].reshape(along) if zero else 0)
                bias = steps.astype(np.float32) * scale.reshape(along).astype(np.float32)
                kind = attribute(node, "output_dtype")
                dtype = onnx.helper.tensor_dtype_to_np_dtype(kind) if kind else scale.dtype
                replacements[place] = [constant_node(node.output[0], np.asarray(bias, dtype))]
        scope.replace_nodes(replacements)
