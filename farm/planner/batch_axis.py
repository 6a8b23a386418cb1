"""Whether a graph's rows can be batched and taken apart again, as an inference server does."""

from farm.graph.info import GraphInfo
from farm.planner.profiles import ResolvedProfiles, is_named


def has_batch_axis(info: GraphInfo, shapes: ResolvedProfiles) -> bool:
    """True only if every input and output leads with one named dimension, which stands nowhere else."""
    dimensions = [tensor.shape or (None,) for tensor in (*info.inputs, *info.outputs)]
    batch = dimensions[0][0]
    trusted = is_named(batch) and batch not in shapes.unname_dims
    return trusted and all(first == batch and batch not in rest for first, *rest in dimensions)
