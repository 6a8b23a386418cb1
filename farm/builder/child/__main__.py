"""The builder process, started by its path in any interpreter: `gpus`, `describe RUNTIME` or `serve`.

It loads the `farm` package that it lies in without putting that package's neighbours on the path,
where they would hide the toolchain's own TensorRT.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    # A toolchain's Python is not ours to choose, and an older one cannot even import the rest.
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit(f"it has Python {sys.version_info[0]}.{sys.version_info[1]}, and farm needs 3.10 or newer")
    here = Path(__file__).absolute().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.resolve()]
    spec = importlib.util.spec_from_file_location("farm", here.parent.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["farm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["farm"])

    from farm.builder.child.serve import main

    main(sys.argv[1:])
