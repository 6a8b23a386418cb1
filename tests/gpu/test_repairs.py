"""Repaired graphs and an opened batch on a real GPU, against their source graphs on the CPU."""

from pathlib import Path

import numpy as np
import pytest

import farm
from tests.gpu.test_chain import here  # noqa: F401
from tests.support import exports
from tests.support.attention import DIMS, attention
from tests.support.jobs import entries, statuses, write_jobs

pytestmark = pytest.mark.gpu


def test_repaired_and_opened_graphs_give_the_answers_of_their_sources(here):  # noqa: F811
    import onnxruntime

    models = {
        "attention": {
            "onnx": str(attention(Path("a.onnx"), extras="cache", kv_heads=2, is_causal=1)),
            "dims": DIMS,
        },
        "squeeze": {"onnx": str(exports.bare_squeeze("s.onnx")), "dims": {"batch": DIMS["batch"]}},
        "opened": {
            "onnx": str(exports.flatten_as_reshape("o.onnx")),
            "shapes": {"x": ["1x4x4x4", "2x4x4x4", "4x4x4x4"]},
        },
    }
    device = farm.device()
    write_jobs(models, {"gpu": here | {"gpu": device.gpu, "cc": device.cc}})
    result = farm.build(require_check="compared")
    assert statuses(result) == ["built"] * 3
    assert [each.repairs for each in result.builds] == [
        ("expand_attention",),
        ("name_squeeze_axes",),
        ("open_batch",),
    ]
    shapes = {
        "attention": {
            "q": (4, 5, 16),
            "k": (2, 5, 16),
            "v": (2, 5, 16),
            "past_k": (2, 3, 16),
            "past_v": (2, 3, 16),
        },
        "squeeze": {"x": (16,)},
        "opened": {"x": (4, 4, 4)},
    }
    rng = np.random.default_rng(0)
    for entry in entries():
        session = onnxruntime.InferenceSession(entry.source.address)
        with farm.load(entry.model, require_check="compared") as engine:
            for batch in (1, 3):
                feed = {
                    n: rng.standard_normal((batch, *s), np.float32) for n, s in shapes[entry.model].items()
                }
                found = engine(**feed)
                rows = [session.run(None, {n: a[i : i + 1] for n, a in feed.items()}) for i in range(batch)]
                for index, output in enumerate(session.get_outputs()):
                    expected = np.concatenate([np.atleast_1d(row[index]) for row in rows])
                    assert found[output.name].shape == expected.shape
                    np.testing.assert_allclose(found[output.name], expected, atol=0.01)
