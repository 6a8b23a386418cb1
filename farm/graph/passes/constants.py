"""Computing a constant now, and putting it into the graph in place of the node that gave it."""

from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.graph.scope import Array, Scope
from farm.graph.walk import default_opset

if TYPE_CHECKING:
    from farm.graph.lazy_weights import Weights


def value_of(name: str, scope: Scope, model: onnx.ModelProto, weights: "Weights") -> Array:
    import onnx_ir as ir

    def read(tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != tensor.EXTERNAL:
            return numpy_helper.to_array(tensor)
        pieces = list(weights.arrays(ir.serde.deserialize_tensor(tensor)))
        return np.reshape(np.concatenate(pieces), tuple(tensor.dims))

    return np.asarray(scope.evaluate(name, default_opset(model), read))


def constant_node(name: str, values: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def replace_nodes(scope: Scope, replacements: dict[int, list[onnx.NodeProto]]) -> None:
    """Put these nodes in the place of the one at each index. The others stay as they are."""
    nodes = scope.body.node
    for index, new in sorted(replacements.items(), reverse=True):
        del nodes[index]
        for node in reversed(new):
            nodes.insert(index, node)
