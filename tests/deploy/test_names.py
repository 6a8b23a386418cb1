"""Whatever a plan accepts, a device can write."""

from pathlib import Path

import pytest

import farm
from farm.errors import BadInput
from tests.support.gpu_engines import adder


@pytest.mark.parametrize(
    ("model", "names", "cause"),
    [
        ("m", ["labels-10:30.txt"], "holds ':'"),
        ("m", ["notes."], "ends in '.'"),
        ("m", ["aux.txt"], "on Windows"),
        ("m", ["Entry.JSON"], "is taken"),
        ("m", ["straße", "STRASSE"], "is taken"),
        ("nul", [], "on Windows"),
    ],
)
def test_the_plan_refuses_a_name_that_a_device_would(model, names, cause):
    adder(Path("g.onnx"))
    for name in names:
        Path(name).touch()
    Path("job.yaml").write_text(
        f"models: {{{model}: {{onnx: g.onnx, dims: {{n: 1}}, files: {names}}}}}\n"
        "targets: {t: {runtime: tensorrt-rtx, cc: [8.9]}}\n"
    )
    with pytest.raises(BadInput, match=f"job.yaml:1.*{cause}"):
        farm.plan(model, jobs="job.yaml")
