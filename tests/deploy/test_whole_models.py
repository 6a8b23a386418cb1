"""Pulling a model of several parts."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import farm
from farm.errors import IntegrityError, NoEngineFits
from farm.records import Manifest
from tests.deploy.test_pull import contents
from tests.deploy.test_updates import text
from tests.support.cli import farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, L4, parts, release_only, side_file
from tests.support.releases import make_entry, write_as_older_farm

pull = partial(farm.pull, device=DEVICE, store="store", out="out")


def files(folder="out"):
    return {name: data.decode() for name, data in contents(folder).items() if not name.endswith("entry.json")}


def whole(version):
    return {
        "t5/tokenizer/vocab.txt": f"vocab {version}",
        **{f"t5/{part}/model.engine": f"{part} {version}" for part in ("encoder", "decoder")},
        **{f"t5/{part}/own.txt": f"{part}'s {version}" for part in ("encoder", "decoder")},
    }


@pytest.mark.parametrize("name", ["t5", "t*", "all"])
def test_one_folder_has_the_side_files_and_a_folder_for_each_part(store, name):
    release_only(store, *parts(store, 1))
    found = farm_cli("pull", name, "--store", "store", "--device", DEVICE, "--out", "out", "--json").json
    assert files() == whole(1) and json.loads(text("out/t5/decoder/entry.json"))["model"] == "t5.decoder"
    [model] = found["models"]
    assert (model["name"], model["engines"]) == ("t5", ["t5.encoder", "t5.decoder"])
    assert Path(model["folder"]).samefile("out/t5")
    assert found["pulled"][0]["files"]["tokenizer/vocab.txt"] == model["files"]["tokenizer/vocab.txt"]


def test_each_hook_runs_once_and_sees_all_parts(store):
    check = 'echo "$FARM_PARTS" >> checked; cd "$FARM_MODEL_DIR"; cat */model.engine | grep -qv bad'
    update = partial(pull, "t5", health_check=check, on_change="echo $FARM_MODEL $FARM_CHANGED >> announced")
    release_only(store, *parts(store, 1))
    update()
    assert list(json.loads(text("checked"))) == ["encoder", "decoder"] and text("announced") == "t5 t5\n"
    release_only(store, *parts(store, 2, data={"decoder": b"bad"}))
    assert update().held_back.sequence == 2 and files() == whole(1)


def test_parts_of_two_releases_are_never_put_together(store):
    release_only(store, *parts(store, 1))
    pull("t5")
    mixed = Manifest().with_engines([parts(store, 2)[0], parts(store, 1)[1]])
    write_as_older_farm(store, "latest", mixed)
    with pytest.raises(NoEngineFits, match="other parts do not"):
        pull("t5")
    assert files() == whole(1)


@pytest.mark.parametrize("name", ["t5", "t5.*"])
def test_a_wrong_part_is_replaced_by_its_earlier_build(store, name):
    release_only(store, *parts(store, 1))
    rebuilt = parts(store, 1, data={"decoder": b"wrong"})
    release_only(store, *rebuilt)
    pull(name)
    farm.rm("t5", engine=rebuilt[1].sha256, store=store)
    result = pull(name)
    assert {each.path.read_text() for each in result.pulled} == {"encoder 1", "decoder 1"}
    assert (result.sequence, result.held_back.sequence) == (1, 3)


def test_a_part_that_is_named_has_a_folder_of_its_own_as_before(store):
    release_only(store, *parts(store, 1))
    assert [each.engine.model for each in pull("t5.*").pulled] == ["t5.decoder", "t5.encoder"]
    assert files("out/t5.encoder") == {
        "model.engine": "encoder 1",
        "own.txt": "encoder's 1",
        "tokenizer/vocab.txt": "vocab 1",
    }
    assert not Path("out/t5").exists()


@pytest.mark.parametrize("pattern", ["all", "t*"])
def test_a_pattern_keeps_parts_up_to_date_where_a_folder_has_them(store, pattern):
    release_only(store, *(make_entry(store, model=f"t5.{name}") for name in ("encoder", "decoder")))
    pull(pattern)
    for version in (1, 2):
        release_only(store, *parts(store, version))
        pull(pattern)
        assert text("out/t5.encoder/model.engine") == f"encoder {version}" and not Path("out/t5").exists()
    shutil.rmtree("cache")
    assert len(pull(pattern, offline=True).models) == 2
    pull("t5")
    assert [model.chosen.name for model in pull(pattern).models] == ["t5"]


@pytest.mark.parametrize("with_record", [True, False])
def test_a_model_turns_from_one_graph_into_parts_and_back(store, with_record):
    single = make_entry(store, b"one graph", model="t5", files=(side_file(store, "encoder", b"a file"),))
    only_one = {"t5/model.engine": "one graph", "t5/encoder": "a file"}
    for entries, expected in (([single], only_one), (parts(store, 1), whole(1)), ([single], only_one)):
        release_only(store, *entries)
        assert pull("t5").changed and files() == expected
        shutil.rmtree("cache")
        if not with_record:
            os.remove("out/.farm-pull.json")
        assert not pull("t5", offline=True).changed


def test_only_what_is_new_is_downloaded_and_a_damaged_part_is_mended(store):
    release_only(store, *parts(store, 1))
    pull("t5")
    release_only(store, *parts(store, 1, data={"decoder": b"other shapes"}))
    assert [each.downloaded_bytes for each in pull("t5").pulled] == [0, len("other shapes")]
    Path("out/t5/tokenizer/vocab.txt").write_text("edited")
    assert pull("t5", offline=True).changed and text("out/t5/tokenizer/vocab.txt") == "vocab 1"


def test_a_side_file_cannot_take_the_place_of_a_part(store):
    entries = parts(store, 1)
    described = entries[0].whole.model_copy(update={"files": (side_file(store, "encoder/model.engine"),)})
    release_only(store, *(entry.model_copy(update={"whole": described}) for entry in entries))
    with pytest.raises(IntegrityError, match="is taken"):
        pull("t5")


def test_triton_gets_each_part_as_a_model_and_loses_those_that_are_gone(store):
    update = partial(farm.pull, "t5", store=store, device=L4, triton="repo")
    for names in (("encoder", "decoder"), ("encoder", "head")):
        release_only(store, *parts(store, 1, names, built_for=CLASSIC_L4))
        update()
        assert {path.parts[1] for path in Path("repo").glob("*/1/model.plan")} == {f"t5.{n}" for n in names}


def test_coverage_has_a_row_for_each_part(store):
    release_only(store, *parts(store, 1))
    assert [row.model for row in farm.coverage(DEVICE, store=store).coverage] == ["t5.encoder", "t5.decoder"]
