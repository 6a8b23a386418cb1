"""What an ONNX file holds, found without loading its weights."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import onnx
from onnx import helper

from farm.errors import BadInput
from farm.graph.contents import Contents
from farm.graph.files import check_data_files, data_file_name, other_file_type, read_head, reading_graph
from farm.graph.info import Dimension, GraphInfo, GraphSummary, GraphTensor, Obstacle
from farm.graph.operators import NodeRefusal, unsupported_operator, unsupported_use
from farm.graph.passes import cast_uint8_early, fold_constants, fold_int32_bias
from farm.graph.read_structure import MalformedGraph, TruncatedGraph, read_structure
from farm.graph.scope import Scope
from farm.graph.shape_tensors import shape_inputs
from farm.graph.walk import all_nodes, default_opset

_JUDGED_BY_TYPE = ("Attention", "If", "MatMulNBits", "RotaryEmbedding")
_NUMBER = re.compile(r"[1-9][0-9]{0,8}")
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}


def inspect_graph(path: Path, *, shown: str | None = None) -> GraphInfo:
    """Describe a graph, and check its external data. Messages call it `shown`."""
    shown = shown or str(path)
    summary = read_summary(path, shown)
    check_data_files(path.parent, summary.data_lengths, shown)
    return summary.info


def read_summary(path: Path, shown: str) -> GraphSummary:
    """Describe a graph from its own file alone."""
    model = _read_model(path, shown)
    graph, contents = model.graph, Contents(model)
    if not all(isinstance(node.op_type, str) and isinstance(node.domain, str) for node in contents.nodes):
        raise _not_text(shown)
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(sparse.values.name for sparse in graph.sparse_initializer)
    shapes = shape_inputs(model)
    lengths = _data_lengths(contents.tensors, shown)
    info = GraphInfo(
        inputs=tuple(
            _describe(value, "input", shown, shape_tensor=value.name in shapes)
            for value in graph.input
            if value.name not in weights
        ),
        outputs=tuple(_describe(value, "output", shown) for value in graph.output),
        float_precision=contents.float_precision(),
        quantised=contents.quantised(),
        doubles=contents.doubles(),
        data_files=tuple(lengths),
        opset=default_opset(model),
        operators=tuple(sorted({node.op_type for node in contents.nodes})),
        weights="int4" if contents.has_int4_weights() else None,
        metadata={_lenient(entry.key): _lenient(entry.value) for entry in model.metadata_props},
        obstacles=_find_obstacles(model),
    )
    return GraphSummary(info, lengths)


def _read_model(path: Path, shown: str) -> onnx.ModelProto:
    cause = "is not an ONNX graph, or is damaged.\nName a file that an ONNX exporter wrote."
    with reading_graph(path, shown):
        head = read_head(path)
        if other := other_file_type(head, PurePath(shown).name):
            raise BadInput(f"{shown}: {other}")
        try:
            model = read_structure(path)
        except TruncatedGraph:
            if head.startswith(b"\x08"):  # the tag of ir_version, with which exporters start
                cause = "is truncated: the file ends in the middle of the graph.\nCopy or download it again."
        except MalformedGraph:
            pass
        else:
            if model.graph.output and (model.opset_import or model.ir_version in (1, 2)):
                return model
            if model.graph.output:  # the operator sets are written after the graph
                cause = "names no operator set, so it may be truncated.\nExport or download it again."
            elif model.graph.node:
                cause = "has no outputs, so there is nothing to build.\nExport it again, with outputs."
    raise BadInput(f"{shown}: {cause}")


def _find_obstacles(model: onnx.ModelProto) -> tuple[Obstacle, ...]:
    """Every node that TensorRT would refuse. One with no name is called by its index, like "#3"."""
    groups: dict[tuple[str, str], tuple[NodeRefusal, list[str]]] = {}
    for operator, name, place, refusal in (*_refusals(model), *_typed_refusals(model)):
        label = name if isinstance(name, str) and name else f"#{place}"
        groups.setdefault((operator, repr(refusal)), (refusal, []))[1].append(label)
    return tuple(
        Obstacle(operator, tuple(nodes), refusal.cause, dict(refusal.runtimes), *refusal[2:])
        for (operator, _), (refusal, nodes) in groups.items()
    )


def _refusals(model: onnx.ModelProto) -> Iterator[tuple[str, str | None, int, NodeRefusal]]:
    functions = {(function.domain, function.name) for function in model.functions}
    for depth, scope in enumerate(fold_constants.scopes_for_folding(model)):
        on_bytes = {} if depth else cast_uint8_early.refusals(scope)
        for place, node in enumerate(scope.body.node):
            if (node.domain, node.op_type) in functions:
                continue
            if refusal := _refusal(node, scope) or on_bytes.get(place):
                yield node.op_type, node.name, place, refusal


def _typed_refusals(proto: onnx.ModelProto) -> Iterator[tuple[str, str | None, int, NodeRefusal]]:
    """Those that depend on types and shapes. Inferring these is slow, so most graphs are spared it."""
    if not any(
        node.op_type in _JUDGED_BY_TYPE
        or (node.op_type == "Squeeze" and not any((*node.input[1:], *node.attribute)))
        for node in all_nodes(proto)
    ):
        return
    from farm.graph.passes import expand_operators, name_squeeze_axes, unpack_matmul_nbits
    from farm.graph.passes.inference import Inferred, flattened

    with suppress(TypeError, ValueError, LookupError, RuntimeError):  # a malformed graph is left to TensorRT
        known = Inferred(model := flattened(proto))
        for graph in model.graphs():
            for place, node in enumerate(graph):
                for refusal in (
                    *expand_operators.refusals(node, model, known),
                    *unpack_matmul_nbits.refusals(node, known),
                    *filter(None, [name_squeeze_axes.refusal(node, model, known)]),
                ):
                    yield node.op_type, node.name, place, refusal


def _refusal(node: onnx.NodeProto, scope: Scope) -> NodeRefusal | None:
    with suppress(TypeError, ValueError, IndexError):  # a malformed node is left to TensorRT
        return (
            fold_constants.refusal(node, scope)
            or fold_int32_bias.refusal(node, scope)
            or unsupported_operator(node)
            or unsupported_use(node, scope)
        )
    return None


def _not_text(shown: str) -> BadInput:
    return BadInput(f"{shown}: is damaged: it has names that are not UTF-8.\nExport or download it again.")


def _text(name: str | bytes, shown: str) -> str:
    """Protobuf hands over a string that it cannot decode as bytes."""
    if isinstance(name, bytes):
        raise _not_text(shown)
    return name


def _lenient(text: str | bytes) -> str:
    """Damaged metadata is no reason to refuse a graph."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def _dtype(kind: int) -> str | None:
    try:
        return str(helper.tensor_dtype_to_np_dtype(kind).name)
    except KeyError:
        return None


