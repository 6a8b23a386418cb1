"""Raising a graph's operator set, and the types that an operator takes in one."""

from functools import cache

import onnx
import onnx_ir as ir
from onnx import defs, helper, version_converter

from farm.errors import FarmError
from farm.graph.passes.edit import operator
from farm.graph.walk import all_graphs, all_nodes, default_opset

_IR_VERSIONS = {13: 7, 19: 9, 21: 10, 22: 10}


@cache
def _schema(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None


def type_parameters(node: ir.Node, opset: int) -> tuple[list[str], list[str]] | None:
    """The schema's name for the type of each input and output: those of one name have one type."""
    schema = _schema(operator(node), opset)
    if schema is None or not schema.inputs or not schema.outputs:
        return None
    inputs = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(node.inputs))]
    outputs = [schema.outputs[min(i, len(schema.outputs) - 1)].type_str for i in range(len(node.outputs))]
    return inputs, outputs


@cache
def allows(op_type: str, opset: int, parameter: str, dtype: ir.DataType) -> bool:
    schema = _schema(op_type, opset)
    return schema is not None and any(
        constraint.type_param_str == parameter
        and f"tensor({dtype.name.lower()})" in constraint.allowed_type_strs
        for constraint in schema.type_constraints
    )


def for_bfloat16(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model in an operator set whose matrix products, and convolutions if any, take bf16."""
    convolves = any(node.op_type == "Conv" for node in all_nodes(model))
    return raise_opset(model, 22 if convolves else 13, "bf16")


def raise_opset(
    model: onnx.ModelProto, new: int, purpose: str, way_out: str = ", or build fp16"
) -> onnx.ModelProto:
    old = default_opset(model)
    if old == 0 or old >= new:
        return model
    try:
        raised = version_converter.convert_version(_with_ranks(model), new)
        if old < 9 and any(node.op_type == "Scan" for node in all_nodes(model)):
            raise RuntimeError("its Scan has a batch axis, which the converter drops")
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[0].rpartition("failed: ")[2].rstrip(".")
        raise FarmError(
            f"{purpose} needs opset {new}, and the graph cannot be raised from {old}: {cause}. "
            f"Export it with opset {new}{way_out}."
        ) from error
    if old < 10:
        _keep_upsample_labels(model, raised)
    if old < 11:
        _keep_resize_sampling(raised)
    raised.ir_version = max(raised.ir_version, _IR_VERSIONS[new])
    return raised


def _with_ranks(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the ranks that its Transpose nodes imply, which inference loses at a Reshape.

    The converter flattens the input of a Softmax of unknown rank, and that hides attention from TensorRT.
    """
    model = onnx.shape_inference.infer_shapes(model)
    for graph in all_graphs(model):
        ranks = {
            node.output[0]: len(attribute.ints)
            for node in graph.node
            for attribute in node.attribute
            if (node.op_type, attribute.name) == ("Transpose", "perm")
        }
        for value in graph.value_info:
            if value.name in ranks and not value.type.tensor_type.HasField("shape"):
                for _ in range(ranks[value.name]):
                    value.type.tensor_type.shape.dim.add()
    return model


def _keep_upsample_labels(model: onnx.ModelProto, raised: onnx.ModelProto) -> None:
    """The converter puts a nameless Resize in the place of each Upsample."""
    before = [node for node in all_nodes(model) if node.op_type == "Upsample"]
    after = [node for node in all_nodes(raised) if node.op_type == "Resize"]
    for old, new in zip(before, after, strict=False):
        new.name, new.doc_string = old.name, old.doc_string


def _keep_resize_sampling(model: onnx.ModelProto) -> None:
    """Opset 11 changed where Resize samples by default, and ONNX's converter lets the change through."""
    for node in all_nodes(model):
        if node.op_type == "Resize" and not node.domain:
            present = {attribute.name for attribute in node.attribute}
            for name, value in (("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")):
                if name not in present:
                    node.attribute.append(helper.make_attribute(name, value))
