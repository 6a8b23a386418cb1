"""Forms of convolutions that fill the tensor cores."""

import numpy as np
import onnx_ir as ir

from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, constant, operator
from farm.graph.passes.inference import Inferred

# Tensor cores take channels eight at a time, so a Conv on few leaves most of them idle.
_AT_A_TIME, _FEW_CHANNELS = 8, 4
_PAD_OPSET = 11


def stride_as_channels(model: ir.Model, weights: Weights) -> bool:
    """A strided Conv on few channels becomes SpaceToDepth and a Conv of stride 1, over blocks of pixels."""
    known, editor = Inferred(model, declared=False), Editor(model)
    multiple = _AT_A_TIME if model.opset_imports.get("", 0) >= _PAD_OPSET else 1
    return sum(_on_blocks(conv, multiple, known, editor, weights) for conv in _convolutions(model)) > 0


def pooled_as_products(model: ir.Model, weights: Weights) -> bool:
    """A Conv on a single pixel, as in squeeze-and-excitation, becomes the small product that it is."""
    known, editor, changed = Inferred(model, declared=False), Editor(model), False
    for conv in _convolutions(model):
        picture, kernel, *given = conv.inputs
        stored, sides = constant(kernel) if kernel else None, (known.shape(picture) or ())[2:]
        is_plain = conv.attributes.get_int("group", 1) == 1 and not any(conv.attributes.get_ints("pads", []))
        if stored is None or not is_plain or {*sides} != {1} or stored.shape.numpy()[2:] != sides:
            continue
        matrix, changed = weights.values(stored).reshape(stored.shape.numpy()[:2]), True
        rows, stored_matrix = editor.before(conv, "Flatten", picture), editor.stored(conv, matrix, weights)
        # Before opset 11, a Gemm must have a bias.
        bias = next(iter(given), None) or editor.stored(conv, np.zeros_like(matrix[:, 0]), weights)
        result = editor.before(conv, "Gemm", rows, stored_matrix, bias, transB=1)
        editor.become(conv, "Reshape", result, editor.ints(conv, -1, len(matrix), *[1] * len(sides)))
    return changed


def _convolutions(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if operator(node) == "Conv"]


def _on_blocks(conv: ir.Node, multiple: int, known: Inferred, editor: Editor, weights: Weights) -> bool:
    """Channels of zeros bring the count up to a `multiple`."""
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
    if channels > _FEW_CHANNELS:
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
    values = np.pad(weights.values(stored), [(0, 0), (0, 0), *zeros])
    values = values.reshape(filters, channels, blocks[0], block, -1, block)
    values = values.transpose(0, 3, 5, 1, 2, 4).reshape(filters, -1, *blocks)
    picture = editor.before(conv, "SpaceToDepth", picture, blocksize=block)
    if more := -values.shape[1] % multiple:
        values = np.pad(values, [(0, 0), (0, more), (0, 0), (0, 0)])
        picture = editor.before(conv, "Pad", picture, editor.ints(conv, 0, 0, 0, 0, 0, more, 0, 0))
    conv.replace_input_with(0, picture)
    conv.replace_input_with(1, editor.stored(conv, values, weights))
    for name in ("strides", "kernel_shape", "auto_pad"):
        attributes.pop(name, None)
    attributes["pads"] = ir.AttrInt64s("pads", [*before, *after])
    return True
