"""The parts of a model that TensorRT reads, and which of their values are constants."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, defs, helper, numpy_helper

Array = NDArray[Any]
Shapes = Mapping[str, list[int]]
ReadTensor = Callable[[TensorProto], Array]

RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx") and in_onnx(node.op_type)


@cache
def in_onnx(op_type: str) -> bool:
    return defs.has(op_type)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """The value of an attribute; `default` if it is absent, or if a local function's caller supplies it."""
    found = (each for each in node.attribute if each.name == name and each.type and not each.ref_attr_name)
    return next(map(helper.get_attribute_value, found), default)


def operand(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def constant_node(name: str, values: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def evaluate_node(node: onnx.NodeProto, output: str, feeds: dict[str, Any], opset: int) -> Any:
    """One output of a standard operator, by ONNX's own evaluator."""
    from onnx.reference import ReferenceEvaluator

    alone = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    alone.attribute.extend(node.attribute)
    inputs = [onnx.ValueInfoProto(name=each) for each in feeds]
    graph = helper.make_graph([alone], "constant", inputs, [onnx.ValueInfoProto(name=output)])
    (result,) = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    return result


class Scope:
    """A graph, subgraph or local function, with the values that it defines.

    A constant is a value that depends on no input. The shape of a value in `static_shapes` counts as one.
    """

    def __init__(
        self, body: onnx.GraphProto | onnx.FunctionProto, parent: "Scope | None", static_shapes: Shapes
    ) -> None:
        self.body, self._parent, self._shapes = body, parent, static_shapes
        self._sources: dict[str, onnx.NodeProto | TensorProto | None] = {}
        self._constants: set[str] = set()
        if isinstance(body, onnx.GraphProto):
            self._sources.update((value.name, None) for value in body.input)
            self._sources.update((tensor.name, tensor) for tensor in body.initializer)
            self._constants.update(tensor.name for tensor in body.initializer)
        for node in body.node:
            self._sources.update(dict.fromkeys(node.output, node))
            if self._computes_constants(node):
                self._constants.update(filter(None, node.output))

    def _computes_constants(self, node: onnx.NodeProto) -> bool:
        if not (self._reads_static_shape(node) or all(self.is_constant(name) for name in node.input if name)):
            return False
        plain = not any(each.HasField("g") or each.ref_attr_name for each in node.attribute)
        return plain and is_standard(node) and not node.op_type.startswith(RANDOM_OPERATORS)

    def _reads_static_shape(self, node: onnx.NodeProto) -> bool:
        return node.op_type in ("Shape", "Size") and operand(node, 0) in self._shapes

    def _defining(self, name: str) -> "Scope":
        return self if name in self._sources or self._parent is None else self._parent._defining(name)

    def is_constant(self, name: str) -> bool:
        return name in self._defining(name)._constants

    def producer(self, name: str) -> onnx.NodeProto | None:
        source = self._defining(name)._sources.get(name)
        return source if isinstance(source, onnx.NodeProto) else None

    def stored(self, name: str) -> TensorProto | None:
        """The tensor of an initializer or of a Constant node."""
        source = self._defining(name)._sources.get(name)
        if isinstance(source, onnx.NodeProto):
            source = attribute(source, "value") if source.op_type == "Constant" else None
        return source

    def peek(self, name: str) -> Array | None:
        """A stored value, if it is small enough to have been read with the graph."""
        tensor = self.stored(name)
        try:
            at_hand = tensor is not None and tensor.data_location != TensorProto.EXTERNAL
            return numpy_helper.to_array(tensor) if tensor is not None and at_hand else None
        except (ValueError, KeyError, TypeError):
            return None

    def evaluate(self, name: str, opset: int, read: ReadTensor) -> Array:
        """The value of a constant."""

        @cache
        def value(name: str) -> Any:
            if (tensor := self.stored(name)) is not None:
                return read(tensor)
            node = self.producer(name)
            assert node is not None
            if self._reads_static_shape(node):
                feeds = {node.input[0]: np.broadcast_to(np.float32(0), self._shapes[node.input[0]])}
            else:
                feeds = {each: value(each) for each in node.input if each}
            return evaluate_node(node, name, feeds, opset)

        return np.asarray(value(name))

    def replace_nodes(self, replacements: Mapping[int, list[onnx.NodeProto]]) -> None:
        """Put these nodes in the place of the one at each index."""
        for index, new in sorted(replacements.items(), reverse=True):
            del self.body.node[index]
            for node in reversed(new):
                self.body.node.insert(index, node)

    def subgraphs(self, node: onnx.NodeProto) -> list[onnx.GraphProto]:
        """TensorRT reads only the branch that a stored condition chooses."""
        graphs = {each.name: each.g for each in node.attribute if each.HasField("g")}
        if node.op_type == "If" and (condition := self.peek(operand(node, 0))) is not None:
            graphs.pop("else_branch" if condition.all() else "then_branch", None)
        return list(graphs.values())


def scopes(model: onnx.ModelProto, static_shapes: Shapes | None = None) -> Iterator[Scope]:
    """The main graph, its subgraphs and the functions that they call.

    TensorRT ignores a local function that is named like a standard operator.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if not in_onnx(f.name)}
    pending = [Scope(model.graph, None, static_shapes or {})]
    while pending:
        scope = pending.pop(0)
        for node in scope.body.node:
            if node.attribute:
                pending += [Scope(graph, scope, {}) for graph in scope.subgraphs(node)]
            if functions and (function := functions.pop((node.domain, node.op_type, node.overload), None)):
                pending.append(Scope(function, None, {}))
        yield scope
