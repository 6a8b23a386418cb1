"""The values of a job file's `builder` that go to Polygraphy as they are: flags, variables and plugins."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated

from pydantic import TypeAdapter, ValidationError, WithJsonSchema

from farm.config import fields
from farm.config.fields import WORD, WORDS
from farm.errors import BadInput

# By the reason against them, with the way out. Anything else is the user's own affair.
REFUSED_FLAGS = {
    "changes where the engine loads. Use the target's keys": """
        --version-compatible --hardware-compatibility-level --runtime-platform --use-gpu
        --compute-capabilities""",
    "makes an engine that would not load where its entry says": """
        --exclude-lean-runtime --strip-plan --engine-capability --trt-safety-restricted --use-dla
        --allow-gpu-fallback --plugin-instancenorm""",
    "changes the precision that the engine is labelled with. Use precision, or builder.strongly_typed": """
        --fp16 --bf16 --fp8 --int8 --fp-to-fp16 --strongly-typed""",
    "changes the shapes that the entry records. Use dims, shapes or profiles": """
        --trt-min-shapes --trt-opt-shapes --trt-max-shapes --input-shapes --inputs""",
    "changes the inputs or outputs that the entry records. Use io_precision, or change the graph": """
        --trt-outputs --trt-exclude-outputs --trt-outputs-by-type --onnx-outputs --onnx-exclude-outputs
        --onnx-outputs-by-type --tensor-dtypes --tensor-datatypes --all-tensor-dtypes --all-tensor-datatypes
        --tensor-formats --all-tensor-formats --shape-inference --do-shape-inference""",
    "would not ship the library. Use builder.plugins": "--plugins",
    "reads a file that is neither in the build key nor on the builder": """
        --trt-config-script --trt-config-postprocess-script --trt-cpps --trt-network-postprocess-script
        --trt-npps --load-tactics --load-tactic-replay --calibration-cache --load-inputs --load-input-data
        --data-loader-script --external-data-dir --load-external-data --ext --ignore-external-data""",
    "is for farm to set": """
        --output --convert-to --model-type --load-timing-cache --save-timing-cache --help --quiet --silent
        --verbosity --log-file --log-format""",
}
_REFUSED_VARIABLES = {
    "chooses the toolchain, which the engine is labelled with. Use FARM_TOOLCHAINS or an image": r"""
        PATH | PYTHONPATH | PYTHONHOME | LD_LIBRARY_PATH | LD_PRELOAD | POLYGRAPHY_USE_TENSORRT_RTX
        | POLYGRAPHY_AUTOINSTALL_DEPS | PYTHONUSERBASE | PYTHONNOUSERSITE | PYTHONPLATLIBDIR | HOME""",
    "changes the GPU, which the engine is labelled with. Use the target's keys": r"""
        (CUDA|NVIDIA)_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | CUDA_MPS_\w+""",
    "would have to be the same wherever the engine runs. Use builder.tf32": "NVIDIA_TF32_OVERRIDE",
}
_TEXTS = TypeAdapter(fields.Texts)


def _extra_args(value: object) -> tuple[str, ...]:
    """An item may hold several words, split as a shell would."""
    items = fields.as_list(value)
    if not all(isinstance(item, str | int | float) for item in items):
        raise BadInput('expected a list of words, like [--sparse-weights, --max-aux-streams, "2"].')
    try:
        words = tuple(word for item in items for word in shlex.split(str(item)))
    except ValueError as error:
        raise BadInput(f"cannot be split into words: {error}.") from None
    if words and not words[0].startswith("-"):
        raise BadInput(f'"{words[0]}" is no flag. Begin with one, like --sparse-weights.')
    for word in words:
        flag = word.partition("=")[0]
        if "\0" in word or (re.match(r"-([^-\d]|-$)", flag) and not re.fullmatch(r"-v+", flag)):
            raise BadInput(f"{flag!r} cannot be passed on. Write each flag in full, like --sparse-weights.")
        for reason, flags in REFUSED_FLAGS.items() if flag.startswith("--") else ():
            # Polygraphy takes any unambiguous beginning of a flag.
            if meant := [refused for refused in flags.split() if refused.startswith(flag)]:
                raise BadInput(f"{min(meant, key=len)} {reason}.")
    return words


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise BadInput("expected names with values, like {CUDA_MODULE_LOADING: EAGER}.")
    for name, text in value.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            # The rest is not shown, since in NAME=VALUE it may be a secret.
            start = re.sub(r"(?s)(\W).+", r"\1...", str(name), count=1)
            raise BadInput(f'"{start}" cannot be the name of a variable. Write each as  NAME: VALUE')
        if not isinstance(text, str | int | float) or not str(text).isprintable():
            raise BadInput(f"{name} needs one line of text as its value.")
        for reason, pattern in _REFUSED_VARIABLES.items():
            if re.fullmatch(pattern, name, re.VERBOSE):
                raise BadInput(f"{name} {reason}.")
    return {name: str(text) for name, text in value.items()}


def _plugins(value: object) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
    try:
        if not isinstance(value, Mapping):
            return _TEXTS.validate_python(value)
        return {fields.clean_name(name): _TEXTS.validate_python(each or ()) for name, each in value.items()}
    except ValidationError:
        raise BadInput("expected a list of libraries, or such a list for each target.") from None


ExtraArgs = Annotated[tuple[str, ...], fields.cleaned(_extra_args), WithJsonSchema(WORDS)]
Env = Annotated[
    dict[str, str], fields.cleaned(_env), WithJsonSchema({"type": "object", "additionalProperties": WORD})
]
Plugins = Annotated[
    tuple[str, ...] | dict[str, tuple[str, ...]],
    fields.cleaned(_plugins),
    WithJsonSchema({"anyOf": [WORDS, {"type": "object", "additionalProperties": WORDS}]}),
]
