"""Every call, argument, enum and callback of ours, against the real bindings of classic TensorRT.

The bindings are imported beside empty libraries, and the stand-in does the work behind them.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.plugins import compile_plugin
from tests.support.toolchains import ROOT, STANDIN, tool

pytestmark = pytest.mark.xdist_group("bindings")

BINDINGS = {"8.6.1.0": "8", "10.3.0.0": "10.3", "10.16.1.11": "10", "11.4.0.106": "11"}
OLDER = {
    "10.3.0.0": ["8.6.1.0"],
    "10.16.1.11": ["8.6.1.0", "10.3.0.0"],
    "11.4.0.106": ["10.3.0.0", "10.16.1.11"],
}
LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvinfer_lean", "nvonnxparser", "nvparsers")
SYMBOLS = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getNvOnnxParserVersion
    getBuilderPluginRegistry getPluginRegistry initLibNvInferPlugins
    _ZN11nvuffparser15createUffParserEv _ZN11nvuffparser8FieldMapC1EPKcPKvNS_9FieldTypeEi
    _ZN14nvcaffeparser117createCaffeParserEv _ZN14nvcaffeparser123shutdownProtobufLibraryEv
"""


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bindings")
    source = "".join(f"void *{symbol}() {{ return 0; }}\n" for symbol in SYMBOLS.split()).encode()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "empty.so"], input=source, check=True
    )
    for name in (f"lib{library}.so.{major}" for library in LIBRARIES for major in (8, 10, 11)):
        (folder / name).symlink_to("empty.so")
    compile_plugin(folder / "plugin.so")

    @cache
    def run(version, lean=False):
        bindings = tool("bindings-lean" if lean else f"bindings-{BINDINGS[version]}")
        standins = [STANDIN / name for name in ("gpu", "lean", "lean_only" if lean else "classic")]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, [*standins, bindings, ROOT])),
            "LD_LIBRARY_PATH": str(folder),
            "STANDIN_GPUS": "NVIDIA L4:8.9",
            "STANDIN_TENSORRT": version.removesuffix(".0"),
            "STANDIN_BINDINGS": "tensorrt_lean_bindings" if lean else "tensorrt_bindings",
            "POLYGRAPHY_USE_TENSORRT_RTX": "0",
        }
        command = [sys.executable, Path(STANDIN, "tour.py"), *([] if lean else OLDER.get(version, []))]
        done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0 and "Exception caught" not in done.stderr, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("version", BINDINGS)
def test_a_build_a_check_and_a_load_fit_the_bindings(tour, version):
    assert ["IExecutionContext", "execute_async_v3", 1] in tour(version)["offered"]


def test_a_load_fits_the_bindings_of_the_lean_runtime(tour):
    tour("10.16.1.11")
    assert ["IExecutionContext", "execute_async_v3", 1] in tour("10.16.1.11", lean=True)["offered"]


@pytest.mark.parametrize(("runtime", "builder"), [(new, old) for new, olds in OLDER.items() for old in olds])
def test_a_forward_compatible_engine_gets_only_the_calls_that_its_builder_had(tour, runtime, builder):
    used = tour(runtime)["used"][builder]
    assert used and [call for call in used if call not in tour(builder)["offered"]] == []
