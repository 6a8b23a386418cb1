"""Triton repositories, held against Triton's own schema. No Triton server runs here."""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format

import farm
from farm.records import Range
from farm.util.files import cache_root
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, L4, ranged, side_file, tensor, two_parts
from tests.support.releases import make_entry, publish

BATCHED = {"inputs": (tensor("x", -1, -1),), "outputs": (tensor("y", -1, 8),), "batch_axis": True}
# Ends with no clean-up before the rename with this number.
DYING = """
import itertools, os, sys, farm
count = itertools.count()
sys.addaudithook(lambda event, _: event == "os.rename" and next(count) == int(sys.argv[1]) and os._exit(9))
farm.pull("t5", store="store", target="t", triton="models")
"""


def put(store, data=b"engine", **fields):
    publish(store, make_entry(store, data, built_for=CLASSIC_L4, **fields))


def pull(models="m", **options):
    return farm.pull(models, store="store", target="t", triton="models", **options)


def seen_by_triton():
    return sorted(path.name for path in Path("models").iterdir() if path.is_dir())


def batches(name, low, high):
    return {name: Range(min=(low, 1), opt=(low, 8), max=(high, 8))}


@pytest.fixture
def config(store, schema):
    def pulled(**fields):
        publish(store, make_entry(store, built_for=CLASSIC_L4, **{"batch_axis": True} | fields))
        [result] = farm.pull("m", store=store, device=L4, triton="models").pulled
        assert (
            result.path == Path("models/m/1/model.plan").absolute() and result.path.read_bytes() == b"engine"
        )
        return text_format.Parse(Path("models/m/config.pbtxt").read_text(), schema.ModelConfig())

    return pulled


def test_a_batched_model(config, schema, store):
    name = 'ids "\\é"\n'
    found = config(
        inputs=(tensor(name, -1, -1, dtype="int64"),),
        outputs=(tensor("states", -1, -1, 384, dtype="bfloat16"), tensor("score", -1)),
        profiles=(batches(name, 1, 4), batches(name, 5, 32)),
        files=(side_file(store, "labels.txt"),),
    )
    assert (found.name, found.platform, found.max_batch_size) == ("m", "tensorrt_plan", 32)
    assert (found.input[0].name, found.input[0].data_type, found.input[0].dims) == (
        name,
        schema.TYPE_INT64,
        [-1],
    )
    assert [list(output.dims) for output in found.output] == [[-1, 384], [1]]
    assert found.output[1].HasField("reshape") and found.instance_group[0].profile == ["0", "1"]
    assert Path("models/m/labels.txt").is_file()


def test_no_batching_unless_every_tensor_has_the_batch(config):
    x, y, profiles = (tensor("x", -1, 8),), (tensor("y", -1, 8),), (batches("x", 1, 8),)
    assert config(inputs=x, outputs=(tensor("y", 1, 8),), profiles=profiles).max_batch_size == 0
    assert config(inputs=x, outputs=y, profiles=(batches("x", 2, 8),)).input[0].dims == [-1, 8]
    assert config(inputs=x, outputs=y, profiles=profiles, batch_axis=False).max_batch_size == 0
    size = tensor("size", 2, dtype="int64", shape_tensor=True)
    assert config(inputs=(*x, size), outputs=y, profiles=profiles).input[1].is_shape_tensor
    assert config(inputs=x, outputs=(size,), profiles=profiles).output[0].is_shape_tensor
    assert not config().input and config().max_batch_size == 1


def test_what_triton_cannot_serve(store):
    publish(store, make_entry(store))
    with pytest.raises(farm.NoEngineFits, match="Triton"):
        farm.pull("m", store=store, device=DEVICE, triton="models")
    publish(store, make_entry(store, built_for=CLASSIC_L4, inputs=(tensor("t"),)))
    with pytest.raises(farm.NoEngineFits, match='has "t" as a scalar'):
        farm.pull("m", store=store, device=L4, triton="models")
    put(store, files=(side_file(store, "2/notes.txt"),))
    with pytest.raises(farm.NoEngineFits, match="a name that Triton's layout needs"):
        pull()
    assert not Path("models").exists()


def test_a_forward_compatible_engine_names_the_servers_flag(store):
    publish(store, make_entry(store, built_for=CLASSIC_L4 | {"forward_compatible": True, "host_code": True}))
    ran = farm_cli(
        "pull", "m", "--store", "store", "--target", "t", "--triton", "models", "--allow-host-code"
    )
    assert "version-compatible=true" in ran.err


def test_the_printed_flags_can_be_pasted_into_a_shell(store):
    files = tuple(side_file(store, name).model_copy(update={"plugin": True}) for name in ("a.so", "b.so"))
    publish(store, make_entry(store, built_for=CLASSIC_L4, files=files))
    ran = farm_cli(
        "pull", "m", "--store", "store", "--target", "t", "--triton", "my models", "--allow-host-code"
    )
    told = " ".join(ran.err.split())
    flag, *_ = shlex.split(told.partition("start Triton with:")[2].partition("Triton opens")[0])
    paths = flag.removeprefix("--backend-config=tensorrt,plugins=").split(";")
    assert paths == [str(Path("my models/m", name).absolute()) for name in ("a.so", "b.so")]
    assert "must register itself" in told


