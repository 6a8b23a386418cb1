"""Loading plugin libraries into a process, from which none can be unloaded."""

import shutil
from pathlib import Path

import pytest

from farm.errors import GpuError
from farm.system.plugins import load_plugin
from tests.support.plugins import compile_plugin


@pytest.mark.parametrize("folder", ["old", "new"], ids=["in its place", "elsewhere"])
def test_another_build_of_a_loaded_library_is_refused(folder, tmp_path):
    """TensorRT would go on with the plugins of the first."""
    for name in ("old", "new", "copy"):
        Path(name).mkdir()
    old, new, copy = (tmp_path / name / f"lib{tmp_path.name}.so" for name in ("old", folder, "copy"))
    compile_plugin(old, lists_creators=False)
    shutil.copy(old, copy)
    assert load_plugin("tensorrt-rtx", old) is load_plugin("tensorrt-rtx", copy) is False
    new.unlink(missing_ok=True)
    mark = compile_plugin(new)
    mark.unlink(missing_ok=True)
    with pytest.raises(GpuError, match=rf"{new.name} .* another build.* Restart"):
        load_plugin("tensorrt-rtx", new)
    assert not mark.exists()
