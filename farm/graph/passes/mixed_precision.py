"""An fp32 graph in fp16 or bf16, with the same inputs and outputs."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from farm.errors import BadInput, FarmError
from farm.graph import walk
from farm.graph.info import Rewrites
from farm.graph.lazy_weights import Weights, load
from farm.graph.passes.edit import Editor, constant, freeze_weights, guarded, operator, tensor_dtype
from farm.graph.passes.mixed_precision_patterns import matches, unmatched_message
from farm.graph.passes.mixed_precision_policy import MOVES, PRODUCTS, PrecisionChoice, choose
from farm.graph.passes.opset import for_bfloat16, type_parameters

_FLOAT = ir.DataType.FLOAT
_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# Large enough to swallow a score as the fp32 mask does, with room left to add that score and to
# scale by log2(e), as softmax kernels do.
_MASK_LIMITS = {ir.DataType.FLOAT16: 40_000.0, ir.DataType.BFLOAT16: 1e30}
KEEP = "farm.keep_fp32"


@dataclass(frozen=True)
class HalfNode:
    """A node that the rules put in fp16, with the computed tensors whose values must then fit in it.

    `weights` counts the stored values that it reads. One that `chooses` hides one of two computed values.
    """

    id: str
    tensors: tuple[str, ...]
    is_product: bool
    weights: int
    chooses: bool


def to_half(
    proto: onnx.ModelProto, weights: Weights, rewrites: Rewrites, kept_fp32: Collection[str] = ()
) -> onnx.ModelProto:
    """`kept_fp32` has the ids of the nodes that an analysis keeps."""
    if rewrites.precision not in _TYPES:
        raise BadInput(f"A graph can be rewritten to fp16 or bf16, not to {rewrites.precision}.")
    dtype = _TYPES[rewrites.precision]
    model = _typed(_flattened(proto, rewrites.keep_fp32), dtype)
    ids, kept = _node_ids(model), set(kept_fp32)
    if unknown := kept - set(ids.values()):
        raise FarmError(f'The analysis keeps node "{min(unknown)}" in fp32, but the graph has no such node.')
    choice = choose(model, weights, dtype, lambda n: n.doc_string == KEEP or ids[n] in kept, rewrites)
    if rewrites.measured:
        _drop_dead_guards(model, choice)
    _apply(model, choice, dtype)
    _drop_unused_constants(model)
    return ir.serde.serialize_model(model)


def half_nodes(proto: onnx.ModelProto, weights: Weights, rewrites: Rewrites) -> list[HalfNode]:
    """The nodes that `to_half` puts in fp16 unless an analysis keeps them, in the graph's order."""
    model = _typed(_flattened(proto, rewrites.keep_fp32), ir.DataType.FLOAT16)
    choice = choose(model, weights, ir.DataType.FLOAT16, lambda node: node.doc_string == KEEP, rewrites)
    # Masked scores are huge only in fp32: the rewrite clamps the mask.
    masked: set[ir.Value | None] = set()
    nodes = []
    for node, name in _node_ids(model).items():
        if node not in choice.half:
            continue
        if node in choice.masks or (operator(node) in MOVES and not masked.isdisjoint(node.inputs)):
            masked.update(node.outputs)
        inputs = [node.inputs[index] for index in choice.half[node] if index != choice.masks.get(node)]
        tensors = tuple(
            str(value.name)
            for value in (*inputs, *node.outputs)
            if value is not None and tensor_dtype(value) == _FLOAT
            if value not in masked and constant(value) is None
        )
        stored = (constant(value) for value in inputs if value is not None)
        count = sum(tensor.size for tensor in stored if tensor is not None)
        chooses = operator(node) == "Where" and len(tensors) == 3
        nodes.append(HalfNode(name, tensors, operator(node) in PRODUCTS, count, chooses))
    return nodes


def computes_in_16_bits(graph: Path) -> bool:
    """Whether any node of a rewritten graph reads 16 bits. Casts of its inputs and outputs do not count."""
    model, halves = load(graph)[0], set(_TYPES.values())
    narrow = {value.name for value in model.graph.input if value.type.tensor_type.elem_type in halves}
    narrow |= {
        each.name for body in walk.all_graphs(model) for each in body.initializer if each.data_type in halves
    }
    casts = (node for node in walk.all_nodes(model) if node.op_type == "Cast")
    narrow |= {node.output[0] for node in casts if onnx.helper.get_node_attr_value(node, "to") in halves}
    return any(node.op_type != "Cast" and not narrow.isdisjoint(node.input) for node in walk.all_nodes(model))


def named_nodes(proto: onnx.ModelProto, keep_fp32: tuple[str, ...] = ()) -> onnx.ModelProto:
    """The model sorted and without local functions, as `to_half` sees it, each node named by its id.

    The nodes that `keep_fp32` names get `KEEP` as their doc string, which `to_half` honours.
    """
    model = _inlined(proto, keep_fp32)
    for node, name in _node_ids(model).items():
        node.name = name
    return ir.serde.serialize_model(model)


def _node_ids(model: ir.Model) -> dict[ir.Node, str]:
    """A node's name; if it has none of its own, its operator and first result, like `MatMul->h`."""
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    names = Counter(node.name for node in nodes)
    return {
        node: node.name
        if node.name and names[node.name] == 1
        else f"{node.op_type}->{next((value.name for value in node.outputs if value.name), '')}"
        for node in nodes
    }


def _flattened(proto: onnx.ModelProto, keep_fp32: tuple[str, ...]) -> onnx.ModelProto:
    return ir.serde.serialize_model(_inlined(proto, keep_fp32))


