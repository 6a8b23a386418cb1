"""Equal forms of operators, for which TensorRT may have faster kernels. Tuning finds out whether it does."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.graph.info import FEW_CHANNELS
from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, constant, operator
from farm.graph.passes.inference import Inferred


def use_faster_forms(model: ir.Model, weights: Weights) -> bool:
    """Returns whether any node changed."""
    known, editor = Inferred(model), Editor(model)
    changed = False
    for node in list(model.graph.all_nodes()):
        if operator(node) == "Conv":
            changed |= _stride_as_channels(node, known, editor, weights)
        elif operator(node) == "MatMul":
            changed |= _guard_after_product(node, editor)
    if changed:
        RemoveUnusedNodesPass()(model)
    return changed


def _stride_as_channels(conv: ir.Node, known: Inferred, editor: Editor, weights: Weights) -> bool:
    """A strided Conv on few channels becomes SpaceToDepth and a Conv of stride 1, over blocks of pixels."""
    picture, kernel = conv.inputs[:2]
    stored, shape, attributes = constant(kernel) if kernel else None, known.shape(picture), conv.attributes
    strides = list(attributes.get_ints("strides", [1]))
    block, pads = strides[0], list(attributes.get_ints("pads", [0] * 4))
    sizes = [size for size in (shape or ())[2:] if isinstance(size, int) and size % block == 0]
    is_plain = (
        attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("dilations", [1])) == {1}
        and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    )
    if stored is None or not is_plain or strides != [block, block] or block == 1 or len(sizes) != 2:
        return False
    filters, channels, *sides = stored.shape.numpy()
    if channels > FEW_CHANNELS:
        return False
    # Zeros around the kernel make it start and end at the edge of a block.
    zeros, blocks, before, after = [], [], [], []
    for size, side, start, end in zip(sizes, sides, pads[:2], pads[2:], strict=True):
        lead = -start % block
        zeros.append((lead, -(lead + side) % block))
        blocks.append((side + sum(zeros[-1])) // block)
        before.append((start + lead) // block)
        after.append((size + start + end - side) // block + blocks[-1] - size // block - before[-1])
    if min(after) < 0:
        return False
    values = np.concatenate(list(weights.arrays(stored))).reshape(filters, channels, *sides)
    values = np.pad(values, [(0, 0), (0, 0), *zeros]).reshape(filters, channels, blocks[0], block, -1, block)
    values = values.transpose(0, 3, 5, 1, 2, 4).reshape(filters, -1, *blocks)
    conv.replace_input_with(0, editor.before(conv, "SpaceToDepth", picture, blocksize=block))
    conv.replace_input_with(1, editor.before(conv, "Constant", value=weights.keep(ir.tensor(values))))
    for name in ("strides", "kernel_shape", "auto_pad"):
        attributes.pop(name, None)
    attributes["pads"] = ir.AttrInt64s("pads", [*before, *after])
    return True


def _guard_after_product(product: ir.Node, editor: Editor) -> bool:
    """PyTorch zeroes the NaN rows of a softmax, which keeps TensorRT from fusing the attention around it.

    A softmax gives NaN only in whole rows, and those stay whole rows in the product with the values.
    """
    guard = product.inputs[0].producer() if product.inputs[0] else None
    if guard is None or operator(guard) != "Where":
        return False
    test, zero, shares = guard.inputs
    if test is None or zero is None or shares is None:
        return False
    is_nan, softmax, filler = test.producer(), shares.producer(), constant(zero)
    if is_nan is None or softmax is None or (operator(is_nan), operator(softmax)) != ("IsNaN", "Softmax"):
        return False
    is_zero = filler is not None and filler.size == 1 and len(filler.shape) < 2 and not filler.numpy().any()
    if not is_zero or is_nan.inputs[0] is not shares or softmax.attributes.get_int("axis", -1) != -1:
        return False
    # The product keeps its name, by which `keep_fp32` may know it, and the new guard takes its result's.
    result = editor.before(product, "MatMul", shares, product.inputs[1])
    moved = result.producer()
    assert moved is not None
    moved.name, product.name = product.name, moved.name
    product.op_type = "Where"
    product.resize_inputs(3)
    for index, value in enumerate((editor.before(product, "IsNaN", result), zero, result)):
        product.replace_input_with(index, value)
    return True
