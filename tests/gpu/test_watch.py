"""Loading parts, and watching, on a GPU. tests/runtime/test_on_standin.py also runs these without one."""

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
from tests.support.deploy import parts, release_only
from tests.support.gpu_engines import RUNTIME, build_engine
from tests.support.graphs import FLOAT, node, save, tensor
from tests.support.releases import make_entry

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


def here():
    return {"runtime": RUNTIME, "version": loaded_version(RUNTIME), "cc": (visible_gpus()[0].cc,)}


def release(store, data):
    release_only(store, make_entry(store, data, built_for=here()))


def release_parts(store, version, **data):
    release_only(store, *parts(store, version, tuple(data), "m", data, built_for=here()))


def factor(model):
    """What an encoder and then a decoder multiply by."""
    return int(model["decoder"](x=model["encoder"](x=X)["y"])["y"][0, 0])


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
                assert answers.get(name, answers[3]).wait(120)
                eventually(lambda old=before, new=name: old.loaded == (new not in answers), "its last call")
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


def test_a_model_gives_its_parts_by_name_on_one_scratch(store, engines):
    release_parts(store, 1, encoder=engines[2], decoder=engines[3])
    with farm.load("m", store=store) as model, model.hold() as held:
        assert list(model) == ["encoder", "decoder"] and factor(model) == factor(held) == 6
        assert model["encoder"].scratch is model["decoder"].scratch
        assert model.files["tokenizer/vocab.txt"].read_text() == "vocab 1" and "own.txt" not in model.files
        assert model["decoder"].files["own.txt"].read_text() == "decoder's 1"
        with pytest.raises(KeyError, match='Did you mean "encoder"'):
            model["encodr"]
        with pytest.raises(farm.BadInput, match="Call one"):
            model(x=X)
    assert not any(part.loaded for part in model.values())
    np.testing.assert_array_equal(farm.load("m.decoder", store=store)(x=X)["y"], 3 * X)


def test_a_model_whose_part_does_not_load_starts_on_the_release_before(store, engines):
    release_parts(store, 1, encoder=engines[2], decoder=engines[3])
    release_parts(store, 2, encoder=engines[4], decoder=engines[3][:200])
    assert factor(farm.load("m", store=store)) == 6
    with pytest.raises(farm.NoEngineFits, match=r"m\.decoder fp16 for t did not load"):
        farm.load("m", store=store, allow_stale=False)


def test_a_caller_holds_one_release_through_a_generation(store, engines):
    release_parts(store, 1, encoder=engines[2], decoder=engines[2])
    model, next_word = watching(store)
    encoder = model["encoder"]
    with model.hold() as held:
        release_parts(store, 2, encoder=engines[3], decoder=engines[4])
        assert "now runs" in next_word()
        assert (factor(held), factor(model), encoder(x=X)["y"][0, 0]) == (4, 12, 3)
        assert [each.files["tokenizer/vocab.txt"].read_text() for each in (held, model)] == [
            "vocab 1",
            "vocab 2",
        ]
    assert not any(part.loaded for part in held.values()) and model.loaded
    release_parts(store, 3, encoder=engines[3], decoder=engines["renamed"])
    assert "has the outputs z" in next_word()
    release(store, engines[2])
    assert "consists of one graph, not encoder, decoder" in next_word() and factor(model) == 12
    model.unload()


def test_a_single_engine_is_held_too_and_a_withdrawn_one_is_replaced(store, engines):
    release(store, engines[2])
    engine, next_word = watching(store)
    with engine.hold() as held:
        release(store, engines[3])
        assert "now runs" in next_word() and (held(x=X)["y"][0, 0], engine(x=X)["y"][0, 0]) == (2, 3)
    assert not held.loaded
    farm.rm("m", engine=engine.entry.sha256, store=store)
    assert "withdrawn" in next_word() and "now runs" in next_word() and engine(x=X)["y"][0, 0] == 2
    engine.unload()
