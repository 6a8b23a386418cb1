"""Models of several parts, built for real: no command leaves a channel with half of one."""

from pathlib import Path

import pytest

import farm
from farm.api.verify import _updated
from farm.checks.verdicts import Verdicts
from farm.deploy.choose import EngineQuery, choose_parts
from farm.records import Manifest
from farm.store.channels import read_channel
from farm.store.signing import Keys
from farm.store.store import open_store
from farm.store.task_cache import TaskCache
from farm.util.hashing import hash_file
from tests.driver.test_failures import verdict
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import DESKTOP, entries, model, statuses, write_jobs
from tests.support.releases import write_as_older_farm
from tests.support.toolchains import rtx_version

TWO = {"a": {"runtime": "tensorrt-rtx", "cc": [8.6]}, "b": {"runtime": "tensorrt-rtx", "cc": [8.9]}}


def export(run, parts=("encoder", "decoder")):
    """Write the graphs and the tokenizer of a training run, and return what a device should get of it."""
    for part in parts:
        graphs.matmul(Path("t5", f"{part}.onnx"), seed=10 * run + len(part) + (part == "encoder"))
    Path("t5/tokenizer.json").write_text(f"run {run}")
    found = {path.stem: hash_file(path) for path in Path("t5").iterdir()}
    return {name: found[name] for name in ("encoder", "decoder", "tokenizer")}


def job(targets=DESKTOP, encoder=None, decoder=None, others=None, **keys):
    parts = {"encoder": encoder, "decoder": decoder}
    parts = {name: {"onnx": f"t5/{name}.onnx", **(own or {})} for name, own in parts.items()}
    t5 = {"dims": {"n": [1, 2, 4]}, "files": ["../t5/*.json"], "parts": parts, **keys}
    write_jobs({"t5": t5, **(others or {})}, targets)


def chosen(channel="latest", cc="8.9", **asked):
    device = farm.Device(cc=cc, runtimes={"tensorrt-rtx": rtx_version()})
    choices = choose_parts(entries(channel=channel), "t5", EngineQuery(device, **asked))
    return {each.ranked[0].part_name: each.ranked[0] for each in choices if each.ranked}


def served(*where, **asked):
    """The hashes of the graphs and the tokenizer that a device would get."""
    parts = chosen(*where, **asked)
    found = {name: entry.source.sha256 for name, entry in parts.items()}
    for (tokenizer,) in {entry.files for entry in parts.values()}:
        assert found.setdefault("tokenizer", tokenizer.sha256) == tokenizer.sha256
    return found


def slots(channel="latest"):
    return sorted(f"{e.part_name or e.model} {e.precision} {e.target}" for e in entries(channel=channel))


@pytest.mark.parametrize("partial", [False, True])
def test_a_part_that_fails_to_build_holds_the_others_and_the_side_files(partial):
    first = export(1)
    job()
    farm.build()
    assert served() == first and [entry.model for entry in entries()] == ["t5.decoder", "t5.encoder"]
    export(2)
    graphs.unsupported(Path("t5/decoder.onnx"))
    job(decoder={"analyze": False})
    result = farm.build(allow_partial=partial)
    assert statuses(result) == ["built", "failed"] and ("t5" in result.held) != partial
    assert served() == first and {entry.stale for entry in entries()} == {partial}


def test_allow_partial_publishes_only_the_precisions_in_which_every_part_was_built():
    export(1)
    bad = graphs.unsupported(Path("bad.onnx")).absolute()
    onnx = {"fp16": str(bad), "fp32": "../t5/decoder.onnx"}
    job(precision=["fp16", "fp32"], decoder={"onnx": onnx, "analyze": False})
    said = farm_cli("build", "--allow-partial", code=1).err
    assert "t5.encoder fp16 for desktop is not published where it would be without t5.decoder" in said
    assert slots() == ["decoder fp32 desktop", "encoder fp32 desktop"]


@pytest.mark.parametrize("name", ["t5", "t5.decoder", "*.encoder", "t5.*"])
def test_promote_rollback_and_rm_move_the_whole_model_by_any_of_its_names(name):
    first = export(1)
    job(others={"other": model(graphs.relu(Path("other.onnx")))})
    farm.build()
    farm.promote("latest", "prod")
    second = export(2)
    farm.build()
    farm.promote("latest", "prod", models=name)
    assert served("prod") == second
    farm.rollback(channel="prod", models=name)
    assert served("prod") == first
    farm.rollback(channel="prod", models=name, to=2)
    assert served("prod") == second
    assert len(farm.rm(name, channel="prod").removed) == 2
    assert slots("prod") == ["other fp32 desktop"]


