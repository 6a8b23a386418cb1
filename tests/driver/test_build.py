"""The driver with real TensorRT-RTX builds. `farm.build` is `submit` without Ray."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from onnx import TensorProto

import farm
from farm.store import layout
from farm.store.store import open_store
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import DESKTOP, entries, model, statuses, write_jobs
from tests.support.networks import bert_like
from tests.support.s3 import proxy_for
from tests.support.toolchains import OLD_RTX, interpreter, rtx_version, tool

TURING = {"turing": {"runtime": "tensorrt-rtx", "cc": 7.5}}


def test_an_entry_describes_its_engine(any_store):
    Path("labels.txt").write_text("cat\ndog\n")
    write_jobs({"m": model(graphs.int64(Path("m.onnx")), files=["../labels.txt"])})
    result = farm.build(store=any_store.url)
    (entry,) = entries(any_store)
    assert (result.sequence, statuses(result), result.builds[0].key) == (1, ["built"], entry.key)
    assert entry.built_for.cc == entry.unchecked == ("8.6", "8.9")
    assert (entry.built_for.runtime, entry.built_for.version) == ("tensorrt-rtx", rtx_version())
    assert [(t.name, t.dtype, t.shape) for t in entry.inputs] == [("ids", "int64", (-1,))]
    assert entry.profiles[0]["ids"].to_json() == {"min": [1], "opt": [2], "max": [4]}
    assert entry.source.sha256 == hash_file(Path("m.onnx"))
    assert any_store.get_bytes(entry.sha256)[:4] == b"vtrt"
    assert any_store.get_bytes(entry.files[0].sha256) == b"cat\ndog\n"
    again = farm.build(store=any_store.url)
    assert (again.manifest, again.sequence, statuses(again)) == (result.manifest, 1, ["cached"])


def test_the_recorded_command_gives_the_same_bytes_by_hand():
    """Also for the second profile, which a warm builder makes from the network that it has parsed."""
    bert_like(Path("model.onnx"))
    dims = [{"batch": [1, opt, 8], "sequence": [1, 16, 32]} for opt in (2, 4)]
    write_jobs({f"m{i}": {"onnx": "model.onnx", "dims": each} for i, each in enumerate(dims)})
    assert statuses(farm.build(concurrency=1)) == ["built", "built"]
    for entry in entries():
        program = Path(sys.executable).with_name(entry.command[0])
        environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}
        subprocess.run([program, *entry.command[1:]], env=environment, check=True, capture_output=True)
        assert hash_file(Path("model.engine")) == entry.sha256


def test_what_changes_a_key_and_what_does_not():
    graph = graphs.matmul(Path("a/model.onnx"), sidecar="weights.bin")
    write_jobs({"m": model(graph)})
    key = farm.build().builds[0].key

    def planned(models, targets=DESKTOP):
        write_jobs(models, targets)
        build = farm.plan().builds[0]
        return build.status, build.reason, build.key == key

    shutil.copytree("a", "elsewhere")
    reordered = {"pc": {"cc": ["sm_89", 8.6], "runtime": "tensorrt-rtx"}}
    assert planned({"renamed": model("elsewhere/model.onnx")}, reordered) == ("cached", None, True)
    retrained = graphs.matmul(Path("b/model.onnx"), seed=1, sidecar="weights.bin")
    assert hash_file(retrained) == hash_file(graph)
    for changed, reason in [
        (model(retrained), "changed: graph or weights"),
        (model(graph, dims={"n": [1, 2, 8]}), "changed: shapes"),
        (model(graph, builder={"optimization_level": 1}), "changed: builder options"),
    ]:
        assert planned({"m": changed}) == ("to-build", reason, False)
    older = {"desktop": DESKTOP["desktop"] | {"version": "1.5.0.114"}}
    reason = f"changed: TensorRT version ({rtx_version()} to 1.5.0.114)"
    assert planned({"m": model(graph)}, older) == ("to-build", reason, False)


def test_an_engine_for_more_gpus_counts_as_cached():
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({"m": model(graph)})
    key = farm.build().builds[0].key
    write_jobs({"m": model(graph)}, {"ada": {"runtime": "tensorrt-rtx", "gpu": "RTX 4090"}})
    for channel in ("latest", "empty"):
        (build,) = farm.build(channel=channel).builds
        assert (build.status, build.key) == ("cached", key)


def test_rebuild_and_a_lost_blob_build_again():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build()
    assert statuses(farm.build(rebuild=True)) == ["built"]
    store, (entry,) = open_store(None), entries()
    store.backend.delete(layout.blob_key(entry.sha256))
    assert farm.plan().builds[0].reason == "its engine is gone from the store"
    assert statuses(farm.build()) == ["built"]
    assert not store.missing([entry])


def test_a_failed_build_shows_its_cause_and_holds_back_only_its_model():
    models = {
        "good": model(graphs.relu(Path("good.onnx"))),
        "odd": model(graphs.unsupported(Path("odd.onnx"))),
    }
    write_jobs(models | {"gemm": model(graphs.matmul(Path("gemm.onnx")))}, DESKTOP | TURING)
    ran = farm_cli("build", "--json", code=1)
    builds = {(build["model"], *build["targets"]): build for build in ran.json["builds"]}
    assert builds["gemm", "desktop"]["status"] == "built"
    assert "FP32 GEMM is not supported" in builds["gemm", "turing"]["error"]
    odd = builds["odd", "desktop"]
    assert odd["error"].startswith('Frobnicate node "the_odd_one": ')
    assert f"farm logs {odd['key'][:12]}" in ran.err
    assert "Could not parse ONNX" in farm_cli("logs", odd["key"][:12]).out
    assert {entry.model for entry in entries()} == {"good"}
    assert statuses(farm.build("gemm", allow_partial=True)) == ["cached", "failed"]
    assert [entry.target for entry in entries() if entry.model == "gemm"] == ["desktop"]


def test_one_target_may_need_two_engines():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"t": {"runtime": "rtx", "cc": [7.5, 8.9]}})
    first = farm.build()
    assert [entry.built_for.cc for entry in entries()] == [("7.5",), ("8.9",)]
    assert farm.build().manifest == first.manifest


def test_slots_left_behind_are_stale_and_prune_drops_them():
    graph = graphs.matmul(Path("m.onnx"))
    write_jobs({"m": model(graph, precision=["fp16", "fp32"]), "other": model(graph)})
    farm.build()
    graphs.matmul(graph, seed=1)
    farm.build("m", precision="half")
    found = {(entry.model, entry.precision): (entry.rank, entry.stale) for entry in entries()}
    assert found == {("m", "fp16"): (0, False), ("m", "fp32"): (1, True), ("other", "fp32"): (0, False)}
    write_jobs({"m": model(graph, precision="fp16")})
    farm.build(prune=True)
    assert [(entry.model, entry.precision) for entry in entries()] == [("m", "fp16"), ("other", "fp32")]


def test_other_shapes_make_a_variant():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build(batch_size=2)
    farm.build(batch_size=8, static_batch=True)
    farm.build(dims=["n=1,3,9"], variant="odd")
    found = {entry.variant: entry.profiles[0]["x"].max[0] for entry in entries()}
    assert found == {"": 4, "batch8-static-batch": 8, "odd": 9}


def test_a_graph_alone_needs_no_job_file():
    graphs.relu(Path("my net, v2.onnx"))
    assert "--dim n=1,8,16" in farm_cli("build", "--models", "my net, v2.onnx", code=2).err
    farm_cli("build", "--models", "my net, v2.onnx", "--dim", "n=1,8,32")
    (entry,) = entries()
    assert (entry.model, entry.variant, entry.built_for.cc) == ("my-net-v2", "", ("8.6", "8.9", "12.0"))


def test_awkward_graphs_build_with_the_requested_profiles():
    def shaped(name, shape=("n", 4), **keys):
        return {"onnx": str(graphs.relu(Path(f"{len(models)}.onnx"), name, shape)), **keys}

    models = {}
    for name in ("onnx::Conv_1", "x[0]", "-x *?", "{x}", "é 'q'"):
        models[f"name{len(models)}"] = shaped(name, dims={"n": [1, 2, 4]})
    models["placeholder"] = shaped("x", (-1, 3, "?", "?"), shapes={"x": "1x3x48x192"})
    models["repeated"] = shaped("x", ("n", "side", "side"), shapes={"x": [1, 48, 192]})
    models["two"] = shaped("x", profiles=[{"dims": {"n": 1}}, {"dims": {"n": [2, 4, 8]}}])
    models["scalar"] = {"onnx": str(graphs.scalar(Path("scalar.onnx")))}
    sizes = {"size": {"min": [1, 1], "opt": [4, 4], "max": [8, 8]}}
    models["sized"] = {"onnx": str(graphs.shape_tensor(Path("sized.onnx"))), "values": sizes}
    models["double"] = model(
        graphs.relu(Path("d.onnx"), dtype=TensorProto.DOUBLE), truncate_long_and_double=True
    )
    models["long"] = model(graphs.int64(Path("long.onnx")), truncate_long_and_double=True)
    write_jobs(models)
    result = farm.build()
    assert [build.error for build in result.builds if build.error] == []
    by_model = {entry.model: entry for entry in entries()}
    for name in (name for name in models if name.startswith("name")):
        log = farm_cli("logs", name).out
        assert "max=[4, 4]" in log and "No shapes provided" not in log
    assert by_model["placeholder"].profiles[0]["x"].opt == (1, 3, 48, 192)
    assert [profile["x"].max for profile in by_model["two"].profiles] == [(1, 4), (8, 4)]
    assert {tensor.name: tensor.shape for tensor in by_model["scalar"].inputs} == {"x": (2, 4), "k": ()}
    assert [tensor.shape_tensor for tensor in by_model["sized"].inputs] == [False, True]
    assert {(t.dtype, t.source_dtype) for t in by_model["double"].inputs} == {("float32", "float64")}
    long = by_model["long"]
    assert (long.inputs[0].dtype, long.outputs[1].dtype, long.outputs[1].source_dtype) == (
        "int32",
        "int32",
        "int64",
    )


def test_init_writes_a_job_file_that_builds():
    graphs.relu(Path("models/a.onnx"), "x[0]", (-1, 3, "?", "?"), TensorProto.DOUBLE)
    graphs.shape_tensor(Path("models/b.onnx"))
    bert_like(Path("models/c.onnx"))
    for name in "abc":
        farm_cli("init", f"models/{name}.onnx")
    assert "sequence: [1, 128, 256]" in Path("jobs/c.yaml").read_text()
    assert "there already" in farm_cli("init", "models/a.onnx", code=2).err
    assert statuses(farm.build(precision="fp32")) == ["built"] * 3


def test_two_releases_in_one_submit_and_sticky_versions(monkeypatch, tmp_path):
    monkeypatch.setenv("FARM_TOOLCHAINS", interpreter(tmp_path / "old", tool("old-rtx")))
    graph, new = graphs.relu(Path("m.onnx")), rtx_version()

    def build(version, **options):
        write_jobs({"m": model(graph)}, {"t": {"runtime": "rtx", "cc": 8.9, "version": version}})
        result = farm.build(**options)
        return [(each.version, each.status) for each in result.builds]

    assert build(["1.6", new], channel="both") == [(OLD_RTX, "built"), (new, "built")]
    store = open_store(None)
    for entry in entries(channel="both"):
        assert ".".join(map(str, store.get_bytes(entry.sha256)[24:28])) == entry.built_for.version
    assert build("1.6") == [(OLD_RTX, "cached")]
    assert build("1") == [(OLD_RTX, "cached")]
    assert build("1", upgrade=True) == [(new, "cached")]
    assert [(entry.target_version, entry.built_for.version) for entry in entries()] == [("1", new)]


def test_a_build_that_no_toolchain_can_take_says_what_it_needs():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"l4": {"runtime": "tensorrt", "gpu": "L4"}})
    (build,) = farm_cli("submit", "--json", code=1).json["builds"]
    assert (build["status"], build["key"]) == ("unschedulable", None)
    assert "needs TensorRT and L4 (CC 8.9)" in build["error"]
    assert "no GPU" in build["error"]


def test_a_signer_builds_again_what_it_did_not_sign():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build(channel="open")
    farm.keygen("key")
    assert statuses(farm.build(sign_key="key")) == ["built"]
    assert statuses(farm.build(sign_key="key", channel="second")) == ["cached"]
    assert "is signed" in farm_cli("build", code=2).err
    farm_cli("build", "--sign-key", "key", "--channel", "open", code=4)
    ran = farm_cli("submit", "--detach", "--address", "http://127.0.0.1:9", "--sign-key", "key", code=2)
    assert "never leaves this machine" in ran.err


def test_a_signed_record_of_another_request_is_not_reused():
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({"a": model(graph), "b": model(graph, dims={"n": 3})})
    farm.keygen("key")
    farm.build(sign_key="key")
    backend = open_store(None).backend
    first, second = (info.key for info in backend.list(layout.BUILDS))
    backend.write(second, backend.read(first).data)
    assert sorted(statuses(farm.build(sign_key="key", channel="next"))) == ["built", "cached"]


@pytest.mark.slow
def test_a_thousand_cached_entries_take_few_requests(s3_url, s3_endpoint, monkeypatch):
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({f"m{number}": model(graph) for number in range(1000)})
    farm.build(store=s3_url)
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert statuses(farm.submit(store=s3_url)) == ["cached"] * 1000
    assert len(proxy.requests) < 30


def test_the_env_file_reaches_the_builder_and_no_log(monkeypatch, tmp_path):
    chatty = tmp_path / "chatty"
    chatty.write_text(
        f'#!/bin/sh\necho "secret is $SECRET" >&2\nPYTHONPATH={tool("old-rtx")} exec {sys.executable} "$@"\n'
    )
    chatty.chmod(0o755)
    monkeypatch.setenv("FARM_TOOLCHAINS", str(chatty))
    Path("vars").write_text('\ufeff# mine\r\nexport SECRET="hunter2-hunter2"\r\n')
    write_jobs(
        {"m": model(graphs.relu(Path("m.onnx")))}, {"t": {"runtime": "rtx", "cc": 8.9, "version": "1.6"}}
    )
    farm.build(env_file_path="vars")
    assert "secret is ***" in farm_cli("logs", "m").out
    assert not any(b"hunter2" in path.read_bytes() for path in Path(".farm").rglob("*") if path.is_file())


def test_a_plugin_is_loaded_and_shipped():
    import _ctypes

    shutil.copy(getattr(_ctypes, "__file__", None) or pytest.skip("needs any shared library"), "libmine.so")
    Path("broken.so").write_text("no library")
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({name: model(graph, builder={"plugins": [f"../{name}.so"]}) for name in ("libmine", "broken")})
    good, bad = farm.build().builds
    assert good.command[good.command.index("--plugins") + 1] == "./libmine.so"
    assert bad.status == "failed" and "broken.so" in bad.error
    (entry,) = entries()
    assert entry.built_for.host_code and [(file.name, file.plugin) for file in entry.files] == [
        ("libmine.so", True)
    ]
