"""Equal forms of a graph, for which TensorRT may have faster kernels. Tuning finds out whether it does."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.graph.lazy_weights import Weights
from farm.graph.passes.faster.attention import guard_after_product
from farm.graph.passes.faster.constants import fold_known_values
from farm.graph.passes.faster.convolutions import stride_as_channels
from farm.graph.passes.faster.rows import only_rows_that_are_read, rows_as_matrices

_FORMS = (
    fold_known_values,
    stride_as_channels,
    guard_after_product,
    only_rows_that_are_read,
    rows_as_matrices,
)


def use_faster_forms(model: ir.Model, weights: Weights) -> bool:
    """Returns whether any node changed."""
    changed = False
    for form in _FORMS:
        if form(model, weights):
            changed = True
            RemoveUnusedNodesPass()(model)
    return changed