def test_a_failed_check_withdraws_every_part_for_that_precision_and_cc():
    export(1)
    job(precision=["fp16", "fp32"])
    farm.build()
    decoder = chosen()["decoder"]
    verdict(decoder, "8.6")
    assert not farm.build().ok
    assert {(e.precision, e.built_for.cc) for e in entries()} == {
        ("fp16", ("8.9",)),
        ("fp32", ("8.6", "8.9")),
    }
    assert [entry.precision for entry in chosen(cc="8.6").values()] == ["fp32"] * 2
    verdict(decoder, "8.9")
    assert not farm.build("t5.decoder").ok
    assert slots() == ["decoder fp32 desktop", "encoder fp32 desktop"]
    # Taking away what failed is no release, so there is none to go back to.
    assert "no earlier release" in farm_cli("rollback", code=2).err


@pytest.mark.parametrize("partial", [False, True])
def test_a_part_of_one_precision_still_serves_the_other_precision_of_a_part_that_fails(partial):
    export(1)
    job(precision="fp32", decoder={"precision": ["fp32", "fp16"]})
    farm.build()
    decoder = chosen()["decoder"]
    for cc in decoder.built_for.cc:
        verdict(decoder, cc)
    if partial:
        farm.rm("t5")
    assert not farm.build(allow_partial=partial).ok
    assert slots() == ["decoder fp16 desktop", "encoder fp32 desktop"]
    assert len(chosen()) == 2 and chosen(precisions=("fp32",)) == {}


def test_a_check_of_one_part_gives_it_no_cc_back_that_another_part_has_lost():
    export(1)
    job()
    farm.build()
    verdict(chosen()["decoder"], "8.6")
    farm.build()
    store, engines = open_store(None), entries()
    left = _updated(
        Manifest().with_engines(engines), [chosen()["encoder"]], Verdicts(TaskCache(store, Keys()), engines)
    )
    assert [entry.built_for.cc for entry in left.engines] == [("8.9",)] * 2


def test_rm_of_one_engine_takes_its_fellows_for_that_target_and_precision():
    export(1)
    job(
        TWO | {"a": {"runtime": "tensorrt-rtx", "cc": [8.6], "precision": "fp16"}}, precision=["fp16", "fp32"]
    )
    farm.build()
    farm.rm("t5.decoder", engine=chosen(precisions=("fp32",))["decoder"].sha256)
    assert slots() == ["decoder fp16 a", "decoder fp16 b", "encoder fp16 a", "encoder fp16 b"]


def test_one_part_is_built_alone_only_where_the_rest_is_unchanged():
    first = export(1)
    job()
    assert "Adding t5.encoder" in farm_cli("build", "--models", "t5.decoder").err
    assert served() == first
    (build,) = farm.build("t5.decoder", batch_size=8).builds
    assert (build.model, build.variant, len(entries())) == ("t5.decoder", "batch8", 3)
    assert [entry.variant for entry in chosen(variants=("batch8",)).values()] == ["", "batch8"]

    # The variant has the same weights, so it takes the new tokenizer with the rest.
    second = export(2, parts=["encoder"])
    assert [build.model for build in farm.build("t5.encoder").builds] == ["t5.encoder"]
    assert served() == served(variants=("batch8",)) == second
    assert not farm.build().moved

    third = export(3)
    assert statuses(farm.build("t5.decoder")) == ["built", "built"]
    assert served() == third and len(entries()) == 2


@pytest.mark.parametrize(
    ("first", "then"), [({"batch_size": 4}, {}), ({"precision": "fp32"}, {"precision": "fp16"})]
)
def test_a_part_is_added_where_the_channel_has_it_only_in_another_variant_or_precision(first, then):
    export(1)
    job(precision=["fp16", "fp32"], analyze=False)
    farm.build(**first)
    assert {build.model for build in farm.plan("t5.decoder", **first).builds} == {"t5.decoder"}
    farm.build("t5.decoder", **then)
    assert len(chosen(precisions=("fp16",))) == 2


def test_a_variant_of_new_weights_leaves_no_part_without_the_job_files_shapes():
    first = export(1)
    job()
    farm.build()
    second = export(2)
    assert {build.variant for build in farm.build(batch_size=8).builds} == {"batch8"}
    assert statuses(farm.build("t5.decoder", batch_size=8)) == ["cached"]
    assert (served(), served(variants=("batch8",))) == (first, second)
    third = export(3, parts=["decoder"])
    farm.build("t5.decoder", batch_size=4)
    assert served() == served(variants=("batch4",)) == third