def _inlined(proto: onnx.ModelProto, keep_fp32: tuple[str, ...]) -> ir.Model:
    """The model with kept nodes marked and local functions inlined: each call may need other types."""
    model = ir.serde.deserialize_model(proto)
    freeze_weights(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.graph.sort()
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = [node for body in bodies for node in ir.traversal.RecursiveGraphIterator(body)]
    for pattern in keep_fp32:
        _mark(nodes, pattern)
    if model.functions:
        InlinePass()(model)
    # Inlining hands a call's metadata to its nodes; ONNX's opset converter keeps only doc strings.
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.metadata_props.pop(KEEP, None):
            node.doc_string = KEEP
    return model


def _mark(nodes: list[ir.Node], pattern: str) -> None:
    found = [node for node in nodes if matches(pattern, node)]
    if not found:
        raise BadInput(unmatched_message(pattern, nodes))
    for node in found:
        node.metadata_props[KEEP] = "true"


def _typed(proto: onnx.ModelProto, dtype: ir.DataType) -> ir.Model:
    """The model in an opset that has `dtype`, with the type of every value that can be known."""
    declared = ir.serde.deserialize_model(proto).graph
    if dtype == ir.DataType.BFLOAT16:
        proto = for_bfloat16(proto)
    model = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto))
    # Inference makes up dimension names, and TensorRT reads meaning into names.
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    for value, before in zip(
        (*model.graph.inputs, *model.graph.outputs), (*declared.inputs, *declared.outputs), strict=False
    ):
        if value.name == before.name and before.shape is not None:
            value.shape = before.shape
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        _fill_types(node, model.opset_imports.get("", 0))
        if operator(node) == "CastLike" and (like := tensor_dtype(node.inputs[1])) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", int(like))
    return model


def _fill_types(node: ir.Node, opset: int) -> None:
    """ONNX's inference stops at a plugin's operator; the schemas of the nodes after it still tell."""
    if (parameters := type_parameters(node, opset)) is None or operator(node) in ("If", "Loop", "Scan"):
        return
    pairs = list(zip((*node.inputs, *node.outputs), (*parameters[0], *parameters[1]), strict=True))
    bound = {name: dtype for value, name in pairs if (dtype := tensor_dtype(value)) is not None}
    for value, name in pairs:
        if value is not None and value.type is None and name in bound:
            value.type = ir.TensorType(bound[name])


def _drop_dead_guards(model: ir.Model, choice: PrecisionChoice) -> None:
    """Behind a clamped mask, PyTorch's guard against NaN could only hide an overflow, and prevents fusion."""
    # Scores that do not come straight from their product may hold an earlier mask.
    masks = (
        node for node in choice.masks if any(operator(each) == "MatMul" for each in _scores(node, choice))
    )
    softmaxes = {user for node in masks for user in node.successors() if operator(user) == "Softmax"}
    products = {user for node in softmaxes for user in node.successors() if operator(user) == "MatMul"}
    for node in [node for node in model.graph if not any(each.is_graph_output() for each in node.outputs)]:
        if (value := guarded(node)) is not None and value.producer() in softmaxes | products:
            node.outputs[0].replace_all_uses_with(value)
            test = node.predecessors()[0]
            is_spent = test.successors() == (node,) and not test.outputs[0].is_graph_output()
            model.graph.remove([node, test] if is_spent else [node], safe=True)


def _scores(masking: ir.Node, choice: PrecisionChoice) -> list[ir.Node | None]:
    unmasked = (masking.inputs[index] for index in choice.half[masking] if index != choice.masks[masking])
    return [value.producer() for value in unmasked if value is not None]


def _apply(model: ir.Model, choice: PrecisionChoice, dtype: ir.DataType) -> None:
    editor = Editor(model)
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    halved = {value for node in choice.half for value in node.outputs if tensor_dtype(value) == _FLOAT}
    copies: dict[tuple[ir.Value, bool], ir.Value] = {}

    def other_type(value: ir.Value, mask: bool = False) -> ir.Value:
        if (value, mask) not in copies:
            if value in halved:
                copy = editor.cast(value, _FLOAT)
            elif mask:
                copy = editor.cast(_clamped(editor, value, _MASK_LIMITS[dtype]), dtype)
            elif (tensor := constant(value)) is not None:
                copy = editor.initializer(value, tensor, dtype)
            else:
                copy = editor.cast(value, dtype)
            copies[value, mask] = copy
        return copies[value, mask]

    for node in nodes:
        if node in choice.half and operator(node) == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(dtype))
        if operator(node) in ("Shape", "Size"):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and (index in choice.half.get(node, ())) != (value in halved):
                node.replace_input_with(index, other_type(value, choice.masks.get(node) == index))
    for graph in model.graphs():
        for value in dict.fromkeys(graph.outputs):
            if value in halved:
                editor.replace_output(graph, value, other_type(value))
    for value in halved:
        value.type = ir.TensorType(dtype)


def _clamped(editor: Editor, value: ir.Value, limit: float) -> ir.Value:
    for op_type, bound in (("Max", -limit), ("Min", limit)):
        value = editor.apply(
            op_type, value, editor.initializer(value, ir.tensor(bound, dtype=_FLOAT), _FLOAT)
        )
    return value


def _drop_unused_constants(model: ir.Model) -> None:
    def unused(value: ir.Value) -> bool:
        return not value.uses() and not value.is_graph_output() and not value.is_graph_input()

    for graph in model.graphs():
        graph.remove([node for node in graph if operator(node) == "Constant" and unused(node.outputs[0])])
        for name in [name for name, value in graph.initializers.items() if unused(value)]:
            del graph.initializers[name]
