"""The order in which the passes rewrite a graph."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes.common import RemoveUnusedNodesPass

from farm.errors import FarmError
from farm.graph import lazy_weights
from farm.graph.info import SQUEEZE_REPAIR, Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes import (
    cast_uint8_early,
    expand_operators,
    fold_constants,
    fold_int32_bias,
    unpack_matmul_nbits,
)
from farm.graph.passes.faster import use_faster_forms
from farm.graph.passes.follow_batch import follow_batch
from farm.graph.passes.inference import flattened
from farm.graph.passes.io_precision import set_io_types
from farm.graph.passes.mixed_precision import to_half
from farm.graph.passes.name_squeeze_axes import name_squeeze_axes
from farm.graph.passes.opset import raise_opset
from farm.graph.passes.quantise import Quantiser, read_ranges
from farm.graph.passes.truncate import truncate
from farm.graph.walk import all_graphs, all_tensor_types


def rewrite(
    path: Path, rewrites: Rewrites, kept_fp32: Collection[str], ranges: Path | None, destination: Path
) -> None:
    with rewrite_errors(path):
        model, weights = lazy_weights.load(path)
        model = apply_precision(prepare(model, weights, rewrites), weights, rewrites, kept_fp32, ranges)
        if rewrites.precision:
            model = expand_operators.expand_fp32_attention(model)
        weights.save(model, destination)


def prepare(model: ModelProto, weights: Weights, rewrites: Rewrites) -> ModelProto:
    """The passes that leave a graph's results as they are. They may change `model`."""
    inputs = {value.name: value.type.tensor_type.shape for value in model.graph.input}
    for name, axis, size in rewrites.fix_dims:
        inputs[name].dim[axis].dim_value = size
    if rewrites.open_batch:
        model = _edited(model, lambda flat: follow_batch(flat, rewrites.open_batch))
        _open_batch(model, rewrites.open_batch)
    if rewrites.open_batch or SQUEEZE_REPAIR in rewrites.repairs:
        model = _edited(model, name_squeeze_axes)
    if rewrites.repairs:
        model = _repair(model, weights, rewrites.repairs)
    if rewrites.faster_forms:
        model = _edited(model, lambda flat: use_faster_forms(flat, weights, rewrites))
    for declared in all_tensor_types(model):
        for dimension in declared.shape.dim:
            if dimension.dim_param in rewrites.unname_dims:
                dimension.ClearField("dim_param")
    if rewrites.truncate:
        model = truncate(model)
    return model


def _edited(proto: ModelProto, edit: Callable[[ir.Model], bool]) -> ModelProto:
    """A model that `edit` leaves alone keeps its bytes."""
    model = flattened(proto)
    return ir.serde.serialize_model(model) if edit(model) else proto


def _open_batch(model: ModelProto, inputs: Collection[str]) -> None:
    """Clear axis 0 of these inputs, and every declared size that may have followed from it."""
    for value in model.graph.input:
        if value.name in inputs:
            value.type.tensor_type.shape.dim[0].Clear()
    for index, graph in enumerate(all_graphs(model)):
        for value in (*(graph.input if index else ()), *graph.output, *graph.value_info):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_value")


def _repair(model: ModelProto, weights: Weights, names: Collection[str]) -> ModelProto:
    if fold_constants.NAME in names:
        fold_constants.fold_constants(model, weights.read)
    if fold_int32_bias.NAME in names:
        fold_int32_bias.fold_int32_bias(model, weights.read)
    if cast_uint8_early.NAME in names:
        cast_uint8_early.cast_uint8_early(model)
    expands, unpacks = set(expand_operators.NAMES.values()) & set(names), unpack_matmul_nbits.NAME in names
    if unpacks:
        model = raise_opset(model, unpack_matmul_nbits.OPSET, "MatMulNBits", way_out="")
    edited = flattened(model) if expands or unpacks else ir.serde.deserialize_model(model)
    if unpacks:
        unpack_matmul_nbits.unpack_matmul_nbits(edited, weights)
    if expands:
        expand_operators.expand_operators(edited, sorted(expands))
    # TensorRT also refuses a node whose result nothing reads.
    return ir.serde.serialize_model(RemoveUnusedNodesPass()(edited).model)


def apply_precision(
    model: ModelProto,
    weights: Weights,
    rewrites: Rewrites,
    kept_fp32: Collection[str],
    ranges: Path | None = None,
) -> ModelProto:
    """The passes that lower the precision. They leave `model` unchanged, as an analysis repeats them."""
    if rewrites.quantised:
        quantiser = Quantiser(model, weights, rewrites)
        model = quantiser.rewrite(read_ranges(ranges)[1] if ranges else {}, kept_fp32)
    elif rewrites.precision:
        model = to_half(model, weights, rewrites, kept_fp32)
    if rewrites.io_types:
        model = set_io_types(model, dict(rewrites.io_types))
    return model


@contextmanager
def rewrite_errors(path: Path) -> Iterator[None]:
    """Turn what ONNX's libraries raise for a malformed graph, which has no common type, into a FarmError."""
    try:
        yield
    except (FarmError, OSError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise FarmError(f"{path}: cannot be rewritten: {line}") from error
