"""Loading plugin libraries, for builds and engines alike. Standard library only, for the builder process."""

import ctypes
import hashlib
from pathlib import Path

from farm.errors import GpuError
from farm.system.tensorrt_version import import_runtime

# By runtime and file name: the hash of the library that is loaded, and whether it lists its plugins.
_loaded: dict[tuple[str, str], tuple[bytes, bool]] = {}


def load_plugin(runtime: str, path: Path) -> bool:
    """Register a library's plugins. True if it lists them for TensorRT, False if it registers them itself."""
    try:
        digest = hashlib.sha256(path.read_bytes()).digest()
        if (runtime, path.name) not in _loaded:
            _loaded[runtime, path.name] = digest, _register(runtime, path)
    except OSError as error:
        raise GpuError(f"The plugin {path.name} cannot be loaded: {error}") from error
    first, listed = _loaded[runtime, path.name]
    if digest != first:
        raise GpuError(
            f"The plugin {path.name} cannot be loaded: this process has another build of it, which TensorRT "
            "would go on using. Restart the process. If the two are different libraries, rename one."
        )
    return listed


def _register(runtime: str, path: Path) -> bool:
    library = ctypes.CDLL(str(path))
    listed = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if listed:
        import_runtime(runtime).get_plugin_registry().load_library(str(path))
    return listed
