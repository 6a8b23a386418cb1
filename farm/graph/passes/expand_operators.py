"""Writing fused operators out in plain ones, as ONNX defines them, where TensorRT cannot take them."""

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from farm.graph.info import STAYS_IN_FP32
from farm.graph.operators import NodeRefusal
from farm.graph.passes.edit import operator
from farm.graph.passes.inference import Inferred, flattened
from farm.graph.walk import all_nodes, default_opset
from farm.records import CLASSIC, RTX

# The repair for each operator. It expands every node of that operator.
NAMES = {"Attention": "expand_attention", "RotaryEmbedding": "expand_rotary_embedding"}
_SINCE = {"Attention": "10.14", "RotaryEmbedding": "10.15"}
_OPSET = 23
_HEAD_SIZES = range(9, 257)
_DOMAIN = "farm.expanded"


def refusals(node: ir.Node, model: ir.Model, known: Inferred) -> Iterator[NodeRefusal]:
    # In an older operator set, such a node is a plugin's.
    if (name := NAMES.get(op := operator(node))) is None or model.opset_imports.get("", 0) < _OPSET:
        return
    if op == "Attention" and (cause := _attention_limit(node, node.graph is not model.graph, known)):
        yield NodeRefusal(cause, repair=name)
        return
    if op == "Attention" and _is_fp32_attention(node, known):
        yield NodeRefusal("TensorRT has it only in 16 bits.", repair=name, when=STAYS_IN_FP32)
    if op == "RotaryEmbedding" and _shares_angles(node, known):
        yield NodeRefusal("Its angles have a batch of 1, unlike its input.", {CLASSIC: "", RTX: ""}, name)
    yield NodeRefusal(f"Classic TensorRT has it since {_SINCE[op]}.", {CLASSIC: _SINCE[op]}, name)


def _attention_limit(node: ir.Node, is_nested: bool, known: Inferred) -> str | None:
    """TensorRT refuses most of these. It ignores a window and the lengths of a cache, and builds."""
    mask, past, _, lengths = [*node.inputs[3:], None, None, None, None][:4]
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    sizes = _head_size(node, 0, "q_num_heads", known), _head_size(node, 2, "kv_num_heads", known)
    unfused = [size for size in sizes if size and size not in _HEAD_SIZES and not _is_decomposable(node)]
    limits = {
        "inside an If, a Loop or a Scan": is_nested,
        "with a cache of its own": past is not None or lengths is not None,
        "with a query or a key that is used as one twice": _shares_query_or_key(node),
        "with more than one output": len(node.outputs) > 1,
        "with both a mask and is_causal": mask is not None and given.get("is_causal"),
        "with softcap": given.get("softcap"),
        "with softmax_precision": "softmax_precision" in given,
        "with a window": max(given.get("left_window_size", -1), given.get("right_window_size", -1)) >= 0,
        "with heads of two sizes": all(sizes) and sizes[0] != sizes[1],
        f"with heads of under {_HEAD_SIZES[0]} or over {_HEAD_SIZES[-1]} values": unfused,
    }
    return next((f"TensorRT does not take it {limit}." for limit, applies in limits.items() if applies), None)


def _shares_query_or_key(node: ir.Node) -> bool:
    """TensorRT's builder crashes on this, as on layers that share one cache."""
    return any(
        sum(operator(user) == "Attention" and index < 2 for user, index in value.uses()) > 1
        for value in filter(None, node.inputs[:2])
    )


def _head_size(node: ir.Node, index: int, heads: str, known: Inferred) -> int | None:
    shape = known.shape(node.inputs[index])
    if not shape or not isinstance(shape[-1], int):
        return None
    return shape[-1] if len(shape) == 4 else shape[-1] // (node.attributes.get_int(heads) or 1)


def _is_decomposable(node: ir.Node) -> bool:
    """NVIDIA's exporters set this. TensorRT then needs no fused kernel."""
    return bool(node.attributes.get_int("TRT_decomposable"))


def _is_fp32_attention(node: ir.Node, known: Inferred) -> bool:
    is_fp32 = known.dtype(node.inputs[0]) in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return operator(node) == "Attention" and is_fp32 and not _is_decomposable(node)


def _shares_angles(node: ir.Node, known: Inferred) -> bool:
    rows, angles = known.shape(node.inputs[0]), known.shape(node.inputs[1])
    return bool(rows and angles and len(angles) == 3 and angles[0] == 1 != rows[0])


def expand_operators(model: ir.Model, repairs: Sequence[str]) -> None:
    nodes = [node for node in model.graph.all_nodes() if NAMES.get(operator(node)) in repairs]
    _expand(model, nodes, Inferred(model))


def expand_fp32_attention(proto: onnx.ModelProto) -> onnx.ModelProto:
    """For a graph in lower precision, in which the rules, the job or the analysis keep some in fp32."""
    if default_opset(proto) < _OPSET or all(node.op_type != "Attention" for node in all_nodes(proto)):
        return proto
    model = flattened(proto)
    known = Inferred(model)
    nodes = [n for n in model.graph.all_nodes() if n.inputs and _is_fp32_attention(n, known)]
    _expand(model, nodes, known)
    return ir.serde.serialize_model(model) if nodes else proto


def _expand(model: ir.Model, nodes: list[ir.Node], known: Inferred) -> None:
    """Each node becomes a call of ONNX's definition for its attributes and types, which is inlined."""
    # Last first, since `known` has nothing on the values that take the place of a node's results.
    for index, node in reversed(list(enumerate(nodes))):
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
        types = [known.type_proto(value).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function(ir.serde.serialize_node(node).SerializeToString(), types)  # type: ignore[attr-defined]
        proto = onnx.FunctionProto.FromString(body)
        if not proto.node:
            raise ValueError(f'ONNX cannot infer the types of {node.op_type} node "{node.name}"')
        # It lists every optional output, but computes only those that the node asks for.
        pairs = zip(proto.output, node.outputs, strict=False)
        proto.output[:] = [name for name, value in pairs if value.name]
        function = ir.serde.deserialize_function(proto)
        _mask_after_product(function)
        label = node.name or f"{node.op_type}_{index}"
        for inner in function:
            for value in inner.outputs:
                value.name = f"{label}/{value.name}"
            inner.name = inner.outputs[0].name
        function.domain, function.name = _DOMAIN, str(index)
        model.functions[function.identifier()] = function
        results = [value for value in node.outputs if value.name]
        call = ir.Node(
            _DOMAIN, function.name, node.inputs, node.attributes.values(), num_outputs=len(results)
        )
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], results, call.outputs)
    InlinePass()(model)


def _mask_after_product(function: ir.Function) -> None:
    """ONNX zeroes a fully masked row just after the softmax, where that stops TensorRT from fusing it."""
    for guard in list(function):
        source = guard.inputs[2].producer() if guard.op_type == "Where" and guard.inputs[2] else None
        if source and any(each.op_type == "Softmax" for each in (source, *source.predecessors())):
            for product in (each for each in guard.successors() if each.op_type == "MatMul"):
                product.replace_input_with(0, guard.inputs[2])
                moved = ir.node("Where", [*guard.inputs[:2], None])
                moved.outputs[0].name = f"{product.outputs[0].name}Safe"
                product.outputs[0].replace_all_uses_with(moved.outputs[0])
                moved.replace_input_with(2, product.outputs[0])
                function.insert_after(product, moved)
