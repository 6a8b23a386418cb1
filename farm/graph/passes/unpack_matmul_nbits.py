"""Writing ONNX Runtime's MatMulNBits as DequantizeLinear and MatMul. The weights stay int4."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from farm.graph.lazy_weights import Weights
from farm.graph.operators import NodeRefusal
from farm.graph.passes.edit import Editor, constant
from farm.graph.passes.inference import Inferred
from farm.graph.scope import Array
from farm.records import CLASSIC, RTX

NAME = "unpack_matmul_nbits"
OPSET = 21
# ONNX Runtime stores each weight with this added, unless it has zero points.
_MIDDLE = 8


def is_packed(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")


def _operands(node: ir.Node) -> list[ir.Value | None]:
    """A, B, scales, zero points, the order of the blocks, and the bias."""
    return [*node.inputs, None, None, None][:6]


def _can_unpack(node: ir.Node) -> bool:
    _, packed, scales, zero_points, order, _ = _operands(node)
    stored = all(constant(value) is not None for value in (packed, scales, zero_points) if value)
    return stored and order is None and node.attributes.get_int("bits", 4) == 4


def refusals(node: ir.Node, known: Inferred) -> Iterator[NodeRefusal]:
    if not is_packed(node):
        return
    if known.dtype(node.inputs[2]) == ir.DataType.FLOAT16:
        cause, runtimes = "Classic TensorRT lacks this operator of ONNX Runtime's.", {CLASSIC: ""}
    else:
        cause, runtimes = "Only TensorRT-RTX has it, and only in an fp16 graph.", {CLASSIC: "", RTX: ""}
    if _can_unpack(node):
        yield NodeRefusal(cause, runtimes, NAME)
    else:
        way_out = (
            "Quantise the model to 4 bits without g_idx, or build the export from before it was quantised."
        )
        yield NodeRefusal(f"{cause} {way_out}", runtimes, stops=True)


def unpack_matmul_nbits(model: ir.Model, weights: Weights) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if is_packed(node) and _can_unpack(node):
            result = _unpacked(node, editor, weights)
            node.domain = ""
            editor.become(node, "Identity", result)


def _unpacked(node: ir.Node, editor: Editor, weights: Weights) -> ir.Value:
    values, packed, scales, zero_points, _, bias = _operands(node)
    depth, width, block = (int(node.attributes[name].as_int()) for name in ("K", "N", "block_size"))
    blocks, add = -(-depth // block), partial(editor.before, node)
    store, ints = partial(editor.stored, node, weights=weights), partial(editor.ints, node)

    def read(value: ir.Value | None) -> Array:
        tensor = constant(value) if value else None
        assert tensor is not None
        return weights.values(tensor).reshape(width, -1)

    assert values is not None
    if depth % block:
        values = add("Pad", values, ints(0, -depth % block), None, ints(-1))
    signed = (_nibbles(read(packed)) - _MIDDLE).T.astype(ir.DataType.INT4.numpy(), order="C")
    steps = np.ascontiguousarray(read(scales).T)
    result = add(
        "MatMul", values, add("DequantizeLinear", store(signed), store(steps), axis=0, block_size=block)
    )
    if zero_points:
        # TensorRT takes no zero point. One shifts its whole block, so it meets only the sum of that block.
        zeros = read(zero_points)
        zeros = (_nibbles(zeros) if zeros.dtype == np.uint8 else zeros)[:, :blocks].T
        shape = add("Concat", add("Shape", values, end=-1), ints(blocks, block), axis=0)
        sums = add("ReduceSum", add("Reshape", values, shape), ints(-1), keepdims=0)
        shifts = ((_MIDDLE - zeros) * steps).astype(steps.dtype, order="C")
        result = add("Add", result, add("MatMul", sums, store(shifts)))
    return add("Add", result, bias) if bias else result


def _nibbles(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(np.int8)
