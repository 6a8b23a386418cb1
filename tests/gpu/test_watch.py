"""`farm.load(watch=True)` on a GPU. tests/runtime/test_on_standin.py also runs these without one."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import numpy as np
import pytest

import farm
from farm.deploy.eviction import trim
from farm.system.cuda import visible_gpus
from farm.system.tensorrt_version import loaded_version
from tests.support.cluster import eventually
from tests.support.gpu_engines import RUNTIME, build_engine
from tests.support.graphs import FLOAT, node, save, tensor
from tests.support.releases import make_entry, publish

pytestmark = pytest.mark.gpu
X = np.arange(1, 13, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Engines that multiply by a number, by their names."""

    def build(factor, output="y", most=8):
        path = tmp_path_factory.mktemp("watch") / "g.onnx"
        inputs, outputs = [tensor("x", FLOAT, ["n", 3])], [tensor(output, FLOAT, ["n", 3])]
        weights = {"factor": np.full((1, 3), factor, np.float32)}
        graph = save(path, [node("Mul", ["x", "factor"], [output])], inputs, outputs, weights)
        return build_engine(graph, {"x": [[1, 3], [2, 3], [most, 3]]}).read_bytes()

    return {
        2: build(2),
        3: build(3),
        4: build(4, most=16),
        "renamed": build(5, "z"),
        "narrow": build(6, most=2),
    }


def release(store, data):
    here = {"runtime": RUNTIME, "version": loaded_version(RUNTIME), "cc": (visible_gpus()[0].cc,)}
    publish(store, make_entry(store, data, built_for=here))


def watching(store, **options):
    """The engine, and a function that waits for its next note or warning."""
    told = Queue()

    def listen(event):
        if event.activity in ("note", "warning") and event.name.startswith(('"m"', "Step")):
            told.put(event.name)

    engine = farm.load("m", store=store, watch=True, interval=0.02, progress=listen, **options)
    return engine, lambda: told.get(timeout=120)


@pytest.mark.parametrize("shared_scratch", [False, True])
def test_callers_see_no_error_and_no_wrong_answer_through_swaps(store, engines, shared_scratch):
    release(store, engines[2])
    engine, next_word = watching(store, scratch=farm.Scratch() if shared_scratch else None)
    stop, answers = threading.Event(), {factor: threading.Event() for factor in (2, 3, 4)}

    def call_all_the_while(rows):
        factors = []
        while not stop.is_set():
            y = engine(x=X[:rows])["y"]
            factors.append(int(y[0, 0]))
            np.testing.assert_array_equal(y, factors[-1] * X[:rows])
            answers[factors[-1]].set()
        return [factor for factor, _ in itertools.groupby(factors)]

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call_all_the_while, rows) for rows in (1, 4)]
        try:
            assert answers[2].wait(120)
            for name, word in (
                (3, "now runs"),
                ("cut", "did not load"),
                ("renamed", "has the outputs z"),
                ("narrow", "does not take x from [1, 3] to [8, 3]"),
                (4, "now runs"),
            ):
                before = engine.current
                release(store, engines[2][:200] if name == "cut" else engines[name])
                assert word in next_word()
                assert before.loaded == (name not in answers) and answers.get(name, answers[3]).wait(120)
        finally:
            stop.set()
            seen = [caller.result() for caller in callers]
            engine.unload()
    assert all(factors == sorted(factors) for factors in seen) and set().union(*seen) == {2, 3, 4}


def test_it_serves_as_an_engine_and_its_watch_ends_with_it(store, engines):
    def watches():
        return [thread for thread in threading.enumerate() if thread.name == "farm-watch"]

    release(store, engines[2])
    plain, (engine, next_word) = farm.load("m", store=store), watching(store)
    assert isinstance(engine, farm.Engine) and (engine.inputs, engine.metadata) == (plain.inputs, {})
    engine.unload()
    assert not engine.loaded and not watches()
    release(store, engines[3])
    with engine:
        assert "now runs" in next_word()
        np.testing.assert_array_equal(engine(x=X)["y"], 3 * X)
    trim(0)
    assert plain.path.exists() and engine.path.exists()
    engine.load()
    [thread], dropped = watches(), weakref.ref(engine)
    del engine
    gc.collect()
    thread.join(120)
    assert dropped() is None and not watches()


def test_a_program_reports_a_rollout_that_does_not_load_and_so_halts_it(store, engines):
    release(store, engines[2])
    farm.promote("latest", "prod", store=store)
    engine, next_word = watching(store, channel="prod", report="reports")
    release(store, engines[3][:100])
    farm.promote("latest", "prod", store=store, percent=100)
    assert "did not load" in next_word()
    eventually(
        lambda: farm.fleet(store=store, channel="prod", reports="reports", halt=True).halted, "its report"
    )
    np.testing.assert_array_equal(engine(x=X)["y"], 2 * X)
    engine.unload()
