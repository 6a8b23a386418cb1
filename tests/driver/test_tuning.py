"""Tuning, over the stand-in GPU, on which an exact profile takes half the time."""

import shutil
from pathlib import Path

import pytest

import farm
from farm.checks.keys import check_basis, check_key
from farm.driver.cautions import slower_precisions
from farm.driver.tune import noise_of, ranked
from farm.records import Check, CheckRecord, EngineTiming, Latency
from farm.store import layout
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.networks import FLOAT, Network, guarded_attention
from tests.support.releases import make_entry, publish
from tests.support.toolchains import set_all, standin_machine

L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}


@pytest.fixture
def job(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))
    graph = graphs.relu(Path("m.onnx"))
    return lambda **keys: write_jobs({"m": model(graph, analyze=False, **keys)}, L4)


def build(**options):
    """The result, and the kinds of task that ran for it."""
    events = []
    result = farm.build(progress=events.append, **options)
    return result, [event.activity for event in events if event.finished and event.activity != "upload"]


def test_tensorrt_8_6_is_timed_with_one_context(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9", ["8.6.1"]))
    write_jobs(
        {"m": model(graphs.relu(Path("m.onnx")), analyze=False)}, {"l4": L4["l4"] | {"version": "8.6"}}
    )
    build(tune=True)
    (entry,) = entries()
    times = {trial.name: trial.latency_ms for trial in entry.tuning.candidates}
    assert (times["plain"], times["exact profiles"]) == ((0.25, 0.25), (0.125, 0.125))


def test_faster_forms_are_built_and_timed(job):
    write_jobs({"m": {"onnx": str(guarded_attention(Path("a.onnx"))), "dims": {"batch": 2}}}, L4)
    build(tune=True)
    plain, faster, *_ = entries()[0].tuning.candidates
    assert (
        (faster.name, faster.note) == ("faster forms", "") and faster.latency_ms and faster.key != plain.key
    )


def test_the_fastest_is_published_and_stays(job):
    job(hot=[{"n": 3}])
    assert farm.plan(tune=True).builds[0].untuned == "a submit will time its candidates"
    assert not list(open_store(None).backend.list(layout.BUILDS))

    _, ran = build(tune=True)
    assert [ran.count(kind) for kind in ("build", "time", "check")] == [4, 1, 1]
    (entry,) = entries()
    assert (entry.tuning.chosen, entry.tuning.shapes) == (
        "exact profiles",
        tuple({"x": (n, 4)} for n in (2, 1, 3)),
    )
    assert {trial.name: trial.latency_ms for trial in entry.tuning.candidates} == {
        "plain": (0.25, 0.25, 0.125),
        "exact profiles": (0.125, 0.125, 0.125),
        "low opt": (0.25, 0.125, 0.125),
        "exact profiles, level 5": (0.125, 0.125, 0.125),
    }
    (check,) = entry.checks
    assert (check.level, check.latency_ms.median) == ("compared", 0.125)
    assert [(hot.shapes["x"][0], hot.median) for hot in check.hot_latency_ms] == [
        (n, 0.125) for n in (3, 2, 1)
    ]

    for tune in (True, None):
        again, ran = build(tune=tune)
        assert (statuses(again), again.moved, ran) == (["cached"], False, [])
    assert "2.00x at 2x4 and 2.00x at 1x4 and 1.00x at 3x4" in farm_cli("plan", "--tune").out
    assert build(tune=True, channel="other")[1] == []
    assert entries(channel="other") == [entry]

    farm_cli("report", "--out", "report.html")
    assert "low opt: 0.25 ms at 2x4; 0.125 ms at 1x4" in Path("report.html").read_text()
    farm_cli("pull", "m", "--target", "l4", "--triton", "models")
    config = Path("models/m/config.pbtxt").read_text()
    assert "max_batch_size: 4\n" in config
    assert 'profile: ["0", "1", "3"]' in config  # Triton never picks an exact profile at the range's opt

    assert build(tune=False)[1] == ["reference", "check"]
    assert (entries()[0].tuning, entries()[0].key) == (None, entry.tuning.candidates[0].key)

    timings = open_store(None).backend.list
    farm.gc(keep=1, grace=0, yes=True)
    assert len(list(timings(layout.TIMINGS))) == 1
    farm_cli("fsck")
    for channel in ("latest", "other"):
        farm_cli("rm", "m", "--channel", channel)
    farm.gc(keep=1, grace=0, yes=True)
    assert not list(timings(layout.TIMINGS))


def test_a_tuned_engine_outlasts_faults_and_a_rebuild_but_not_a_failed_check(job, monkeypatch):
    keys = {"dims": {"n": [1, 4, 4]}, "builder": {"optimization_level": 3}}
    job(**keys)
    build()
    with monkeypatch.context() as patch:
        patch.setenv("STANDIN_TROUBLE", "cannot run")
        assert "(plain: It does not run. TensorRT cannot run" in build(tune=True)[0].builds[0].untuned
    for options in ({"tune": True}, {"rebuild": True}):
        assert "time" in build(**options)[1]
        assert entries()[0].tuning.chosen == "exact profiles"

    # As if a later release had other candidates.
    (entry,) = entries()
    publish(
        open_store(None), entry.model_copy(update={"tuning": entry.tuning.model_copy(update={"shapes": ()})})
    )
    shutil.rmtree(Path(open_store(None).backend.root, layout.TIMINGS))
    monkeypatch.setenv("STANDIN_TROUBLE", "cannot run")
    assert not build(tune=True)[0].moved

    monkeypatch.setenv("STANDIN_TROUBLE", "wrong when exact")
    job(**keys, verify={"atol": 0.001})
    result, ran = build()
    (entry,) = entries()
    assert (result.ok, ran.count("check"), entry.tuning.chosen) == (True, 4, "plain")
    assert "It gives wrong results on NVIDIA L4" in entry.tuning.candidates[1].note
    assert build()[1] == []


def test_the_exact_profiles_that_pass_are_kept(job, monkeypatch):
    net, rows = Network(), (FLOAT, ["n", 4])
    net.Add("x", "a", out="y")
    graph = net.save(Path("m.onnx"), {"x": rows, "a": (FLOAT, ["n", 1])}, {"y": rows})
    keys = {"dims": {"n": [1, 2, 2]}, "builder": {"optimization_level": 3}, "analyze": False}
    write_jobs({"m": {"onnx": str(graph), **keys}}, L4)
    monkeypatch.setenv("STANDIN_TROUBLE", "wrong at an exact 2")
    assert build(tune=True)[0].ok
    (entry,) = entries()
    assert entry.tuning.chosen == "exact profiles, not at 2x1, 2x4"
    assert entry.tuning.left_out == ({"x": (2, 4), "a": (2, 1)},)
    assert farm.plan(tune=True).builds[0].untuned is None
    assert [profile["x"].max for profile in entry.profiles] == [(2, 4), (1, 4)]
    assert "It gives wrong results" in entry.tuning.candidates[1].note
    for tune in (True, None):
        again, ran = build(tune=tune)
        assert (statuses(again), again.moved, ran) == (["cached"], False, [])


def test_an_engine_that_cannot_be_profiled_still_passes(job, monkeypatch):
    job()
    monkeypatch.setenv("STANDIN_TROUBLE", "cannot be profiled")
    assert build(require_check="compared")[0].ok and entries()[0].checks[0].slowest_layers == ()


def test_the_report_shows_the_slowest_layers(job):
    net = Network()
    hidden = net.MatMul(net.MatMul("x", net.random(4, 4), name="<b>.0"), net.random(4, 4), name="<b>.11")
    net.Relu(net.Relu(hidden, name="one"), name="other", out="y")
    graph = net.save(Path("a.onnx"), {"x": (FLOAT, [1, 4])}, {"y": (FLOAT, [1, 4])})
    write_jobs({"m": {"onnx": str(graph), "analyze": False}}, L4)
    build()
    assert [(each.name, each.count, each.share) for each in entries()[0].checks[0].slowest_layers] == [
        ("<b>.0", 2, 0.75),
        ("one", 1, 0.125),
        ("other", 1, 0.125),
    ]
    farm_cli("report", "--out", "report.html")
    assert "75% <code>&lt;b&gt;.0</code> and 1 like it" in Path("report.html").read_text()


def test_without_a_gpu_the_plain_engine_is_built_and_the_submit_says_so():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), analyze=False, tune=True, hot={"n": 3})})
    shown = farm_cli("build").out
    assert "Not tuned: m fp32 for desktop: no GPU of CC 8.6 or 8.9 with its TensorRT is at hand." in shown
    (entry,) = entries()
    assert (entry.tuning, [profile["x"].max for profile in entry.profiles]) == (None, [(4, 4), (3, 4)])
    assert not farm.build(tune=False).moved


