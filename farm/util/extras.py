"""The install line for a missing optional package."""

from importlib.util import find_spec

from farm.errors import BadInput

_PACKAGES = {"cuda": "cuda-bindings"}


def require(extra: str, *modules: str) -> None:
    """Refuse, with the way to install them, unless all of `modules` can be imported."""
    if missing := [_PACKAGES.get(module, module) for module in modules if find_spec(module) is None]:
        raise BadInput(
            f"This needs {', '.join(missing)}, which the base install leaves out.\n"
            f"Install the extra, from where you installed trt-farm:  pip install 'trt-farm[{extra}]'"
        )
