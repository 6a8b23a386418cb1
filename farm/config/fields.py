"""The value types of job files, each accepting the ways in which people write it."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from farm.compat.gpus import clean_cc
from farm.compat.precisions import clean_precision
from farm.compat.versions import clean_arch, clean_os, clean_runtime, clean_version
from farm.config.formulas import parse_formula
from farm.errors import BadInput
from farm.util.text import parse_size, split_list, suggest

TACTIC_SOURCES = ("cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions")
_MAX_SIZE = 2**31 - 1


def cleaned(clean: Callable[[Any], Any]) -> BeforeValidator:
    """A validator whose `BadInput` pydantic reports with the place of the value."""

    def validate(value: Any) -> Any:
        try:
            return clean(value)
        except BadInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def _share(value: object) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(%?)", str(value).strip())
    if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) <= 1:
        raise BadInput(f"{value} is not a share above 0 and up to 1. Write it like 0.99 or 99%.")
    return round(share, 12)


def _text(value: object) -> str:
    if not isinstance(value, str | int | float | os.PathLike) or not str(value).strip():
        raise BadInput("expected one word or name here.")
    return str(value).strip()


def as_list(value: object) -> list[Any]:
    """One value may stand for a list of it."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _each(clean: Callable[[str], Any], *, commas: bool = True) -> BeforeValidator:
    """One value or a list of them, in order and without repeats."""

    def clean_all(value: object) -> tuple[Any, ...]:
        items = [_text(item) for item in as_list(value)]
        return tuple(dict.fromkeys(map(clean, split_list(items) if commas else items)))

    return cleaned(clean_all)


def clean_name(value: object) -> str:
    """Names become folders and appear in comma-separated options and globs."""
    name = _text(value)
    if name == "all" or not re.fullmatch(r"[A-Za-z0-9_]([A-Za-z0-9._-]{0,98}[A-Za-z0-9_])?", name):
        raise BadInput(f'"{name}" cannot be a name. Use up to 100 letters, digits, ".", "_" and "-".')
    return name


def _integers(value: object) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        items = [str(item) for item in value]
        value = items[0] if len(items) == 1 else value
    if not isinstance(value, list | tuple):
        items = re.split(r"\s*[x\u00d7,]\s*|\s+", _text(value).strip("[]() ").lower())
    if not all(re.fullmatch(r"[+-]?\d[\d_]{0,18}(\.0*)?", item) for item in items):
        raise BadInput(f"{', '.join(items)} is not a list of whole numbers, like [1, 3, 224, 224].")
    return tuple(int(item.partition(".")[0].replace("_", "")) for item in items)


def _sizes(value: object) -> tuple[int, ...]:
    sizes = _integers(value)
    if not all(0 <= size <= _MAX_SIZE for size in sizes):
        raise BadInput(f"{list(sizes)} must hold real sizes, from 0 to {_MAX_SIZE}. Give a range for -1.")
    return sizes


def _three(value: object, read: Callable[[object], tuple[int, ...]]) -> list[tuple[int, ...]]:
    """min, opt and max, from a mapping of them, a list of three lists, or one for all."""
    if isinstance(value, dict):
        for key in value.keys() - {"min", "opt", "max"}:
            raise BadInput(f'unknown key "{key}". {suggest(str(key), ("min", "opt", "max"))}')
        if len(value) < 3:
            raise BadInput("a range needs all of min, opt and max.")
        return [read(value[key]) for key in ("min", "opt", "max")]
    if isinstance(value, list | tuple) and len(value) == 3:
        shapes = all(isinstance(item, list | tuple) or "x" in str(item) for item in value)
        if shapes:
            return [read(item) for item in value]
    return [read(value)] * 3


