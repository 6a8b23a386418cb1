from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from farm.driver.engine import analysis_task
from farm.driver.options import SubmitOptions
from farm.driver.resolve import resolve_submit
from farm.graph.rewrite_cache import rewritten
from farm.planner.candidates import candidates, timed_shapes
from farm.util.progress import silent
from tests.support import graphs
from tests.support.jobs import DESKTOP, write_jobs
from tests.support.networks import bert_like, resnet_like

CLASSIC = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}


def planned(graph, dims, targets=DESKTOP, **keys):
    write_jobs({"m": {"onnx": str(graph), "dims": dims, **keys}}, targets)
    return resolve_submit(SubmitOptions(), silent).builds[0]


def spans(build):
    return [
        tuple(sizes[0] for sizes in (r.min, r.opt, r.max))
        for r in (p["x"] for p in build.recipe.all_profiles)
    ]


def test_hot_shapes_change_the_engine_and_not_the_analysis_and_tune_changes_neither():
    graph, dims = graphs.matmul(Path("m.onnx")), {"n": [1, 8, 32]}
    plain, hot, tuned = (
        planned(graph, dims, precision="fp16", **k) for k in ({}, {"hot": {"n": 3}}, {"tune": True})
    )
    assert spans(hot) == [(1, 8, 32), (3, 3, 3)]
    assert hot.recipe.command().count("--trt-opt-shapes") == 2
    assert plain.recipe.digest == tuned.recipe.digest != hot.recipe.digest
    assert {analysis_task(candidates(hot)[name]).key for name in ("plain", "exact profiles", "low opt")} == {
        analysis_task(plain).key
    }


def test_every_candidate_keeps_the_range_and_the_hot_shapes_in_front():
    found = candidates(planned(graphs.relu(Path("m.onnx")), {"n": [1, 8, 32]}, hot={"n": 3}))
    assert {name: spans(build)[2:] for name, build in found.items()} == {
        "plain": [],
        "exact profiles": [(8, 8, 8), (1, 1, 1)],
        "low opt": [(1, 1, 1), (1, 1, 8)],
    }
    assert all(spans(build)[:2] == [(1, 8, 32), (3, 3, 3)] for build in found.values())


@pytest.mark.parametrize(
    ("sizes", "targets", "keys", "names"),
    [
        ([1, 8, 8], DESKTOP, {}, ["plain", "exact profiles"]),
        (4, DESKTOP, {}, ["plain"]),
        (4, CLASSIC, {}, ["plain", "level 5"]),
        (4, CLASSIC, {"builder": {"optimization_level": 2}}, ["plain"]),
    ],
)
def test_what_could_not_differ_is_not_tried(sizes, targets, keys, names):
    assert list(candidates(planned(graphs.relu(Path("m.onnx")), {"n": sizes}, targets, **keys))) == names


def test_faster_forms_are_a_candidate_with_an_analysis_of_its_own():
    found = candidates(planned(resnet_like(Path("m.onnx")), {"batch": [1, 8, 8]}, precision="fp16"))
    assert {name: build.recipe.rewrites.faster_forms for name, build in found.items()} == {
        "plain": False,
        "exact profiles": False,
        "exact profiles, faster forms": True,
    }
    assert len({analysis_task(build).key for build in found.values()}) == 2


def test_activations_apart_come_on_top_of_the_other_forms():
    found = candidates(planned(bert_like(Path("m.onnx")), {"batch": 2, "sequence": 8}))
    rewrites = {name: build.recipe.rewrites for name, build in found.items()}
    assert {name: (each.faster_forms, each.activations_apart) for name, each in rewrites.items()} == {
        "plain": (False, False),
        "faster forms": (True, False),
        "faster forms, activations apart": (True, True),
    }


def test_only_the_batch_goes_to_its_smallest():
    build = planned(bert_like(Path("m.onnx")), {"batch": [1, 8, 32], "sequence": [1, 16, 64]})
    assert [shapes["input_ids"] for shapes in timed_shapes(build)] == [(8, 16), (1, 16)]


def test_norms_become_fp16_only_in_a_candidate_that_an_analysis_measures():
    nodes, weights = (
        [make_node("LayerNormalization", ["x", "scale"], ["y"])],
        {"scale": np.ones(4, np.float32)},
    )
    ends = ([graphs.tensor(name, graphs.FLOAT, ("n", 4))] for name in "xy")
    graph = graphs.save(Path("m.onnx"), nodes, *ends, weights)
    assert list(candidates(planned(graph, {"n": 4}, precision="fp16", analyze=False))) == ["plain"]
    found = candidates(planned(graph, {"n": 4}, precision="fp16"))

    def scale_type(build):
        model = onnx.load(rewritten(graph, build.model.source.sha256, build.recipe.rewrites))
        return onnx.TensorProto.DataType.Name(
            next(w.data_type for w in model.graph.initializer if "scale" in w.name)
        )

    assert {name: scale_type(build) for name, build in found.items()} == {
        "plain": "FLOAT",
        "fp16 norms": "FLOAT16",
    }
    assert analysis_task(found["plain"]).key != analysis_task(found["fp16 norms"]).key