def test_the_keys_that_farm_init_shows_work_as_written():
    farm_cli("init", graphs.relu(Path("m.onnx")))
    (path,) = Path("jobs").iterdir()
    path.write_text(path.read_text().replace("# hot:", "hot:").replace("# tune:", "tune:"))
    planned = farm.plan().builds[0]
    assert planned.command[-2:] == ("--trt-max-shapes", "x:[1,4]")
    assert planned.untuned == "a submit will time its candidates"


def test_a_submit_warns_of_a_slower_preferred_precision():
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), analyze=False, precision=["fp16", "fp32"])})
    assert "prefers" not in farm_cli("build").err
    for entry in entries():
        version, median = entry.built_for.version, {"fp16": 2, "fp32": 1}[entry.precision]
        key, latency = check_key(check_basis(entry), "L4", version), Latency(median=median, p99=median)
        check = Check(key=key, cc="8.9", gpu="L4", version=version, level="compared", latency_ms=latency)
        record = CheckRecord(engine=entry.sha256, check=check)
        open_store(None).backend.write(layout.check_key(entry.sha256, key), record.encode())
    assert 'Warning: Model "m" prefers fp16 to fp32, but on L4 fp16 took 2 ms' in farm_cli("build").err


@pytest.mark.parametrize(
    ("incumbent", "spread", "order"), [(None, 0, "bca"), ("c", 0, "cba"), ("a", 0, "bca"), ("a", 0.3, "abc")]
)
def test_only_more_than_the_noise_beats_the_published_or_a_simpler_engine(incumbent, spread, order):
    times = {"a": (1.2, 4.8), "b": (1.0, 4.05), "c": (1.0, 4.0)}
    timings = {name: EngineTiming(latency_ms=each, spread=spread) for name, each in times.items()}
    assert "".join(ranked(timings, incumbent, noise_of(timings.values()))) == order


def test_a_preferred_precision_that_measured_slower_on_the_same_gpu_gets_a_warning():
    def timed(precision, rank, median, gpu="L4"):
        latency = Latency(median=median, p99=median)
        check = Check(key="k", cc="8.9", gpu=gpu, version="1", level="compared", latency_ms=latency)
        return make_entry(open_store(None), precision=precision, rank=rank, checks=(check,))

    assert list(slower_precisions([timed("fp32", 2, 2), timed("fp8", 0, 4), timed("fp16", 1, 1)])) == [
        'Model "m" prefers fp8 to fp16, but on L4 fp8 took 4 ms and fp16 1 ms. '
        "List fp16 first, or pull with --fastest."
    ]
    for later in (timed("fp16", 1, 3.9), timed("fp16", 1, 1, gpu="L40S")):
        assert not list(slower_precisions([timed("fp8", 0, 4), later]))