def clean_dim(value: object) -> tuple[int, int, int] | str:
    """[min, opt, max], or the text of a formula."""
    if isinstance(value, str) and parse_formula(value):
        return value.strip()
    if isinstance(value, str) and re.match(r"[\W\d]*[a-wyz_]", value, re.IGNORECASE):
        raise BadInput(
            f'"{value}" is neither sizes, like [1, 8, 16], nor a formula, like 2*batch or past + 1.'
        )
    sizes = sum(_three(value, _sizes), ()) if isinstance(value, dict) else _sizes(value)
    if len(sizes) not in (1, 3):
        raise BadInput(f"{list(sizes)} is neither one size nor [min, opt, max].")
    least, best, most = sizes * (3 // len(sizes))
    return least, best, most


def _named_shapes(value: object) -> dict[str, str] | None:
    """The shapes of trtexec's "x:1x3x4x4,'y:0':1x8", also from a list. None for anything else."""
    items = as_list(value)
    if not items or not all(isinstance(item, str) and ":" in item for item in items):
        return None
    pairs = [
        part.rpartition(":") for item in items for part in re.split(r"[,\s]+(?=[^,\s]*:)", str(item).strip())
    ]
    shapes = {name.strip("'\""): shape for name, _, shape in pairs}
    if len(shapes) < len(pairs):
        raise BadInput("an input is given twice. Keep one.")
    return shapes


def _without_name(name: str, value: object) -> object:
    """A shape or range of input `name`, in which trtexec's spelling may repeat that name."""
    if isinstance(value, dict):
        return {key: _without_name(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_name(name, item) for item in value]
    if (named := _named_shapes(value)) and list(named) != [name]:
        raise BadInput(f'"{value}" stands under input "{name}", and names another. Write the shape alone.')
    return named[name] if named else value


def _by_input(value: object) -> object:
    """Ranges by input name, from any place in which people paste trtexec's shapes."""
    if isinstance(value, dict) and value and all(item is None for item in value.values()):
        value = _named_shapes(list(value)) or value  # to YAML, {x:1x3} is a key with no value
    if not isinstance(value, dict):
        return _named_shapes(value) or value
    bounds = {re.sub(r"^-*|Shapes$", "", str(key)): _named_shapes(item) or {} for key, item in value.items()}
    if bounds.keys() <= {"min", "opt", "max"} and all(bounds.values()):
        names = dict.fromkeys(name for shapes in bounds.values() for name in shapes)
        return {
            name: {key: shapes[name] for key, shapes in bounds.items() if name in shapes} for name in names
        }
    return {name: _without_name(name, item) for name, item in value.items()}


def _hot_shapes(value: object) -> list[dict[str, tuple[int, ...]]]:
    shapes = []
    for item in as_list(value):
        named = _by_input(item)
        if not isinstance(named, dict) or not named:
            raise BadInput("give each hot shape by dimension or input, like {batch: 1} or {x: [1, 3, 8, 8]}.")
        shapes.append({str(name): _integers(sizes) for name, sizes in named.items()})
    return shapes


def _float_precision(value: object) -> str:
    if (precision := clean_precision(_text(value))) not in ("fp32", "fp16", "bf16"):
        raise BadInput(f"an input or output can be fp32, fp16 or bf16, not {precision}.")
    return precision


def _version(value: object) -> tuple[str, ...]:
    items = as_list(value)
    if any(isinstance(item, float) for item in items):
        raise BadInput("write a version as text: as a number, 10.10 is 10.1.")
    return tuple(dict.fromkeys(clean_version(item) for item in split_list(map(_text, items))))


def _ccs(value: object) -> tuple[str, ...]:
    items = [_text(item) for item in as_list(value)]
    # A lone "8,9" has a decimal comma; "8.6, 8.9" is a list.
    words = [
        word for item in items for word in ([item] if re.fullmatch(r"\d+,\d", item) else split_list(item))
    ]
    return tuple(dict.fromkeys(map(clean_cc, words)))


def _tactic_source(text: str) -> str:
    name = text.lower().replace("-", "_")
    if name not in TACTIC_SOURCES:
        raise BadInput(f'unknown tactic source "{text}". {suggest(name, TACTIC_SOURCES)}')
    return name


def _memory(value: object) -> int:
    """trtexec counts in MiB, so a small bare number is a slip."""
    size = parse_size(_text(value))
    if 0 < size < 1 << 20:
        raise BadInput(f'"{value}" is only {size} bytes. Give a unit, like 4096MiB or 12GiB.')
    return size


def _schema(*kinds: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(kinds)})


WORD = {"type": ["string", "number"]}
_LIST = {"type": "array", "items": WORD}
WORDS = {"anyOf": [WORD, _LIST]}
_RANGE = {
    "type": "object",
    "properties": dict.fromkeys(("min", "opt", "max"), WORDS),
    "required": ["min", "opt", "max"],
    "additionalProperties": False,
}
_SOME = WithJsonSchema(WORDS)
_RANGED = _schema(WORD, {"type": "array"}, _RANGE)

Span = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]

Name = Annotated[str, cleaned(clean_name)]
Share = Annotated[float, cleaned(_share), _schema({"type": ["number", "string"]})]
Text = Annotated[str, cleaned(_text), _schema(WORD)]
Texts = Annotated[tuple[str, ...], _each(str, commas=False), _SOME]
Names = Annotated[tuple[str, ...], _each(clean_name), _SOME]
Precisions = Annotated[tuple[str, ...], _each(clean_precision), _SOME]
TacticSources = Annotated[tuple[str, ...], _each(_tactic_source), _SOME]
Versions = Annotated[tuple[str, ...], cleaned(_version), _SOME]
Ccs = Annotated[tuple[str, ...], cleaned(_ccs), _SOME]
Runtime = Annotated[str, cleaned(lambda value: clean_runtime(_text(value)))]
System = Annotated[str, cleaned(lambda value: clean_os(_text(value)))]
Architecture = Annotated[str, cleaned(lambda value: clean_arch(_text(value)))]
Bytes = Annotated[int, cleaned(_memory), _schema(WORD)]
FloatPrecision = Annotated[str, cleaned(_float_precision)]
Dim = Annotated[tuple[int, int, int] | str, cleaned(clean_dim), _schema(WORD, _LIST, _RANGE)]
Shapes = Annotated[Span, cleaned(lambda value: _three(value, _sizes)), _RANGED]
Values = Annotated[Span, cleaned(lambda value: _three(value, _integers)), _RANGED]
_BY_INPUT = _schema({"type": "object", "additionalProperties": _RANGED.json_schema}, WORD, _LIST)
_HOT = {"type": "object", "additionalProperties": WORDS}
HotShapes = Annotated[
    tuple[dict[str, tuple[int, ...]], ...],
    cleaned(_hot_shapes),
    _schema(_HOT, WORD, {"type": "array", "items": {"anyOf": [_HOT, WORD]}}),
]
ShapesByInput = Annotated[dict[str, Shapes], cleaned(_by_input), _BY_INPUT]
ValuesByInput = Annotated[dict[str, Values], cleaned(_by_input), _BY_INPUT]
