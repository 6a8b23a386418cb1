"""A form of PyTorch's attention that TensorRT can fuse."""

import onnx_ir as ir

from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, guarded, operator


def guard_after_product(model: ir.Model, weights: Weights) -> bool:
    """PyTorch zeroes the NaN rows of a softmax, which keeps TensorRT from fusing the attention around it.

    A softmax gives NaN only in whole rows, and those stay whole rows in the product with the values.
    """
    editor, changed = Editor(model), False
    for product in [node for node in model.graph.all_nodes() if operator(node) == "MatMul"]:
        guard = product.inputs[0].producer() if product.inputs[0] else None
        if guard is None or (shares := guarded(guard)) is None or (softmax := shares.producer()) is None:
            continue
        if operator(softmax) == "Softmax" and softmax.attributes.get_int("axis", -1) == -1:
            result, changed = editor.take_over(product, shares, product.inputs[1]), True
            editor.become(product, "Where", editor.before(product, "IsNaN", result), guard.inputs[1], result)
    return changed
