"""The operators, and the uses of operators, that TensorRT lacks.

For TensorRT-RTX this is what its parser and builder answer. For classic TensorRT it is the support
matrix of its 10.15 release.
"""

from typing import NamedTuple

import onnx

from farm.builder.log_parser import NO_OPERATOR, QUANTISE_SYMMETRICALLY
from farm.graph.scope import Scope, attribute, in_onnx, operand
from farm.records import CLASSIC, RTX

_EVERY_RELEASE = {CLASSIC: "", RTX: ""}
_LACKING = {
    *("AffineGrid", "Bernoulli", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr"),
    *("BitwiseXor", "CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "CumProd", "DFT", "Det"),
    *("ImageDecoder", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial"),
    *("NegativeLogLikelihoodLoss", "Optional", "OptionalGetElement", "OptionalHasElement", "RegexFullMatch"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceLength", "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat"),
    *("StringNormalizer", "StringSplit", "TfIdfVectorizer", "Unique"),
}
_INTEGER_ARITHMETIC = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "QAttention", "QGemm", "QLinear")
_ONLY_CLASSIC = {"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign"}
# Operators that TensorRT has and ONNX does not: its own, and those that ONNX has dropped.
_BEYOND_ONNX = ("TRT_", "ImageScaler", "ParametricSoftplus", "ScaledTanh")
# TensorRT looks at no domain, so it takes ONNX Runtime's copies of standard operators.
_COPIES = {"DequantizeLinear", "GatherND", "Gelu", "GridSample", "QuantizeLinear", "Range", "Trilu"}
# ONNX Runtime's own operators that TensorRT-RTX takes, and since which release at the earliest.
_ONNX_RUNTIMES_IN_RTX = {
    **dict.fromkeys(("GroupQueryAttention", "QMoE", "RotaryEmbedding"), "1.0"),
    **dict.fromkeys(("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), "1.0"),
    **dict.fromkeys(("CausalConvWithState", "LinearAttention"), "1.5"),
    "MultiHeadAttention": "1.6",
}
_RTX_LACKS = "TensorRT-RTX lacks {}, and classic TensorRT has it. Build for a target with runtime: tensorrt."
_MERGED_DECODER = (
    "It merges two of Optimum's decoders, and TensorRT fails on the caches that its branches give. "
    "Build decoder_model.onnx and decoder_with_past_model.onnx, which farm init FOLDER takes."
)


class NodeRefusal(NamedTuple):
    """Why one node is refused. The fields are those of `Obstacle`."""

    cause: str
    runtimes: dict[str, str] = _EVERY_RELEASE
    repair: str | None = None
    when: str | None = None
    stops: bool = False


def unsupported_operator(node: onnx.NodeProto) -> NodeRefusal | None:
    """Why TensorRT refuses a node's operator, if it does. The node must not call a local function."""
    operator = node.op_type
    if operator.startswith(_INTEGER_ARITHMETIC):
        return NodeRefusal(f"TensorRT takes quantised graphs only in QDQ form. {QUANTISE_SYMMETRICALLY}")
    if (node.domain, operator) == ("com.microsoft", "MatMulNBits"):  # its pass judges it, by its type
        return None
    if node.domain.startswith("com.microsoft") or operator == "SimplifiedLayerNormalization":
        cause = (
            "This is ONNX Runtime's own operator, which its optimiser writes. "
            "Build the export from before it was optimised."
        )
        runtimes = {CLASSIC: "", RTX: _ONNX_RUNTIMES_IN_RTX.get(operator, "")}
        return None if operator in _COPIES else NodeRefusal(cause, runtimes)
    if operator in _ONLY_CLASSIC or operator.endswith("_TRT"):
        return NodeRefusal(_RTX_LACKS.format("this operator"), {RTX: ""})
    if operator in _LACKING or not (in_onnx(operator) or operator.startswith(_BEYOND_ONNX)):
        return NodeRefusal(NO_OPERATOR)
    return None


def unsupported_use(node: onnx.NodeProto, scope: Scope) -> NodeRefusal | None:
    """Why TensorRT refuses a node's attributes or operands, although it has the operator."""
    operator = node.op_type
    if operator in ("QuantizeLinear", "DequantizeLinear"):
        zero_point = scope.peek(operand(node, 2))
        if zero_point is not None and zero_point.astype(float).any():
            return NodeRefusal(f"Its zero point is not 0. {QUANTISE_SYMMETRICALLY}")
    elif operator in ("ScatterElements", "ScatterND") and attribute(node, "reduction", b"none") != b"none":
        if operator == "ScatterElements":
            return NodeRefusal(_RTX_LACKS.format("its reduction"), {RTX: ""})
        return NodeRefusal("TensorRT has this operator only without a reduction.")
    elif operator in ("AveragePool", "LpPool", "MaxPool") and set(attribute(node, "dilations", ())) - {1}:
        return NodeRefusal("TensorRT pools only without dilations.")
    elif operator == "If" and operand(node, 0) == "use_cache_branch":
        return NodeRefusal(_MERGED_DECODER, stops=True)
    elif operator == "MaxPool" and any(node.output[1:]):
        return NodeRefusal("TensorRT does not give the indices of the largest values.")
    elif operator == "Resize" and attribute(node, "antialias"):
        return NodeRefusal("TensorRT resizes only without antialiasing. Export it with antialias=False.")
    elif operator == "Resize" and attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize":
        return NodeRefusal("TensorRT lacks the mode tf_crop_and_resize.")
    return None
