"""Applying the repairs of a recipe, each of which is a pass of its own."""

from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.graph.lazy_weights import Weights
from farm.graph.passes.cast_uint8_early import cast_uint8_early
from farm.graph.passes.fold_constants import fold_constants
from farm.graph.passes.fold_int32_bias import fold_int32_bias


def repair(model: onnx.ModelProto, weights: Weights, names: Collection[str]) -> onnx.ModelProto:
    for apply in (fold_constants, fold_int32_bias, cast_uint8_early):
        if apply.__name__ in names:
            apply(model, weights)
    # TensorRT also refuses a node whose result nothing reads.
    return ir.serde.serialize_model(RemoveUnusedNodesPass()(ir.serde.deserialize_model(model)).model)