def _describe(value: onnx.ValueInfoProto, role: str, shown: str, shape_tensor: bool = False) -> GraphTensor:
    name, tensor = _text(value.name, shown), value.type.tensor_type
    kind, dtype = value.type.WhichOneof("value"), _dtype(tensor.elem_type)
    if kind not in (None, "tensor_type") or dtype == "object":
        what = "string" if dtype else str(kind).removesuffix("_type").replace("_", " ")
        raise BadInput(
            f'{shown}: {role} "{name}" has the type {what}, and TensorRT takes only tensors of numbers.\n'
            f"Export the model with plain tensors as its {role}s."
        )
    # TensorRT works out the type of an output that states none.
    if dtype is None and (role == "input" or tensor.elem_type):
        raise BadInput(
            f'{shown}: {role} "{name}" has no element type that this release of onnx knows.\n'
            "Export the model again with typed inputs and outputs, or upgrade onnx."
        )
    shape = tuple(_dimension(dim, shown) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
    numbered = tuple(axis for axis, dim in enumerate(tensor.shape.dim) if _NUMBER.fullmatch(dim.dim_param))
    return GraphTensor(name, dtype or "unknown", shape, shape_tensor, numbered)


def _dimension(dim: onnx.TensorShapeProto.Dimension, shown: str) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = _text(dim.dim_param, shown)
    return int(name) if _NUMBER.fullmatch(name) else name or None


def _data_lengths(tensors: list[tuple[str, onnx.TensorProto]], shown: str) -> dict[str, int]:
    """How far the graph reads into each external file, in the order of their names."""
    lengths: dict[str, int] = {}
    for name, tensor in tensors:
        if tensor.data_location != tensor.EXTERNAL:
            continue
        fields = {entry.key: _text(entry.value, shown) for entry in tensor.external_data}
        file = data_file_name(fields.get("location", ""), shown)
        offset, length = (fields.get(key) or "0" for key in ("offset", "length"))
        if not all(number.isdecimal() and len(number) < 20 for number in (offset, length)):
            raise BadInput(
                f'{shown}: tensor "{name}" has the offset "{offset}" and the length "{length}" in "{file}", '
                "which are not both sizes.\nExport the model again."
            )
        lengths[file] = max(lengths.get(file, 0), int(offset) + (int(length) or _byte_size(tensor)))
    return dict(sorted(lengths.items()))


def _byte_size(tensor: onnx.TensorProto) -> int:
    if (dtype := _dtype(tensor.data_type)) is None:
        return 0
    bits = _PACKED_BITS.get(dtype) or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(math.prod(tensor.dims) * bits + 7) // 8
