"""trt-farm: build TensorRT engines on Ray, publish them to a store, pull the one that fits.

Every name is imported on first use, so that a deploy host pays only for what it calls and the
builder process can load this package with nothing else installed.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_EXPORTS = {
    "farm.api.channel": ("ls", "logs", "rm"),
    "farm.api.device": ("device", "coverage"),
    "farm.api.doctor": ("doctor",),
    "farm.api.import_engine": ("import_engine",),
    "farm.api.load": ("load",),
    "farm.api.pull": ("pull",),
    "farm.api.jobs": ("init", "inspect", "models", "schema", "get_config"),
    "farm.api.release": ("promote", "rollback", "history", "diff", "keygen"),
    "farm.api.report": ("report",),
    "farm.api.submit": ("plan", "submit", "build"),
    "farm.api.verify": ("verify",),
    "farm.api.detached": ("status",),
    "farm.api.maintenance": ("fsck", "gc", "pin", "mirror"),
    "farm.compat.device": ("Device",),
    "farm.errors": ("FarmError", "BadInput", "NoEngineFits", "IntegrityError", "StoreUnavailable"),
    "farm.records": ("Entry",),
    "farm.runtime.engine": ("Engine",),
    "farm.runtime.scratch": ("Scratch",),
    "farm.config.models": ("ModelConfig", "TargetConfig", "BuilderConfig", "VerifyConfig", "ShapeOptions"),
    "farm.config.registry": ("register",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
