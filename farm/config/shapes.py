"""Shape options from the command line, and the ranges that a model asks for under them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from farm.config.fields import clean_dim
from farm.config.models import ModelConfig, ProfileConfig, ShapeOptions
from farm.config.registry import describe_failure
from farm.errors import BadInput, errors_at
from farm.util.hashing import hash_bytes
from farm.util.text import suggest

Assignments = Mapping[str, object] | Iterable[str] | None


def _pairs(option: str, given: Assignments) -> Mapping[str, object]:
    if isinstance(given, Mapping):
        return given
    pairs: dict[str, object] = {}
    for text in [given] if isinstance(given, str) else given or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or name in pairs:
            raise BadInput(f'{option} "{text}": give each name once, as NAME=VALUE.')
        pairs[name] = value
    return pairs


def shape_options(
    batch_size: int | None = None,
    static_batch: bool | None = None,
    static_shape: bool | None = None,
    settings: Assignments = None,
    dims: Assignments = None,
) -> ShapeOptions:
    if batch_size is not None and batch_size < 1:
        raise BadInput(f"--batch-size {batch_size}: must be 1 or more.")
    numbers, ranges = {}, {}
    for name, value in _pairs("--set", settings).items():
        if not re.fullmatch(r"-?\d{1,12}", str(value)):
            raise BadInput(f"--set {name}={value}: the value must be a whole number.")
        numbers[name] = int(str(value))
    for name, value in _pairs("--dim", dims).items():
        with errors_at(f"--dim {name}"):
            ranges[name] = clean_dim(value)
    return ShapeOptions(batch_size, static_batch, static_shape, numbers, ranges)


def require_known_settings(models: Iterable[ModelConfig], options: ShapeOptions) -> None:
    known = {name for model in models for name in model.settings}
    for name in options.settings.keys() - known:
        advice = suggest(name, known) if known else "For a dimension of a graph, use --dim."
        raise BadInput(f'--set {name}: no selected model has a setting "{name}". {advice}')


def asked_profiles(model: ModelConfig, options: ShapeOptions) -> tuple[ProfileConfig, ...]:
    if model.compute is None:
        return model.profiles or (model,)
    settings = {name: options.settings.get(name, default) for name, default in model.settings.items()}
    try:
        shapes = dict(model.compute(replace(options, settings=settings)))
        return (ProfileConfig(dims=model.dims, shapes=model.shapes | shapes, values=model.values),)
    except BadInput as error:
        raise BadInput(f"{model.subject}: {error}") from None
    except Exception as error:
        raise BadInput(describe_failure(error, model.place.rpartition(":")[0])) from error


def variant_name(options: ShapeOptions) -> str:
    """The same options always give the same name, like `batch4-height768`."""
    words = [f"batch{options.batch_size}"] if options.batch_size else []
    for static, what in ((options.static_batch, "batch"), (options.static_shape, "shape")):
        if static is not None:
            words.append(f"{'static' if static else 'dynamic'}-{what}")
    words += [f"{name}{value}" for name, value in sorted(options.settings.items())]
    for name, sizes in sorted(options.dims.items()):
        words.append(f"{name}={sizes}" if isinstance(sizes, str) else f"{name}{'_'.join(map(str, sizes))}")
    name = "-".join(words)
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
    return name if safe == name else f"{safe}-{hash_bytes(name.encode())[:8]}"
