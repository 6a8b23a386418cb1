"""Small graphs with the habits of real exporters. Each function takes the path to write, and returns it."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.graphs import FLOAT, save, tensor

UINT8 = TensorProto.UINT8


def node(operator, inputs, outputs, **attributes):
    """Names are separated by spaces, and "-" is an omitted one."""
    return helper.make_node(operator, [n.strip("-") for n in inputs.split()], outputs.split(), **attributes)


def ints(*values):
    return np.array(values, np.int64)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def axes_from_rank(path):
    nodes = [
        node("Shape", "x", "shape"),
        node("Shape", "shape", "rank"),
        node("Sub", "rank one", "last"),
        node("ReduceSum", "x last", "y", name="sum"),
    ]
    return save(path, nodes, [tensor("x", FLOAT, ["n", 6])], [tensor("y", FLOAT, ["n", 1])], {"one": ints(1)})


def axes_in_a_branch(path):
    def branch(operator):
        nodes = [node("Neg", "one", f"{operator}_axes"), node(operator, f"x {operator}_axes", operator)]
        return helper.make_graph(nodes, operator, [], [tensor(operator, FLOAT, ["n", 1])])

    nodes = [node("If", "flag", "y", then_branch=branch("ReduceMax"), else_branch=branch("ReduceMin"))]
    inputs = [tensor("x", FLOAT, ["n", 6]), tensor("flag", TensorProto.BOOL, [])]
    return save(path, nodes, inputs, [tensor("y", FLOAT, ["n", 1])], {"one": ints(1)}, opset=18)


def constant_nonzero(path):
    nodes = [node("NonZero", "keep", "columns"), node("Gather", "x columns", "y", axis=1)]
    ends = [tensor("x", FLOAT, ["n", 2000])], [tensor("y", FLOAT, ["n", 1, None])]
    return save(path, nodes, *ends, {"keep": np.maximum(noise(2000), 0)})


def image_bytes(path):
    nodes = [
        node("Gather", "x flipped", "rgb", axis=3),
        node("Pad", "rgb pads grey", "padded"),
        node("Transpose", "padded", "planes", perm=[0, 3, 1, 2]),
        node("Cast", "planes", "floats", to=FLOAT),
        node("Mul", "floats half", "dark"),
        node("Cast", "dark", "bytes", to=UINT8),
        node("Transpose", "bytes", "y", perm=[0, 2, 3, 1]),
    ]
    weights = {"flipped": ints(2, 1, 0), "pads": ints(0, 1, 0, 0, 0, 1, 0, 0), "grey": np.uint8(114)}
    ends = [tensor("x", UINT8, ["n", 4, 4, 3])], [tensor("y", UINT8, ["n", 6, 4, 3])]
    return save(path, nodes, *ends, weights | {"half": np.float32(0.5)})


def quantised(path, zero_point=0, width=1040):
    """As ONNX Runtime's quantiser writes a Gemm: its bias is int32, with a scale for each channel."""
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "d"),
        node("DequantizeLinear", "packed scale symmetric", "w"),
        node("DequantizeLinear", "steps scales", "b", axis=0),
        node("Gemm", "d w b", "y"),
    ]
    weights = {
        "scale": np.float32(0.05),
        "zero": np.int8(zero_point),
        "symmetric": np.int8(0),
        "packed": (noise(16, width) * 20).astype(np.int8),
        "steps": (noise(width) * 900).astype(np.int32),
        "scales": np.linspace(1e-3, 2e-3, width, dtype=np.float32),
    }
    return save(path, nodes, [tensor("x", FLOAT, ["n", 16])], [tensor("y", FLOAT, ["n", width])], weights)


def batch_of_one(path, last=None, batch=1):
    """`last` is a node from "h" to "y", which may use the shape "flat"."""
    nodes = [node("MatMul", "x w", "h"), last or node("Relu", "h", "y")]
    ends = [tensor("x", FLOAT, [batch, 4])], [tensor("y", FLOAT, [1, 6])]
    return save(path, nodes, *ends, {"w": noise(4, 6), "flat": ints(1, 6), "first": ints(0)})


