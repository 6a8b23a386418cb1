"""Whether a graph's rows can be batched and taken apart again, as an inference server does."""

from farm.graph.info import GraphInfo, names_batch
from farm.planner.profiles import ResolvedProfiles

_SHORT_FOR_BATCH = ("n", "b", "bs", "bsz")


def has_batch_axis(info: GraphInfo, shapes: ResolvedProfiles) -> bool:
    """True only if every input and output leads with one dimension, named as a batch and used nowhere else.

    Tokens, frames or points may lead every tensor too. A server that joined those would mix its requests.
    """
    dimensions = [tensor.shape or (None,) for tensor in (*info.inputs, *info.outputs)]
    batch = dimensions[0][0]
    named = (names_batch(batch) or str(batch).lower() in _SHORT_FOR_BATCH) and batch not in shapes.unname_dims
    return named and all(first == batch and batch not in rest for first, *rest in dimensions)
