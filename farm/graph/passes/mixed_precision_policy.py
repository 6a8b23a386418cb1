"""Which nodes of an fp32 graph can run in a 16-bit type. docs/precision.md sums the rules up."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from farm.graph.info import NORMS, Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import constant, operator, subgraphs, tensor_dtype
from farm.graph.passes.opset import allows, type_parameters


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What 16 bits are for: these convert whatever comes in.
PRODUCTS = _words("MatMul Gemm Einsum Conv ConvTranspose Attention")
# These compute nothing that rounds, so they take the type of what comes in and need no cast.
MOVES = _words("""
    Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Pad Where Trilu
    Gather GatherElements GatherND ScatterElements ScatterND DepthToSpace SpaceToDepth Dropout Cast
    Equal Less LessOrEqual Greater GreaterOrEqual ArgMax ArgMin TopK
""")
_BOUNDED = _words("Softmax Sigmoid HardSigmoid Tanh Erf Softsign")
_ARITHMETIC = _BOUNDED | _words("""
    Add Sub Mul Div Sum Neg Abs Min Max Clip Sqrt Relu LeakyRelu PRelu Elu Selu Gelu HardSwish Swish
    BatchNormalization MaxPool AveragePool GlobalMaxPool GlobalAveragePool ReduceMax ReduceMin Resize
""")
# Every other operator stays in fp32. The results of these can be far outside fp16's range.
_GROWING = _words("""
    Pow Exp Sinh Cosh Tan Reciprocal CumSum Range
    ReduceMean ReduceSum ReduceSumSquare ReduceProd ReduceL1 ReduceL2
