"""Putting casts and converted constants into a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from farm.graph.lazy_weights import Weights, convert


def tensor_dtype(value: ir.Value | None) -> ir.DataType | None:
    """None for an omitted input, a sequence, or a value whose type is unknown."""
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def operator(node: ir.Node | None) -> str:
    """The type of a standard operator; empty for anything else."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or of a Constant node."""
    node = value.producer()
    if node is None or operator(node) != "Constant":
        return value.const_value
    for name, attribute in node.attributes.items():
        if name == "value":
            return attribute.as_tensor()
        if name in ("value_float", "value_floats"):
            return ir.tensor(attribute.value, dtype=ir.DataType.FLOAT)
        if name in ("value_int", "value_ints"):
            return ir.tensor(attribute.value, dtype=ir.DataType.INT64)
    return None


def guarded(node: ir.Node) -> ir.Value | None:
    """The `x` of `Where(IsNaN(x), 0, x)`."""
    if operator(node) != "Where":
        return None
    test, zero, value = node.inputs
    is_nan, filler = test.producer() if test else None, constant(zero) if zero else None
    is_zero = filler is not None and filler.size == 1 and len(filler.shape) < 2 and not filler.numpy().any()
    return value if is_zero and is_nan and operator(is_nan) == "IsNaN" and is_nan.inputs[0] is value else None


def freeze_weights(model: ir.Model) -> None:
    """Take weights off the list of inputs, where exports before IR version 4 had to put them."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, 4)


class Editor:
    """Adds values under names that the model does not use, each right after what it is made from."""

    def __init__(self, model: ir.Model) -> None:
        self._names: set[str | None] = set()
        for graph in model.graphs():
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._names.update([node.name], (value.name for value in node.outputs))

    def name(self, value: ir.Value, suffix: str) -> str:
        name = f"{value.name}__{suffix}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def apply(
        self, op_type: str, value: ir.Value, *others: ir.Value, to: ir.DataType | None = None
    ) -> ir.Value:
        """The result of a new node on `value`. `others` are initializers; `to` is for Cast."""
        name = self.name(value, op_type.lower() if to is None else to.name.lower())
        result = ir.Value(name=name, type=value.type if to is None else ir.TensorType(to))
        attributes = [] if to is None else [ir.AttrInt64("to", int(to))]
        node = ir.Node("", op_type, [value, *others], attributes, outputs=[result], name=name)
        graph, producer = _owner(value), value.producer()
        if producer is not None:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result

    def before(self, node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The result of a new node that stands just before `node`, and is named after it."""
        assert node.graph is not None
        name = self.name(node.outputs[0], op_type.lower())
        new = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        node.graph.insert_before(node, new)
        return new.outputs[0]

    def stored(self, node: ir.Node, values: NDArray[Any], weights: Weights) -> ir.Value:
        """A constant that stands just before `node`."""
        return self.before(node, "Constant", value=weights.keep(ir.tensor(np.asarray(values, order="C"))))

    def ints(self, node: ir.Node, *values: int) -> ir.Value:
        return self.before(node, "Constant", value=ir.tensor(np.array(values, np.int64)))

    def take_over(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """The result of a copy of `node` on other inputs. It takes the name, which `keep_fp32` may know."""
        result = self.before(node, node.op_type, *inputs, **node.attributes)
        copy = result.producer()
        assert copy is not None
        copy.name, node.name = node.name, copy.name
        return result

    def become(self, node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> None:
        """Make `node` another operator, with the same result."""
        node.op_type = op_type
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        node.attributes.clear()
        node.attributes.update((each.name, each) for each in ir.convenience.convert_attributes(attributes))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.apply("Cast", value, to=dtype)

    def initializer(self, beside: ir.Value, tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.Value:
        """`tensor` as `dtype`, in the graph that defines `beside`."""
        name = self.name(beside, dtype.name.lower())
        if isinstance(tensor, ir.ExternalTensor):
            tensor = ir.ExternalTensor(tensor.location, None, None, dtype, shape=tensor.shape, name=name)
        else:
            tensor = ir.Tensor(convert(tensor.numpy(), dtype), dtype, name=name)
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=tensor.shape, const_value=tensor)
        _owner(beside).register_initializer(value)
        return value

    def replace_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        """Make `new` the output that `old` was, with its name and shape."""
        name = old.name
        old.name = self.name(old, "inner")
        new.name, new.shape = name, old.shape
        for index, value in enumerate(list(graph.outputs)):
            if value is old:
                graph.outputs[index] = new


def _owner(value: ir.Value) -> ir.Graph:
    producer = value.producer()
    graph = value.graph if producer is None else producer.graph
    if not isinstance(graph, ir.Graph):
        raise ValueError(f'nothing in the graph computes "{value.name}"')
    return graph
