"""The analysis as part of a submit, and `farm analyze`. TensorRT-RTX is real; a GPU is a stand-in."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from farm.store import layout
from farm.store.store import open_store
from farm.util.hashing import hash_file
from tests.support import exports, graphs
from tests.support.cli import farm_cli
from tests.support.jobs import DESKTOP, entries, model, statuses, write_jobs
from tests.support.networks import overflowing
from tests.support.toolchains import set_all, standin_machine

L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))


def run(function, **options):
    """The result, and the tasks that ended by their activity."""
    events = []
    result = function(progress=events.append, **options)
    return result, [event.activity for event in events if event.finished]


def nan_weight(path):
    weight = np.ones((4, 4), np.float32)
    weight[1, 2] = np.nan
    x, y = (graphs.tensor(name, graphs.FLOAT, ["n", 4]) for name in "xy")
    return graphs.save(path, [graphs.node("MatMul", ["x", "w"], ["y"])], [x], [y], {"w": weight})


def overflowing_output(path):
    x, y = (graphs.tensor(name, graphs.FLOAT, ["n", 4]) for name in "xy")
    weight = np.full((4, 4), 3e4, np.float32)
    return graphs.save(path, [graphs.node("MatMul", ["x", "w"], ["y"])], [x], [y], {"w": weight})


def test_one_analysis_serves_every_target_and_is_cached():
    graph = overflowing(Path("m.onnx"))
    models = {
        name: model(graph, precision="fp16", builder={"optimization_level": level})
        for level, name in enumerate("ab")
    }
    write_jobs(models, DESKTOP | {"arm": {"runtime": "rtx", "cc": 8.9, "external": True}})
    plan, ended = run(farm.plan)
    assert ended == [] and not Path(".farm").exists()
    result, ended = run(farm.build)
    assert result.ok and (ended.count("analyze"), ended.count("build")) == (1, 4)
    assert [build.key for build in result.builds] == [build.key for build in plan.builds]
    (analysis,) = {entry.analysis.model_dump_json(): entry.analysis for entry in entries()}.values()
    assert analysis.inputs == "synthetic" and analysis.kept_fp32 and analysis.errors["y"].max_rel < 0.02
    for channel in ("latest", "other"):
        again, ended = run(farm.build, channel=channel)
        assert (again.manifest, ended) == (result.manifest, [])


def test_an_analysed_engine_passes_on_the_gpu_and_one_reference_serves_all_precisions(gpu):
    write_jobs({"m": model(overflowing(Path("m.onnx")), precision=["fp16", "fp32"])}, L4)
    result, ended = run(farm.build)
    assert [build.checked for build in result.builds] == [{"8.9": "compared"}] * 2
    assert ended.count("reference") == 1
    assert {check.inputs for entry in entries() for check in entry.checks} == {"synthetic"}
    _, ended = run(farm.verify, recheck=True)
    assert ended == ["check", "check"]
    shutil.rmtree(f".farm/store/{layout.PRIVATE}")
    assert run(farm.verify, recheck=True)[1].count("reference") == 1


def test_only_what_can_change_an_engine_changes_its_key():
    graph = graphs.matmul(Path("m.onnx"))
    np.savez("samples.npz", x=np.ones((2, 64), np.float32))

    def keys(**options):
        write_jobs({"m": model(graph, precision=["fp16", "bf16", "fp32"], **options)})
        return [build.key for build in farm.plan().builds]

    usual = keys()
    assert keys(verify={"rtol": 0.5}) == usual
    for other in (keys(analyze=False), keys(verify={"inputs": "../samples.npz"})):
        assert other[0] != usual[0] and other[1:] == usual[1:]


def test_one_build_runs_beside_an_analysis_and_its_entry_has_that_all_the_same():
    graph = graphs.matmul(Path("m.onnx"))
    write_jobs({name: model(graph, builder={"optimization_level": level}) for level, name in enumerate("ab")})
    result, ended = run(farm.build)
    assert (statuses(result), ended.count("analyze"), ended.count("build")) == (["built"] * 2, 1, 2)
    assert all(build.log for build in result.builds) and all(entry.analysis.ran for entry in entries())
    again, ended = run(farm.build, channel="other")
    assert (again.manifest, ended) == (result.manifest, [])


def test_a_refusal_wastes_one_build_at_most():
    graph = nan_weight(Path("m.onnx"))
    write_jobs(
        {name: model(graph, builder={"optimization_level": level}) for level, name in enumerate("abc")}
    )
    first, ended = run(farm.build)
    assert (statuses(first), ended.count("build"), entries()) == (["failed"] * 3, 1, [])
    again, ended = run(farm.build)
    assert ([b.error for b in again.builds], ended, entries()) == ([b.error for b in first.builds], [], [])


def test_a_nan_weight_is_refused_before_a_gpu_builds_and_even_if_its_engine_is_cached(gpu):
    graph = nan_weight(Path("m.onnx"))
    write_jobs({"m": model(graph)}, L4)
    result, ended = run(farm.build)
    assert (statuses(result), ended, entries()) == (["failed"], ["analyze"], [])
    assert '"w"' in result.builds[0].error and farm.plan().builds[0].error == result.builds[0].error
    write_jobs({"m": model(graph, analyze=False)}, L4)
    assert statuses(farm.build()) == ["built"]
    write_jobs({"m": model(graph)}, L4)
    result = farm.build()
    assert (statuses(result), entries()) == (["failed"], [])
    assert 'Withdrawn from channel "latest": m fp32 for ' in result.builds[0].error


def test_a_fault_withdraws_the_published_engines_that_share_it_and_no_others():
    def left(**options):
        write_jobs({"m": model(graph, **options)})
        assert statuses(farm.build()) == ["failed"]
        return [entry.precision for entry in entries()]

    graph, narrow = overflowing_output(Path("m.onnx")), {"io_precision": {"y": "fp16"}}
    write_jobs({"m": model(graph, precision="fp32")})
    farm.build()
    write_jobs({"m": model(graph, precision="fp16", analyze=False, **narrow)})
    farm.build()
    assert sorted(left(precision="fp32", **narrow)) == ["fp16", "fp32"]
    assert left(precision="fp16", **narrow) == ["fp32"]

    write_jobs({"m": model(nan_weight(graph), precision="fp32", analyze=False)})
    farm.build()
    assert left(precision="fp16") == []


@pytest.mark.parametrize(
    ("graph", "keys", "computes_in"),
    [
        (overflowing_output, {}, "fp32"),
        (graphs.matmul, {"analyze": False, "keep_fp32": ["*"]}, "fp32"),
        (graphs.matmul, {"precision": "bf16", "keep_fp32": ["*"]}, "fp32"),
        (graphs.matmul, {}, None),
    ],
)
def test_an_engine_with_no_node_in_16_bits_keeps_its_slot_and_says_so(graph, keys, computes_in):
    keys = {"precision": "fp16"} | keys
    write_jobs({"m": model(graph(Path("m.onnx")), **keys)})
    for _ in ("built", "cached"):
        farm.build()
        assert [(e.precision, e.computes_in, e.converted) for e in entries()] == [
            (keys["precision"], computes_in, True)
        ]
    for shown in (farm_cli("ls").out, Path(farm.report().path).read_text()):
        assert ("(computes in fp32)" in shown) == bool(computes_in)


def test_only_a_converted_engine_that_nothing_compared_is_kept_from_prod():
    graph = graphs.matmul(Path("m.onnx"))
    precisions = {"plain": ("fp32", False), "analysed": ("fp16", True), "raw": ("fp16", False)}
    write_jobs({name: model(graph, precision=each, analyze=on) for name, (each, on) in precisions.items()})
    farm.build()
    assert "raw fp16 for desktop was converted" in farm_cli("promote", "latest", "prod", code=2).err
    assert farm.promote("latest", "prod", models="plain,analysed").warnings == ()


def test_analyze_and_a_submit_tell_what_is_unmeasured_or_gains_nothing():
    write_jobs({"m": model(overflowing_output(Path("m.onnx")), precision="fp16")})
    for _ in ("built", "cached"):
        assert 'Warning: Model "m" in fp16: Every node stays in fp32' in farm_cli("build").err
    write_jobs({"m": model(graphs.unsupported(Path("plugin.onnx")), precision="fp16")})
    result = farm.analyze()
    assert result.ok and result.analyses[0].status == "unmeasured"
    x, y = (graphs.tensor(name, graphs.FLOAT, ["n", 4]) for name in "xy")
    nodes = [graphs.node("Sub", ["x", "x"], ["zero"]), graphs.node("Div", ["zero", "zero"], ["y"])]
    write_jobs({"m": model(graphs.save(Path("nan.onnx"), nodes, [x], [y], {}), precision="fp16")})
    assert 'Warning: Model "m" in fp16 is unmeasured' in farm_cli("build").err


def test_analyze_refuses_an_opened_batch_that_mixes_rows():
    mixing = exports.batch_of_one(Path("m.onnx"), exports.node("Softmax", "h", "y", axis=0))
    models = {"mixing": mixing, "fine": exports.batch_of_one(Path("fine.onnx"))}
    write_jobs(
        {name: {"onnx": str(path), "shapes": {"x": ["1x4", "2x4", "8x4"]}} for name, path in models.items()}
    )
    bad, fine = farm.analyze(out="out").analyses
    assert (bad.status, fine.status) == ("failed", "passed") and 'output "y" differs' in bad.error
    assert [path.name for path in Path("out").iterdir()] == ["fine"]


def test_a_pattern_that_matches_nothing_fails_the_plan():
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), precision="fp16", keep_fp32=["MatMull"])})
    error = farm_cli("plan", code=2).err
    assert "jobs/job.yaml:2" in error and '"MatMull"' in error and '"MatMul"' in error


def test_a_graph_too_large_to_analyse_stops_only_the_engine_that_depends_on_it(monkeypatch):
    monkeypatch.setattr("farm.graph.accuracy.memory.available_memory", lambda: 0)
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), precision=["fp16", "fp32"])})
    ran = farm_cli("build", "--json", code=1)
    half, full = ran.json["builds"]
    assert "too large" in half["error"] and "analyze: false" in half["error"]
    assert (full["status"], full["analysis"]) == ("built", None) and "was not analysed" in ran.err


def test_samples_and_what_is_made_of_them_stay_out_of_the_blobs_that_devices_read(gpu):
    secret = np.random.default_rng(7).standard_normal((2, 64), dtype=np.float32)
    np.savez("samples.npz", x=secret)
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), verify={"inputs": "../samples.npz"})}, L4)
    assert "1 of 1 engine was checked on a GPU with real inputs." in farm_cli("build").out
    (entry,) = entries()
    assert (entry.verify.inputs, entry.verify.private_inputs.sha256) == (None, hash_file(Path("samples.npz")))
    assert (entry.analysis.inputs, entry.checks[0].inputs) == ("samples", "samples")
    backend = open_store(None).backend
    holders = [info.key for info in backend.list("") if secret.tobytes() in backend.read(info.key).data]
    assert len(holders) == 2 and all(key.startswith(layout.PRIVATE) for key in holders)
    farm.mirror(".farm/store", "copy")
    (report,) = farm.verify(store="copy", recheck=True).engines
    assert "mirror leaves them out" in report.error and not report.withdrawn


def test_a_submit_says_that_its_engines_have_never_run():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), precision=["fp16", "fp32"])})
    printed = farm_cli("build").out
    assert "2 of 2 engines have never run on a GPU." in printed and printed.count("never run") == 3


def test_analyze_writes_the_graphs_that_tensorrt_gets_and_a_submit_reuses_its_work():
    big = graphs.matmul(Path("big/m.onnx"), sidecar="weights.bin")
    models = {"m": model(overflowing(Path("m.onnx")), precision="fp16"), "big": model(big)}
    write_jobs(models | {"bad": model(nan_weight(Path("nan.onnx"))), "off": model(big, analyze=False)})
    ran = farm_cli("analyze", "--out", "out", code=1)
    assert "Kept in fp32: " in ran.out and '"w"' in ran.err
    result, ended = run(farm.analyze)
    assert ([each.status for each in result.analyses], ended) == (
        ["passed", "passed", "failed", "skipped"],
        [],
    )
    assert hash_file(Path("out/big/fp32/weights.bin")) == hash_file(Path("big/weights.bin"))
    onnx.checker.check_model("out/m/fp16/model.onnx", full_check=True)
    assert not Path("out/bad").exists()
    assert run(farm.build, models="m")[1] == ["build"]
    (built,) = entries()
    write_jobs({"same": model("out/m/fp16/model.onnx", analyze=False)})
    farm.build(channel="by-hand")
    assert entries(channel="by-hand")[0].sha256 == built.sha256