def decoder(path, total="total_sequence"):
    nodes = [
        node("Gather", "table input_ids", "new"),
        node("Concat", "past.0.key new", "present.0.key", axis=1),
        node("Cast", "attention_mask", "mask", to=FLOAT),
        node("Einsum", "mask present.0.key", "y", equation="bt,btc->bc"),
    ]
    inputs = [
        tensor("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        tensor("attention_mask", TensorProto.INT64, ["batch", total]),
        tensor("past.0.key", FLOAT, ["batch", "past_sequence", 8]),
    ]
    outputs = [tensor("y", FLOAT, ["batch", 8]), tensor("present.0.key", FLOAT, ["batch", None, 8])]
    return save(path, nodes, inputs, outputs, {"table": noise(20, 8)})


def int4_weights(path):
    packed = noise(64, 32).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    nodes = [
        node("DequantizeLinear", "packed scales", "w", axis=0, block_size=64),
        node("MatMul", "x w", "y"),
    ]
    ends = [tensor("x", TensorProto.FLOAT16, ["n", 64])], [tensor("y", TensorProto.FLOAT16, ["n", 32])]
    return save(path, nodes, *ends, {"packed": packed, "scales": np.ones((1, 32), np.float16)}, opset=21)


def with_metadata(path, **metadata):
    model = onnx.load(path)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_json(folder, **files):
    """Each keyword is the stem of a file."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def seq2seq(folder, vocabulary=40):
    """A small T5, with the files, tensors and axes of `optimum-cli export onnx`. It never ends a text."""
    table, batch, encoded = noise(vocabulary, 8), "batch_size", "encoder_sequence_length"
    ids = tensor("input_ids", TensorProto.INT64, [batch, encoded])
    ends = [ids, tensor("attention_mask", TensorProto.INT64, [batch, encoded])]
    nodes = [
        node("Gather", "table input_ids", "embedded"),
        node("Cast", "attention_mask", "mask", to=FLOAT),
        node("Einsum", "embedded mask", "last_hidden_state", equation="btc,bt->btc"),
    ]
    hidden = tensor("last_hidden_state", FLOAT, [batch, encoded, 8])
    save(folder / "encoder_model.onnx", nodes, ends, [hidden], {"table": table})
    own, cross = "present.0.decoder.key", "present.0.encoder.key"
    for stem, is_step in (("decoder_model", False), ("decoder_with_past_model", True)):
        past = "past_key_values.0.decoder.key"
        source = "past_key_values.0.encoder.key" if is_step else "encoder_hidden_states"
        nodes = [
            node("Gather", "table input_ids", "new"),
            node("Concat", f"{past} new", own, axis=1) if is_step else node("Identity", "new", own),
            node("Identity" if is_step else "Neg", source, cross),
            node("Cast", "encoder_attention_mask", "mask", to=FLOAT),
            node("Einsum", f"{cross} mask", "kept", equation="btc,bt->btc"),
            node("ReduceMean", "kept", "read", axes=[1]),
            node("ReduceSum", f"{own} one", "said"),
            node("Sub", "read said", "context"),
            node("Add", "new context", "state"),
            node("MatMul", "state head", "logits"),
        ]
        inputs = [
            tensor("encoder_attention_mask", TensorProto.INT64, [batch, encoded]),
            tensor("input_ids", TensorProto.INT64, [batch, "decoder_sequence_length"]),
            tensor(source, FLOAT, [batch, encoded, 8]),
            *[tensor(past, FLOAT, [batch, "past_decoder_sequence_length", 8])] * is_step,
        ]
        outputs = [
            tensor("logits", FLOAT, [batch, "1" if is_step else "decoder_sequence_length", vocabulary]),
            *(tensor(name, FLOAT, [batch, None, 8]) for name in ((own,) if is_step else (own, cross))),
        ]
        save(
            folder / f"{stem}.onnx", nodes, inputs, outputs, {"table": table, "head": table.T, "one": ints(1)}
        )
    (folder / "decoder_model_merged.onnx").write_text("never read")
    config = {"n_positions": 48, "vocab_size": vocabulary, "decoder_start_token_id": 0, "eos_token_id": -1}
    return write_json(folder, config=config, tokenizer={}, tokenizer_config={"model_max_length": int(1e30)})


def bare_squeeze(path, opset=13):
    nodes = [node("MatMul", "x w", "score"), node("Squeeze", "score", "s"), node("Sigmoid", "s", "y")]
    ends = [tensor("x", FLOAT, ["batch", 16])], [tensor("y", FLOAT, ["batch"])]
    return save(path, nodes, *ends, {"w": noise(16, 1) / 4}, opset=opset)


def flatten_as_reshape(path):
    nodes = [node("Relu", "x", "r"), node("Reshape", "r flat", "f", allowzero=1), node("Gemm", "f w", "y")]
    ends = [tensor("x", FLOAT, [1, 4, 4, 4])], [tensor("y", FLOAT, [1, 10])]
    return save(path, nodes, *ends, {"flat": ints(1, 64), "w": noise(64, 10) / 8})
