"""Making a fixed batch size dynamic."""

from collections.abc import Collection

import onnx

from farm.graph.walk import all_graphs


def open_batch(model: onnx.ModelProto, inputs: Collection[str]) -> None:
    """Clear axis 0 of these inputs, and every declared size that may have followed from it."""
    for value in model.graph.input:
        if value.name in inputs:
            value.type.tensor_type.shape.dim[0].Clear()
    for index, graph in enumerate(all_graphs(model)):
        for value in (*(graph.input if index else ()), *graph.output, *graph.value_info):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_value")
