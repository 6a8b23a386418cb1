"""An estimate of the time that each node of a graph takes on a GPU, from the sizes in one run."""

from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cpu import CpuGraph
from farm.graph.accuracy.emulation import HALF_TYPES
from farm.graph.lazy_weights import Weights
from farm.graph.passes.mixed_precision_policy import MOVES

# Tensor cores do about this many multiplications while a value passes to or from memory.
_MULTIPLICATIONS_PER_VALUE = 256


class NodeWork(NamedTuple):
    """A node's `cost`, in values read and written, and whether it computes in fp32."""

    cost: float
    is_fp32: bool


def node_work(model: onnx.ModelProto, weights: Weights, inputs: Arrays) -> dict[str, NodeWork]:
    """By the names of the nodes. Those that only move values are left out, as a kernel takes them along."""
    sized = onnx.shape_inference.infer_shapes(model)
    graph = sized.graph
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    floats = {name for name, dtype in types.items() if dtype in (TensorProto.FLOAT, *HALF_TYPES)}
    floats -= {each.name for each in graph.initializer}
    nodes = [n for n in model.graph.node if n.input and n.output[0] in floats and n.op_type not in MOVES]
    ends = {node.name: floats.intersection((node.input[0], node.output[0])) for node in nodes}
    sizes = {name: f"farm.size.{name}" for name in sorted(set().union(*ends.values()))}
    # Each size is taken as soon as it can be, so that its tensor need not stay in memory.
    ordered = [
        helper.make_node("Size", [each.name], [sizes[each.name]])
        for each in graph.input
        if each.name in sizes
    ]
    for node in model.graph.node:
        ordered += [node, *(helper.make_node("Size", [n], [sizes[n]]) for n in node.output if n in sizes)]
    del graph.node[:]
    graph.node.extend(ordered)
    graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in sizes.values()
    )
    found, _, multiplications = CpuGraph(sized, weights).measure(inputs)
    return {
        node.name: NodeWork(
            sum(int(found[sizes[name]]) for name in ends[node.name])
            + multiplications[node.name] / _MULTIPLICATIONS_PER_VALUE,
            types[node.output[0]] == TensorProto.FLOAT,
        )
        for node in nodes
    }
