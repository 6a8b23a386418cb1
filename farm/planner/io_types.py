"""From the patterns of `io_precision` to the inputs and outputs whose type changes."""

from fnmatch import fnmatchcase

from farm.config.models import ModelConfig
from farm.errors import BadInput
from farm.graph.info import GraphInfo
from farm.util.text import suggest

_PRECISIONS = {"float32": "fp32", "float64": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def io_types(model: ModelConfig, info: GraphInfo) -> tuple[tuple[str, str], ...]:
    """A name beats a pattern, and a later pattern an earlier one. Patterns pass over integers."""
    tensors = {tensor.name: _PRECISIONS.get(tensor.dtype) for tensor in (*info.inputs, *info.outputs)}
    asked: dict[str, str] = {}
    for pattern, precision in sorted(model.io_precision.items(), key=lambda item: item[0] in tensors):
        names = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not (floats := [name for name in names if tensors[name]]):
            advice = "Only floats can change their type." if names else suggest(pattern, tensors)
            raise BadInput(
                f'{model.subject}: io_precision "{pattern}" matches no float input or output. {advice}'
            )
        asked |= dict.fromkeys(floats, precision)
    return tuple(sorted((name, precision) for name, precision in asked.items() if precision != tensors[name]))
