"""Quantised engines on any GPU: each is right, or is kept out of the channel. Run with -s to see which."""

from pathlib import Path

import pytest

import farm
from tests.gpu.test_chain import here  # noqa: F401
from tests.support.jobs import entries, model, write_jobs
from tests.support.quantisation import convolutions, data, perceptron, rms_share, rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(("make", "shape"), [(perceptron, (64,)), (convolutions, (32, 8, 8))])
def test_a_quantised_engine_is_right_or_not_published(here, precision, make, shape):  # noqa: F811
    import onnxruntime

    keys = model(make(Path("m.onnx")), precision=precision, calibration=data("c.npz", shape=shape))
    write_jobs({"m": keys}, {"local": here})
    (build,) = farm.build().builds
    if build.status == "skipped":
        pytest.skip(build.reason)
    assert build.analysis.quantisation.unquantised == ()
    row = f"\n| {farm.device().gpu} | {here['runtime']} {build.version} | {make.__name__} | {precision} |"
    if build.status == "failed":
        assert entries() == []
        print(
            row, f"{'refused by its check' if build.size else 'not built'}: {' '.join(build.error.split())} |"
        )
        return
    x = rows(4, shape, seed=9)
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})
    with farm.load("m", require_check="compared") as engine:
        error = rms_share(engine(x=x)["y"], expected)
    print(row, f"published, and {error:.1%} off the fp32 graph in RMS |")
    assert error < 0.08
