"""The caller's selection options, as typed, made into a `EngineQuery`."""

from collections.abc import Iterable

from farm.compat.device import Device, DeviceLike, Runtimes, read_device, read_runtimes
from farm.compat.precisions import clean_precision
from farm.deploy.choose import DEFAULT_VARIANT, EngineQuery
from farm.errors import BadInput
from farm.records import Level
from farm.util.progress import Progress
from farm.util.text import split_list

_LEVELS: dict[str, Level] = {"loaded": "loaded", "compared": "compared"}


def find_device(device: DeviceLike | None, runtime: Runtimes | None, gpu: int, progress: Progress) -> Device:
    """The device that was described, else this machine. `runtime` takes the place of its runtimes."""
    runtimes = read_runtimes(runtime)
    if device is None:
        from farm.system.probe import probe_device

        return probe_device(gpu, runtimes, progress)
    described = read_device(device)
    return described.model_copy(update={"runtimes": runtimes}) if runtimes else described


def read_query(
    *,
    precision: str | Iterable[str] | None,
    variant: str | None,
    batch_size: int | None,
    allow_host_code: bool,
    require_check: str | None,
) -> EngineQuery:
    """All that is wanted of an engine, whatever the device."""
    if batch_size is not None and batch_size < 1:
        raise BadInput(f"--batch-size is {batch_size}. Give 1 or more.")
    level = _LEVELS.get((require_check or "").strip().lower())
    if require_check and level is None:
        raise BadInput(f'--require-check is "{require_check}". Give loaded or compared.')
    return EngineQuery(
        precisions=tuple(dict.fromkeys(map(clean_precision, split_list(precision)))),
        variants=_variants(variant),
        batch_size=batch_size,
        allow_host_code=allow_host_code,
        require_check=level,
    )


def _variants(typed: str | None) -> tuple[str, ...]:
    """The word for the job file's shapes also reaches a variant that was given that name."""
    names = [(name, "") if name == DEFAULT_VARIANT else (name,) for name in split_list(typed)]
    return tuple(name for each in names for name in each) or ("",)
