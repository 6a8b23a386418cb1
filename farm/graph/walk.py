"""Walks over every part of an ONNX model: subgraphs and local functions too."""

from collections.abc import Iterable, Iterator, Sequence

import onnx


def _within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield graph
                yield from _within(graph.node)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    yield from _within(model.graph.node)
    for function in model.functions:
        yield from _within(function.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in all_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def nodes_within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs."""
    yield from nodes
    for graph in _within(nodes):
        yield from graph.node


def all_attributes(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.AttributeProto]]:
    """Each with the name of its node's first output, or its own if it is a local function's default."""
    for node in all_nodes(model):
        yield from ((node.output[0] if node.output else node.name, each) for each in node.attribute)
    for function in model.functions:
        yield from ((each.name, each) for each in function.attribute_proto)


def named_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Every dense stored tensor, with the name that the graph uses for it."""
    for graph in all_graphs(model):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for name, each in all_attributes(model):
        yield from ((name, tensor) for tensor in ([each.t] if each.HasField("t") else each.tensors))


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for _, tensor in named_tensors(model))


def all_tensor_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto.Tensor]:
    """Every declared tensor type, also of the elements of sequences and optionals."""
    values = [value for function in model.functions for value in function.value_info]
    for graph in all_graphs(model):
        values += [*graph.input, *graph.output, *graph.value_info]
    for value in values:
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, str(kind)).elem_type
        if kind == "tensor_type":
            yield declared.tensor_type


def default_opset(model: onnx.ModelProto) -> int:
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)
