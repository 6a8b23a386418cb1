"""Giving a Squeeze its axes. Without them its rank depends on sizes, and TensorRT needs one rank."""

import onnx_ir as ir

from farm.graph.info import SIZE_OF_ONE, SQUEEZE_REPAIR
from farm.graph.operators import NodeRefusal
from farm.graph.passes.edit import Editor, constant, operator, subgraphs
from farm.graph.passes.inference import Inferred


def _is_bare(node: ir.Node) -> bool:
    return operator(node) == "Squeeze" and not any(node.inputs[1:]) and "axes" not in node.attributes


def _guarded(node: ir.Node) -> tuple[ir.Value, int] | None:
    """The input and axis of TorchScript's `squeeze(axis)`: an If that squeezes only where the size is 1."""
    branches = [[each for each in graph if operator(each) != "Constant"] for graph in subgraphs(node)]
    steps = {operator(each[0]): each[0] for each in branches if len(each) == 1}
    if operator(node) != "If" or steps.keys() != {"Squeeze", "Identity"} or _is_bare(steps["Squeeze"]):
        return None
    source, *given = steps["Squeeze"].inputs
    stored = constant(given[0]) if given and given[0] else None
    axes = steps["Squeeze"].attributes.get_ints("axes", ()) if stored is None else stored.numpy().reshape(-1)
    is_choice = source is steps["Identity"].inputs[0] and len(axes) == len(node.outputs) == 1
    return (source, int(axes[0])) if source and is_choice else None


def refusal(node: ir.Node, model: ir.Model, known: Inferred) -> NodeRefusal | None:
    """An unknown size may be one that TensorRT knows to be 1, so only the inputs' count as dynamic."""
    if not (guarded := _guarded(node)) and not _is_bare(node):
        return None
    sizes = (size for value in model.graph.inputs for size in known.shape(value) or ())
    dynamic = {size for size in sizes if not isinstance(size, int)}
    names, shape = dynamic - {None}, known.shape(guarded[0] if guarded else node.inputs[0])
    if not shape or not dynamic or all(isinstance(size, int) for size in shape):
        return None
    if guarded:
        cause = "It squeezes a dynamic axis only where that is 1, and TensorRT needs one rank."
        return NodeRefusal(cause, repair=SQUEEZE_REPAIR) if shape[guarded[1]] in names else None
    cause = "It names no axes, which TensorRT refuses where a dynamic size can be 1."
    is_exposed = 1 in shape or not names.isdisjoint(shape)
    return NodeRefusal(cause, repair=SQUEEZE_REPAIR, when=SIZE_OF_ONE) if is_exposed else None


def name_squeeze_axes(model: ir.Model) -> bool:
    """Squeeze the axes that are always 1, and keep the dynamic ones. Returns whether any node changed."""
    known, editor = Inferred(model), Editor(model)
    nodes = [node for node in model.graph.all_nodes() if refusal(node, model, known)]
    for node in nodes:
        if guarded := _guarded(node):
            node.attributes.clear()
            node.replace_input_with(0, guarded[0])
        shape = () if guarded else known.shape(node.inputs[0])
        axes = [axis for axis, size in enumerate(shape or ()) if size == 1]
        node.resize_inputs(1)
        if not node.outputs[0].is_graph_output():
            node.outputs[0].shape = None
        if not axes:
            node.op_type = "Identity"
        elif model.opset_imports[""] < 13:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes)
        else:
            node.resize_inputs(2)
            node.replace_input_with(1, editor.ints(node, *axes))
    return bool(nodes)