def test_an_import_is_not_batched(store, schema, caplog):
    def pulled(graph):
        caplog.clear()
        farm.import_engine("a.engine", model="m", precision="fp16", device=L4, store=store, onnx=graph)
        farm.pull("m", store=store, device=L4, triton="models")
        return text_format.Parse(Path("models/m/config.pbtxt").read_text(), schema.ModelConfig())

    Path("a.engine").write_bytes(b"ftrt" + bytes(60))
    assert pulled(None).max_batch_size == 1 and "a batch of 1" in caplog.text
    found = pulled(graphs.relu("m.onnx"))
    assert [(each.name, each.dims, each.data_type) for each in found.input] == [
        ("x", [-1, 4], schema.TYPE_INVALID)
    ]
    assert (found.max_batch_size, list(found.output)) == (0, [])
    assert "a batch of 1" not in caplog.text and "leaves open" in caplog.text
    assert pulled(graphs.shape_tensor("m.onnx")).input[1].is_shape_tensor and "Triton" not in caplog.text


def test_a_batch_that_only_some_shapes_take_is_not_offered(store, config, caplog):
    found = config(**BATCHED, profiles=(ranged("x", (1, 32), (1, 128)), ranged("x", (1, 4), (1, 512))))
    assert found.max_batch_size == 4 and "takes fewer shapes in Triton" in caplog.text
    assert found.parameters["execution_context_allocation_strategy"].string_value == "ON_PROFILE_CHANGE"
    with pytest.raises(farm.NoEngineFits, match="takes batch size 1 to 4, not 8"):
        pull(batch_size=8)


def test_the_users_settings_and_their_files_outlast_every_pull(store, schema):
    config, labels = Path("models/m/config.pbtxt"), Path("models/m/my/labels.txt")
    labels.parent.mkdir(parents=True)
    labels.write_text("cat")
    config.write_text(
        'instance_group { count: 3 } dynamic_batching {} output { name: "y" label_filename: "my/labels.txt" }'
    )
    events = farm.watch("m", store=store, target="t", triton="models", interval=0.01, health_check="true")
    for version, most in enumerate((4, 16), 1):
        put(store, bytes(most), **BATCHED, profiles=(ranged("x", (1, most), (8,)),))
        assert next(events).event == "changed"
        found = text_format.Parse(config.read_text(), schema.ModelConfig())
        assert Path(f"models/m/{version}/model.plan").read_bytes() == bytes(most)
        assert (found.max_batch_size, found.instance_group[0].count) == (most, 3)
        assert found.HasField("dynamic_batching") and labels.read_text() == "cat"

    config.write_text(config.read_text().replace("count: 3", "count : 2"))
    times = [path.stat().st_ctime_ns for path in (config, labels, config.parent)]
    assert not pull().changed
    assert times == [path.stat().st_ctime_ns for path in (config, labels, config.parent)]


def test_a_broken_config_is_left_as_it_is(store):
    put(store, b"a")
    pull()
    Path("models/m/config.pbtxt").write_text("dynamic_batching {")
    put(store, b"b")
    with pytest.raises(farm.BadInput, match=r"config\.pbtxt:1: did not expect the end"):
        pull()
    assert Path("models/m/config.pbtxt").read_text() == "dynamic_batching {"
    assert Path("models/m/1/model.plan").read_bytes() == b"a"


def test_triton_sees_nothing_of_a_release_that_is_being_checked(store):
    check = 'find . -path "./models/*" ! -type f > seen; (cd "$FARM_MODEL_DIR"; cat 1/* *.pbtxt) > new'
    put(store, b"a")
    pull(health_check=check)
    assert Path("seen").read_text() == "" and Path("new").read_text().startswith('aname: "m"')
    before = Path("models/m").stat().st_ctime_ns
    put(store, b"b")
    assert pull(health_check=f"{check}; false").held_back
    assert Path("seen").read_text().split() == ["./models/m", "./models/m/1"]
    assert Path("models/m").stat().st_ctime_ns == before
    pull(health_check='echo spoilt > "$FARM_ENGINE"')
    assert Path("models/m/1/model.plan").read_bytes() == b"b"
    assert not list(Path("models").glob(".farm-stag*"))


def test_each_part_is_a_model(store, schema):
    publish(store, *two_parts(store, b"a", built_for=CLASSIC_L4))
    pull("t5")
    assert seen_by_triton() == ["t5.decoder", "t5.encoder"]
    for name in seen_by_triton():
        assert (
            text_format.Parse(Path("models", name, "config.pbtxt").read_text(), schema.ModelConfig()).name
            == name
        )
        assert sorted(os.listdir(f"models/{name}")) == ["1", "config.pbtxt", "entry.json", "tokenizer.json"]


def test_the_pull_after_a_killed_one_has_all_parts_of_one_release_with_no_store_and_no_cache(store):
    publish(store, *two_parts(store, b"a", built_for=CLASSIC_L4))
    pull("t5")
    shutil.copytree("models", "old")
    publish(store, *two_parts(store, b"b", built_for=CLASSIC_L4))
    releases = set()
    for count in itertools.count(step=4):
        shutil.rmtree("models")
        shutil.copytree("old", "models")
        code = subprocess.run([sys.executable, "-c", DYING, str(count)], check=False).returncode
        shutil.rmtree(cache_root())
        [release] = {part.path.read_bytes()[:1] for part in pull("t5", offline=True).pulled}
        assert seen_by_triton() == ["t5.decoder", "t5.encoder"] and not list(
            Path("models").glob(".farm-stag*")
        )
        releases.add((code, release))
        if code != 9:
            break
    assert releases == {(9, b"a"), (9, b"b"), (0, b"b")}
