"""The GPU tests of `farm.Engine` and of the check's run, over the stand-ins for CUDA and classic TensorRT."""

import re
import subprocess

from tests.support.toolchains import ROOT, standin_python

FILES = [
    "tests/gpu/test_runtime.py",
    "tests/builder/test_run_engine.py",
    "tests/runtime/test_load.py",
    "tests/gpu/test_watch.py",
    "tests/gpu/test_t5.py",
]
# Device arrays need a real GPU, and hundreds of calls of a whole network would take minutes.
LEFT_OUT = "not torch and not cupy and not threads and not pretrained"


def test_the_gpu_tests_pass_as_classic_tensorrt(tmp_path):
    settings = {"STANDIN_GPUS": "NVIDIA L4:8.9", "FARM_TEST_RUNTIME": "tensorrt", "CUDA_VISIBLE_DEVICES": "0"}
    command = [standin_python(tmp_path, **settings), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path / "tests", "-m", "gpu", "-k", LEFT_OUT, *FILES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 25
