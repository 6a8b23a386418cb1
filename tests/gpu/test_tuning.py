"""Hot shapes and tuning on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.graph.info import Rewrites
from farm.graph.inspect import inspect_graph
from farm.graph.rewrite_cache import rewritten
from farm.util.hashing import hash_file
from tests.gpu.test_chain import here  # noqa: F401
from tests.graph.accuracy.support import cases_of, evaluate, profile_of, verdict
from tests.support.jobs import entries, write_jobs
from tests.support.networks import bert_like, guarded_attention, resnet_like

pytestmark = pytest.mark.gpu


def test_mixed_traffic_through_a_tuned_engine_is_right(here):  # noqa: F811
    import onnxruntime

    graph, device = bert_like(Path("bert.onnx")), farm.device()
    keys = {"dims": {"batch": [1, 8, 32], "sequence": [1, 32, 64]}, "hot": [{"batch": 2, "sequence": 16}]}
    model = {"onnx": str(graph), "precision": "fp16", "tune": True, **keys}
    write_jobs({"bert": model}, {"gpu": here | {"gpu": device.gpu, "cc": device.cc}})
    assert farm.submit(require_check="compared").ok
    (entry,) = entries()
    assert all(trial.latency_ms and not trial.note for trial in entry.tuning.candidates)
    assert entry.checks[0].hot_latency_ms[0].shapes["input_ids"] == (2, 16)
    assert not farm.submit().moved

    session, chance = onnxruntime.InferenceSession(graph), np.random.default_rng(0)

    def is_right(ids):
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        expected = dict(
            zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True)
        )
        return not verdict(engine(feed), expected, "fp16").failure

    shapes = [(2, 16), (8, 32), (1, 32), (5, 32), (1, 1), (32, 64), (2, 17)] * 20
    with farm.load("bert") as engine, ThreadPoolExecutor(4) as pool:
        assert engine.used_kernel_cache == (here["runtime"] == "tensorrt-rtx")
        assert all(pool.map(is_right, [chance.integers(0, 1000, shape) for shape in shapes]))


@pytest.mark.parametrize("network", [resnet_like, guarded_attention])
def test_the_faster_forms_give_the_sources_answers(here, network):  # noqa: F811
    """Tuning checks only its winner, so the rewritten graph is built as a model of its own."""
    source, device = network(Path("m.onnx")), farm.device()
    info = inspect_graph(source)
    (case, *_) = cases_of(source, profile_of(info, batch=(4, 4, 4)))
    np.savez("samples.npz", **case.inputs, **{info.outputs[0].name: evaluate(source, case.inputs)})
    graph = rewritten(source, hash_file(source), Rewrites(faster_forms=True))
    model = {"onnx": str(graph), "precision": "fp16", "dims": {"batch": [1, 4, 4]}, "hot": [{"batch": 4}]}
    model["verify"] = {"inputs": str(Path("samples.npz").absolute())}
    write_jobs({"m": model}, {"gpu": here | {"gpu": device.gpu, "cc": device.cc}})
    assert farm.build(require_check="compared").ok
    assert entries()[0].checks[0].inputs == "samples"
