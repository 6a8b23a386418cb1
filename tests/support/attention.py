"""Graphs of one Attention node, in each of the forms that its schema allows."""

import onnx
from onnx import TensorProto, helper

from tests.support.exports import node
from tests.support.graphs import FLOAT, save, tensor

DIMS = {"batch": [1, 2, 4], "seq": [1, 8, 16], "past": [0, 8, 16]}


def attention(path, *, dtype=FLOAT, sizes=(16, 16), kv_heads=4, extras="", opset=23, **attributes):
    """`extras` has any of the words flat, mask, cache, lengths, scores, if and function."""
    extras = extras.split()

    def heads(name, count, size, length="seq"):
        is_flat = "flat" in extras and length == "seq"
        return tensor(
            name, dtype, ["batch", length, count * size] if is_flat else ["batch", count, length, size]
        )

    inputs = [heads("q", 4, sizes[0]), heads("k", kv_heads, sizes[0]), heads("v", kv_heads, sizes[1])]
    outputs = [heads("y", 4, sizes[1])]
    if "flat" in extras:
        attributes |= {"q_num_heads": 4, "kv_num_heads": kv_heads}
    if "mask" in extras:
        keys = "past + seq" if "cache" in extras else "seq"
        inputs.append(tensor("mask", TensorProto.BOOL, ["batch", 1, "seq", keys]))
    if "cache" in extras:
        inputs += [heads(f"past_{name}", kv_heads, 16, "past") for name in "kv"]
        outputs += [heads(f"new_{name}", kv_heads, 16, "past + seq") for name in "kv"]
    if "lengths" in extras:
        inputs.append(tensor("lengths", TensorProto.INT64, ["batch"]))
    if "scores" in extras:
        outputs.append(tensor("scores", dtype, [None] * 4))

    def given(names, values):
        present = {value.name for value in values}
        return " ".join(name if name in present else "" for name in names.split()).rstrip().split(" ")

    operands, results = (
        given("q k v mask past_k past_v lengths", inputs),
        given("y new_k new_v scores", outputs),
    )
    nodes, functions = [helper.make_node("Attention", operands, results, "attn", **attributes)], []
    if "if" in extras:
        nodes[0].output[0] = "attended"
        then = helper.make_graph(nodes, "then", [], [heads("attended", 4, 16)])
        otherwise = helper.make_graph([node("Neg", "q", "other")], "else", [], [heads("other", 4, 16)])
        nodes = [node("If", "flag", "y", then_branch=then, else_branch=otherwise)]
        inputs.append(tensor("flag", TensorProto.BOOL, [1]))
    if "function" in extras:
        opsets = [helper.make_opsetid("", opset)]
        functions = [helper.make_function("local", "Block", operands, results, nodes, opsets)]
        nodes = [helper.make_node("Block", operands, results, domain="local")]
    model = onnx.load(save(path, nodes, inputs, outputs, {}, opset=opset))
    model.functions.extend(functions)
    model.opset_import.extend(helper.make_opsetid(each.domain, 1) for each in functions)
    onnx.save(model, path)
    return path
