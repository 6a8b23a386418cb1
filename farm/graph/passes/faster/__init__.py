"""Equal forms of a graph, for which TensorRT may have faster kernels. Tuning finds out whether it does."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.graph.info import Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes.faster.attention import guard_after_product
from farm.graph.passes.faster.constants import fold_known_values
from farm.graph.passes.faster.convolutions import pooled_as_products, stride_as_channels
from farm.graph.passes.faster.products import activations_apart, one_projection, only_rows_that_are_read


def use_faster_forms(model: ir.Model, weights: Weights, rewrites: Rewrites) -> bool:
    """Returns whether any node changed."""
    forms = [stride_as_channels, guard_after_product, only_rows_that_are_read]
    if not rewrites.keep_fp32:  # It would no longer find its nodes by their names or types.
        forms = [fold_known_values, *forms, pooled_as_products, one_projection]
    if rewrites.activations_apart:
        forms.append(activations_apart)
    changed = False
    for form in forms:
        if form(model, weights):
            changed = True
            RemoveUnusedNodesPass()(model)
    return changed
