"""Making the sizes that an exporter wrote out for a fixed batch follow the batch, so that it can be opened.

This only proposes a graph. Runs on the CPU then show whether its rows stay apart.
"""

import math
from collections.abc import Collection
from contextlib import suppress

import onnx
import onnx_ir as ir

from farm.graph.lazy_weights import LARGE_ELEMENTS
from farm.graph.passes.edit import Editor, operator, subgraphs
from farm.graph.passes.inference import Inferred, Sizes

# The operand that gives the sizes of each operator's result.
_SIZED_BY = {"Reshape": 1, "Expand": 1, "Resize": 3}
_BROADCASTING = ("Add", "And", "Div", "Mul", "Or", "Sub", "Where")
_RECURRENT, _INITIAL_STATES = ("GRU", "LSTM", "RNN"), (5, 6)


def follow_batch(model: ir.Model, inputs: Collection[str]) -> bool:
    """`model` still has its fixed batch, on axis 0 of `inputs`. Returns whether any node changed."""
    follower = _Follower(model, inputs)
    for node in list(model.graph):
        follower.visit(node)
    return follower.changed


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor if tensor is not None and tensor.size <= LARGE_ELEMENTS else None


def _volume(sizes: Sizes) -> tuple[int, list[str]]:
    return math.prod(s for s in sizes if isinstance(s, int)), [
        str(s) for s in sizes if not isinstance(s, int)
    ]


class _Follower:
    def __init__(self, model: ir.Model, inputs: Collection[str]) -> None:
        self.changed = False
        self._known, self._editor, self._opset = (
            Inferred(model),
            Editor(model),
            model.opset_imports.get("", 1),
        )
        self._variable = {value for value in model.graph.inputs if not value.is_initializer()}
        # The axis along which each value grows with the batch. The batch is the outer factor of that axis,
        # as in batch * heads, but for the values in `_inner`, as in tokens * batch.
        self._axes = {value: 0 for value in model.graph.inputs if value.name in inputs}
        self._inner: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        if subgraphs(node) or not self._variable.isdisjoint(node.inputs):
            self._variable.update(node.outputs)
        source = next((value for value in node.inputs if value in self._axes), None)
        op, shape = operator(node), self._known.shape(source)
        if source is None or not shape or op in ("Shape", "Size"):
            return
        if op in _SIZED_BY and source is node.inputs[0]:
            return self._follow_sizes(node, source, shape)
        doubled = self._doubled(node)
        self._follow_constants(node, source, shape)
        for value in node.outputs:
            before = self._known.shape(value) or ()
            sizes = enumerate(zip(before, doubled.get(str(value.name), ()), strict=False))
            grown = [axis for axis, (old, new) in sizes if isinstance(old, int) and new == 2 * old]
            if grown or len(before) >= len(shape):
                # Where inference cannot tell, the operator is taken to broadcast.
                self._axes[value] = grown[0] if grown else self._axes[source] + len(before) - len(shape)
            if source in self._inner:
                self._inner.add(value)

    def _doubled(self, node: ir.Node) -> dict[str, list[int]]:
        """The sizes of a node's results for twice the batch, as far as ONNX can infer them."""
        types, data = {}, {}
        for value in filter(None, node.inputs):
            sizes = enumerate(self._known.shape(value) or ())
            shape = tuple(2 * s if a == self._axes.get(value) and isinstance(s, int) else s for a, s in sizes)
            types[str(value.name)] = self._known.type_proto(value, shape)
            if (tensor := _stored(value)) is not None:
                data[str(value.name)] = ir.serde.serialize_tensor(tensor)
        with suppress(
            onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
        ):
            schema, proto = onnx.defs.get_schema(operator(node), self._opset), ir.serde.serialize_node(node)
            results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
            return {name: [d.dim_value for d in each.tensor_type.shape.dim] for name, each in results.items()}
        return {}

    def _written(self, value: ir.Value | None) -> list[int | None]:
        """The entries of a list of sizes, with None for each that is computed."""
        node = value.producer() if value else None
        if (tensor := _stored(value)) is not None:
            return list(tensor.numpy().reshape(-1).tolist())
        if node and operator(node) in ("Concat", "Unsqueeze"):
            parts = node.inputs if operator(node) == "Concat" else node.inputs[:1]
            return [entry for part in parts for entry in self._written(part)]
        shape = self._known.shape(value)
        return [] if shape is None else [None] * _volume(shape)[0]

    def _follow_sizes(self, node: ir.Node, source: ir.Value, shape: Sizes) -> None:
        index, own = _SIZED_BY[node.op_type], self._axes[source]
        sizes = node.inputs[index] if index < len(node.inputs) else None
        written = self._written(sizes)
        result = self._known.shape(node.outputs[0]) or (None,) * len(written)
        axis = own + len(result) - len(shape)
        if node.op_type == "Reshape":
            # The batch keeps its place in memory. Of several axes there, a free one may be meant for it.
            outer = _volume(shape[: own + (source in self._inner)])
            places = [a for a in range(len(result)) if _volume(result[:a]) == outer]
            free = [a for a in places if written[a : a + 1] == [-1] and result[a] == shape[own]]
            if not places:
                return
            axis = (free or places)[0]
            if 0 < axis == len(result) - 1 and own < len(shape) - 1 and result[axis] != shape[own]:
                axis -= 1  # The last axis holds features.
                self._inner.add(node.outputs[0])
        self._axes[node.outputs[0]] = axis
        size, rows = written[axis] if len(written) == len(result) > axis >= 0 else None, shape[own]
        if (
            sizes is None
            or size is None
            or not isinstance(rows, int)
            or size < 1 + (node.op_type == "Expand")
        ):
            return
        fixed = [each for each in written if each is not None and each > 0]
        if node.op_type == "Reshape" and fixed == written:
            new = self._editor.ints(node, *(-1 if a == axis else each for a, each in enumerate(fixed)))
        else:
            new = self._editor.before(node, "Mul", sizes, self._ones_but(node, source, axis, len(written)))
            if rows > 1:
                divisors = [rows if a == axis else 1 for a in range(len(written))]
                new = self._editor.before(node, "Div", new, self._editor.ints(node, *divisors))
        node.replace_input_with(index, new)
        self.changed = True

    def _follow_constants(self, node: ir.Node, source: ir.Value, shape: Sizes) -> None:
        """A class token, a mask or an initial state is stored once for each row of the fixed batch."""
        axis, op = self._axes[source], operator(node)
        joins = op == "Concat" and (node.attributes.get_int("axis") or 0) % len(shape) != axis
        for index, value in enumerate(node.inputs):
            sizes, place = self._known.shape(value) or (), axis - len(shape)
            repeats = op in _BROADCASTING and len(sizes) >= -place and sizes[place] == shape[axis] != 1
            starts = op in _RECURRENT and index in _INITIAL_STATES
            if value and value not in self._variable and (joins or repeats or starts):
                first = self._editor.before(node, "Gather", value, self._editor.ints(node, 0), axis=place)
                rows = self._ones_but(node, source, axis, len(shape))
                node.replace_input_with(index, self._editor.before(node, "Expand", first, rows))
                self.changed = True

    def _ones_but(self, node: ir.Node, source: ir.Value, axis: int, rank: int) -> ir.Value:
        """`rank` ones, but for the size of the batch in `source` at `axis`."""
        before = self._editor.before
        rows = before(
            node, "Gather", before(node, "Shape", source), self._editor.ints(node, self._axes[source])
        )
        one = self._editor.ints(node, 1)
        return before(node, "Concat", *(rows if a == axis else one for a in range(rank)), axis=0)