def test_other_targets_and_precisions_keep_a_whole_older_release():
    first = export(1)
    job(TWO, precision=["fp16", "fp32"])
    farm.build()
    second = export(2)
    farm.build(targets="b", precision="fp32")
    assert served() == second and served(precisions=("fp16",)) == served(target="a") == first
    assert sum(entry.stale for entry in entries()) == 6
    # Only the decoder changes now, so its fp32 engine has no encoder of its release left on "b".
    third = export(3, parts=["decoder"])
    farm.build(targets="b", precision="fp16")
    assert served() == third and served(target="a") == first
    assert [slot for slot in slots() if slot.endswith("b")] == [
        "decoder fp16 b",
        "encoder fp16 b",
        "encoder fp32 b",
    ]


def test_a_part_keeps_its_own_precision_and_a_device_takes_it():
    export(1)
    job(precision="fp16", decoder={"precision": "fp32"})
    assert [build.precision for build in farm.build(precision="fp16").builds] == ["fp16", "fp32"]
    assert [entry.precision for entry in chosen(precisions=("fp16",)).values()] == ["fp16", "fp32"]
    assert chosen(precisions=("bf16",)) == {}


def test_a_target_that_leaves_out_one_part_fails_and_publishes_nothing():
    export(1)
    job({"a": TWO["a"] | {"precision": "fp16"}}, precision="fp16", decoder={"precision": "fp32"})
    assert "would be without t5.decoder" in farm_cli("build", code=1).err
    assert entries() == []


def test_a_model_gains_and_loses_parts_between_releases():
    first = export(1)
    write_jobs({"t5": model("t5/encoder.onnx")}, TWO)
    farm.build()
    job(TWO)
    farm.build(targets="b")
    assert slots() == ["decoder fp32 b", "encoder fp32 b", "t5 fp32 a"]
    assert served() == first and list(chosen(target="a")) == [""]
    farm.build()
    write_jobs({"t5": {"dims": {"n": [1, 2, 4]}, "parts": {"encoder": {"onnx": "t5/encoder.onnx"}}}}, TWO)
    farm.build()
    assert slots() == ["encoder fp32 a", "encoder fp32 b"]
    farm.rollback(models="t5.encoder")
    assert served() == first
    write_jobs({"t5": model("t5/encoder.onnx")}, TWO)
    farm.build()
    assert slots() == ["t5 fp32 a", "t5 fp32 b"]


def test_models_that_were_published_apart_become_parts_with_no_build():
    first = export(1)
    write_jobs({f"t5.{part}": model(f"t5/{part}.onnx") for part in ("encoder", "decoder")})
    farm.build()
    farm.promote("latest", "prod")
    job()
    assert statuses(farm.build()) == ["cached"] * 2
    farm.promote("latest", "prod", models="t5.encoder")
    assert served("prod") == first


def test_no_lone_graph_or_import_takes_the_place_of_a_part():
    first = export(1)
    job()
    farm.build()
    lone = ["--models", f"t5.decoder={graphs.relu(Path('m.onnx'))}", "--dim", "n=1,2,4"]
    assert 'is a part of "t5"' in farm_cli("build", *lone, code=2).err
    Path("own.engine").write_bytes(open_store(None).get_bytes(chosen()["decoder"].sha256))
    device = {"cc": "8.9", "runtimes": {"tensorrt-rtx": rtx_version()}}
    options = {"precision": "fp16", "device": device, "target": "desktop"}
    for name, graph in [("t5.decoder", None), ("t5.decoder", "m.onnx"), ("t5", "t5/decoder.onnx")]:
        with pytest.raises(farm.BadInput, match="several parts"):
            farm.import_engine("own.engine", model=name, onnx=graph, **options)
    farm.import_engine("own.engine", model="t5.decoder", onnx="t5/decoder.onnx", **options)
    assert chosen(precisions=("fp16",))["decoder"].imported and served(precisions=("fp16",)) == first


def test_half_a_model_that_an_older_farm_left_is_not_promoted_and_blocks_nothing():
    first = export(1)
    job(others={"other": model(graphs.relu(Path("other.onnx")))})
    farm.build()
    store = open_store(None)
    half = (entry for entry in read_channel(store, "latest").manifest.engines if entry.model != "t5.decoder")
    write_as_older_farm(store, "latest", Manifest().with_engines(half), "rm")
    assert "without t5.decoder" in farm_cli("promote", "latest", "prod", code=2).err
    assert served() == {}
    farm.rm("other", channel="latest")
    assert statuses(farm.build("t5.encoder")) == ["cached"] * 2 and served() == first