""")
# The inputs in which a rounding error becomes another size, index or phase.
_EXACT_INPUTS = {
    "Resize": slice(1, None),
    "Upsample": slice(1, None),
    "GridSample": slice(1, None),
    "RoiAlign": slice(1, None),
    **dict.fromkeys(("Range", "OneHot", "Sin", "Cos", "Floor", "Ceil", "Round", "Mod"), slice(None)),
}
# ONNX allows these in bf16, and TensorRT-RTX fails to build them.
_NOT_IN_BF16 = _words("ConvTranspose HardSwish")
# Older exports mask with this. It fits in fp16, but a few of them added up do not.
_MILDEST_MASK = -10_000
_SIZES = _words("Shape Size")
_SPREADS = _words("Range Expand Tile ConstantOfShape")
_MOST_AXES = 8
_FP16 = np.finfo(np.float16)


class _Span(enum.IntEnum):
    """What is known of the magnitudes in a value."""

    ORDINARY = 0
    NORMALISED = 1  # fresh from a norm, whose scale and bias belong to it
    WIDE = 2  # may be too large or too small for fp16
    HUGE = 3  # holds a constant beyond fp16's range, as an attention mask does


@dataclass
class PrecisionChoice:
    """The nodes that become 16-bit.

    `half` maps each to its inputs that change type, and `masks` to the one that needs a clamp first.
    """

    half: dict[ir.Node, list[int]] = field(default_factory=dict)
    masks: dict[ir.Node, int] = field(default_factory=dict)


def choose(
    model: ir.Model, weights: Weights, dtype: ir.DataType, kept: Callable[[ir.Node], bool], rewrites: Rewrites
) -> PrecisionChoice:
    return _Chooser(model, weights, dtype, kept, rewrites).choice


def _is_float(value: ir.Value | None) -> bool:
    return tensor_dtype(value) == ir.DataType.FLOAT


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and _is_float(value)]


def _counts(node: ir.Node) -> bool:
    """Whether a node makes floats of integers, which fp16 holds exactly only up to 2048."""
    source = tensor_dtype(node.inputs[0]) if operator(node) == "Cast" else None
    return operator(node) == "Range" or (source is not None and source.is_integer() and source.bitwidth > 8)


def _only_feeds(node: ir.Node, op_types: frozenset[str]) -> bool:
    users = node.successors()
    return bool(users) and all(
        operator(user) in op_types
        or (operator(user) in ("Cast", "Identity", "Reshape", "Flatten") and _only_feeds(user, op_types))
        for user in users
    )


def _origin(value: ir.Value) -> ir.Value:
    """The value of which this one is a rearrangement."""
    while (node := value.producer()) and operator(node) in MOVES and len(_floats(node)) == 1:
        value = _floats(node)[0]
    return value


class _Chooser:
    def __init__(
        self,
        model: ir.Model,
        weights: Weights,
        dtype: ir.DataType,
        kept: Callable[[ir.Node], bool],
        rewrites: Rewrites,
    ) -> None:
        self.choice = PrecisionChoice()
        self._weights, self._dtype, self._kept = weights, dtype, kept
        self._half_norms, self._measured = rewrites.half_norms, rewrites.measured
        self._opset = model.opset_imports.get("", 0)
        self._spans: dict[ir.Value, _Span] = {}
        self._fixed: set[ir.Value] = set()  # made of constants alone
        self._computed: set[ir.Value] = set()  # made of constants and integers, by no product
        self._small: set[ir.Value] = set()  # made of single numbers and the sizes of tensors, like a scale
        nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
        self._trace_constants(nodes)
        self._exact = self._exact_nodes(nodes)
        self._visit(model.graph)
        self._leave_constants_of_fp32_nodes(nodes)
        if self._measured:
            self._round_before_moves(nodes)

    def _is_fixed(self, value: ir.Value) -> bool:
        return value in self._fixed or value.is_initializer()

    def _trace_constants(self, nodes: list[ir.Node]) -> None:
        for node in nodes:
            op, inputs = operator(node), [value for value in node.inputs if value is not None]
            if not op or subgraphs(node):
                continue
            # A constant that is spread over a computed shape still has only its own values.
            if op == "ConstantOfShape" or all(map(self._is_fixed, inputs[:1] if op == "Expand" else inputs)):
                self._fixed.update(node.outputs)
            if op not in PRODUCTS and self._all_computed(node):
                self._computed.update(node.outputs)
            if op in _SIZES or (inputs and op not in _SPREADS and all(map(self._is_small, inputs))):
                self._small.update(node.outputs)

    def _is_small(self, value: ir.Value) -> bool:
        tensor = constant(value)
        if tensor is None:
            return value in self._small or operator(value.producer()) == "Constant"
        return tensor.size <= _MOST_AXES

    def _all_computed(self, node: ir.Node) -> bool:
        return all(value in self._computed or self._is_fixed(value) for value in _floats(node))

    def _exact_nodes(self, nodes: list[ir.Node]) -> set[ir.Node]:
        """All that leads to an exact input, back to the last product of activations."""
        pending: list[ir.Value | None] = []
        for node in nodes:
            pending += list(node.inputs)[_EXACT_INPUTS.get(operator(node), slice(0))]
            result = tensor_dtype(node.outputs[0]) if operator(node) == "Cast" else None
            if result is not None and result.is_integer():
                pending += node.inputs
        exact: set[ir.Node] = set()
        while pending:
            value = pending.pop()
            producer = value.producer() if value is not None and _is_float(value) else None
            if producer is None or producer in exact:
                continue
            # Rotary embeddings multiply positions by frequencies with a MatMul or an Einsum.
            if operator(producer) not in PRODUCTS or self._all_computed(producer):
                exact.add(producer)
                pending += producer.inputs
                pending += [output for graph in subgraphs(producer) for output in graph.outputs]
        return exact

    def _span(self, value: ir.Value) -> _Span:
        if value not in self._spans:
            tensor = constant(value) if _is_float(value) else None
            self._spans[value] = _Span.ORDINARY if tensor is None else self._measure(tensor)
        return self._spans[value]

    def _measure(self, tensor: ir.TensorProtocol) -> _Span:
        largest = self._weights.largest(tensor)
        if largest > float(_FP16.max) or (tensor.size == 1 and tensor.numpy().item() <= _MILDEST_MASK):
            return _Span.HUGE
        # One tiny weight, like a class token, would hold a residual stream and all its norms in fp32.
        # An analysis keeps the nodes where that matters.
        if self._measured and tensor.size > 1:
            return _Span.ORDINARY
        return _Span.WIDE if 0 < largest < float(_FP16.smallest_normal) else _Span.ORDINARY

    def _widest(self, values: list[ir.Value]) -> _Span:
        return max(map(self._span, values), default=_Span.ORDINARY)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            if operator(node) == "Constant":
                continue
            if bodies := subgraphs(node):
                for body in bodies:
                    self._spans.update(dict.fromkeys(body.inputs, self._widest(_floats(node))))
                    self._visit(body)
                span = self._widest([value for body in bodies for value in body.outputs])
            elif self._is_scale(node) or self._take(node):
                span = _Span.ORDINARY
            else:
                span = self._span_in_fp32(node)
            self._spans.update(dict.fromkeys(filter(_is_float, node.outputs), span))

    def _is_scale(self, node: ir.Node) -> bool:
        """Arithmetic on sizes costs nothing in fp32, and an analysis sees whether its result fits."""
        is_plain = self._measured and self._widest(_floats(node)) == _Span.ORDINARY
        return is_plain and node.outputs[0] in self._small and node.outputs[0] not in self._fixed

    def _is_pooling(self, node: ir.Node) -> bool:
        """A mean between 16-bit values and products rounds nothing that those would not round anyway."""
        if not self._measured or operator(node) != "ReduceMean":
            return False
        is_rounded = any(value.producer() in self.choice.half for value in _floats(node))
        return is_rounded and _only_feeds(node, PRODUCTS)

    def _take(self, node: ir.Node) -> bool:
        """Put a node into the choice if it can and should be 16-bit."""
        op, inputs = operator(node), self._convertible_inputs(node)
        if not inputs or node in self._exact or self._kept(node):
            return False
        values = [value for index, value in enumerate(node.inputs) if index in inputs and value is not None]
        mask = self._mask(node)
        values = [value for value in values if mask is None or value is not node.inputs[mask]]
        if op in PRODUCTS:
            fits = self._widest([value for value in values if self._is_fixed(value)]) < _Span.WIDE
        elif op in MOVES:
            fits = self._widest(values) < _Span.WIDE and all(
                self._is_fixed(value) or value.producer() in self.choice.half for value in values
            )
        else:
            fits = not (
                self._widest(values) >= _Span.WIDE or self._is_affine(node) or self._is_square_to_sum(node)
            )
        if fits:
            self.choice.half[node] = inputs
            if mask is not None:
                self.choice.masks[node] = mask
        return fits

    def _convertible_inputs(self, node: ir.Node) -> list[int]:
        """The inputs that change type with the node; none if ONNX or TensorRT has no such node."""
        op = operator(node)
        parameters = type_parameters(node, self._opset)
        by_choice = self._is_pooling(node) or (op in NORMS and self._half_norms)
        if parameters is None or not (op in PRODUCTS or op in MOVES or op in _ARITHMETIC or by_choice):
            return []
        if any(
            value is not None and value.name and not value.type for value in (*node.inputs, *node.outputs)
        ):
            return []
        if op in NORMS and len(node.outputs) > 1:  # its statistics are fp32, whatever comes in
            return []
        if op in _NOT_IN_BF16 and self._dtype == ir.DataType.BFLOAT16:
            return []
        if op == "Cast" and not _is_float(node.outputs[0]):
            return []
        settings = 1 if op in ("Resize", "Dropout") else len(node.inputs)
        inputs = [index for index, value in enumerate(node.inputs[:settings]) if _is_float(value)]
        return inputs if all(allows(op, self._opset, parameters[0][i], self._dtype) for i in inputs) else []

    def _mask(self, node: ir.Node) -> int | None:
        """Which input masks attention scores just before their softmax.

        Clamping it keeps the whole attention in one type, as TensorRT's fused kernels want. That is
        safe for one mask only: two clamped ones would add up to an infinity.
        """
        op = operator(node)
        if op == "Attention":
            return 3 if len(node.inputs) > 3 and _is_float(node.inputs[3]) else None
        if op not in ("Add", "Sub", "Where") or not _only_feeds(node, _words("Softmax")):
            return None
        operands = {i: value for i, value in enumerate(node.inputs) if value is not None and _is_float(value)}
        masks = [index for index, value in operands.items() if self._span(value) == _Span.HUGE]
        # A caller's additive mask can hold anything.
        masks = masks or [index for index, value in operands.items() if _origin(value).is_graph_input()]
        scores = [value for index, value in operands.items() if index not in masks]
        if len(masks) == len(scores) == 1 and scores[0].producer() in self.choice.half:
            return masks[0]
        return None

    def _is_affine(self, node: ir.Node) -> bool:
        return (
            operator(node) in ("Mul", "Add")
            and self._widest(_floats(node)) == _Span.NORMALISED
            and any(map(self._is_fixed, _floats(node)))
        )

    def _is_square_to_sum(self, node: ir.Node) -> bool:
        return (
            operator(node) == "Mul"
            and node.inputs[0] is node.inputs[1]
            and any(operator(user).startswith(("Reduce", "GlobalAverage")) for user in node.successors())
        )

    def _normalises(self, node: ir.Node) -> bool:
        """Whether a node divides an activation by a wide value, or multiplies it by the inverse of one."""
        operands = _floats(node)
        if len(operands) != 2 or any(map(self._is_fixed, operands)):
            return False
        if operator(node) == "Div":
            return self._span(operands[1]) == _Span.WIDE
        return operator(node) == "Mul" and any(
            (source := value.producer()) is not None
            and operator(source) in ("Reciprocal", "Div", "Pow")
            and self._span(value) == _Span.WIDE
            for value in operands
        )

    def _span_in_fp32(self, node: ir.Node) -> _Span:
        op, widest = operator(node), self._widest(_floats(node))
        if op == "ConstantOfShape" and "value" in node.attributes and _is_float(node.outputs[0]):
            return self._measure(node.attributes["value"].as_tensor())
        if op in PRODUCTS:
            return self._widest([value for value in _floats(node) if self._is_fixed(value)])
        if op in _BOUNDED or op in ("Log", "Sin", "Cos"):
            return _Span.ORDINARY
        if op in NORMS or self._normalises(node):
            return _Span.NORMALISED
        if op in _GROWING or _counts(node) or self._is_square_to_sum(node):
            return max(widest, _Span.WIDE)
        if widest == _Span.NORMALISED and not (op in MOVES or (op == "Mul" and self._is_affine(node))):
            return _Span.ORDINARY
        return widest

    def _leave_constants_of_fp32_nodes(self, nodes: list[ir.Node]) -> None:
        """Exporters pass weights through Identity or Transpose; that must not round them for nothing."""
        half = self.choice.half
        for node in reversed(nodes):
            if (
                node in half
                and node.outputs[0] in self._fixed
                and node.successors()
                and not any(user in half or operator(user) in _SIZES for user in node.successors())
            ):
                del half[node]

    def _round_before_moves(self, nodes: list[ir.Node]) -> None:
        """What only 16-bit nodes read is the same if it is rounded first, and half as much to move."""
        half, masks = self.choice.half, self.choice.masks
        for node in reversed(nodes):
            if node in half or operator(node) not in MOVES or self._kept(node):
                continue
            uses = [use for value in node.outputs for use in value.uses() if operator(use.node) not in _SIZES]
            is_rounded = all(
                use.idx in half.get(use.node, ()) and use.idx != masks.get(use.node) for use in uses
            )
            is_plain = self._widest(_floats(node)) < _Span.WIDE and node.outputs[0] not in self._small
            is_inner = uses and not any(value.is_graph_output() for value in node.outputs)
            if is_inner and is_rounded and is_plain and (inputs := self._convertible_inputs(node)):
                half[node] = inputs
