"""`farm.load`: from a store to an engine."""

from unittest.mock import Mock

import numpy as np
import pytest

import farm
from farm.api import load as load_module
from farm.errors import BadInput, GpuError, NoEngineFits
from farm.records import SideFile
from farm.system.cuda import visible_gpus
from farm.system.tensorrt_version import loaded_version
from tests.support.gpu_engines import RUNTIME, adder, adder_profile, build_engine
from tests.support.releases import RTX_4090, make_entry, publish

DEVICE = RTX_4090 | {"cuda": 13, "runtimes": {"tensorrt-rtx": "1.7.1.116"}}


@pytest.fixture
def no_gpu_needed(monkeypatch):
    """In place of an engine, what it would be made from. Files that say `broken` do not load."""

    def engine(path, entry, **options):
        if path.read_bytes().startswith(b"broken"):
            raise GpuError(path.read_text())
        return Mock(entry=entry, options=options)

    monkeypatch.setattr(load_module, "Engine", engine)


def test_the_next_engine_is_tried_when_one_does_not_load(store, no_gpu_needed, caplog):
    publish(store, make_entry(store, b"broken half"), make_entry(store, b"good", precision="fp32", rank=1))
    assert farm.load("m", store=store, device=DEVICE).entry.precision == "fp32"
    assert "m fp16 for t did not load: broken half" in caplog.text


def test_every_failure_is_reported_when_none_loads(store, no_gpu_needed):
    publish(store, make_entry(store, b"broken a"), make_entry(store, b"broken b", precision="fp32", rank=1))
    with pytest.raises(NoEngineFits, match=r"fp16 for t did not load: broken a\n  m fp32 .*: broken b"):
        farm.load("m", store=store, device=DEVICE)


def test_only_plugins_among_the_side_files_are_loaded(store, no_gpu_needed):
    files = tuple(
        SideFile(**store.put_bytes(name.encode()).to_json(), name=name, plugin=name.endswith(".so"))
        for name in ("labels.txt", "nms.so")
    )
    publish(store, make_entry(store, files=files))
    options = farm.load("m", store=store, device=DEVICE, allow_host_code=True).options
    assert [path.read_text() for path in options["plugins"]] == ["nms.so"]
    assert options["files"]["labels.txt"].read_text() == "labels.txt"


def test_nothing_is_built_unless_asked(store):
    publish(store, make_entry(store, built_for={"cc": ("8.6",)}))
    with pytest.raises(NoEngineFits, match=r"8\.6"):
        farm.load("m", store=store, device=DEVICE)
    with pytest.raises(BadInput, match="cannot go with manifest or offline"):
        farm.load("m", store=store, device=DEVICE, build_if_missing=True, offline=True)
    for option in ("target", "variant"):
        with pytest.raises(BadInput, match="cannot go with target or variant"):
            farm.load("m", store=store, build_if_missing=True, **{option: "x"})


@pytest.mark.gpu
def test_an_entry_that_describes_no_tensors_runs_after_a_better_one_fails(store, tmp_path):
    data = build_engine(adder(tmp_path / "g.onnx"), adder_profile()).read_bytes()
    here = {"runtime": RUNTIME, "version": loaded_version(RUNTIME), "cc": (visible_gpus()[0].cc,)}
    good = make_entry(store, data, precision="fp32", rank=1, built_for=here, imported=True)
    publish(store, make_entry(store, data[:200], built_for=here), good)
    engine = farm.load("m", store=store)
    x = np.ones((2, 3), np.float32)
    assert engine.entry == good
    assert engine.profiles[0]["a"].max == (64, 3)
    np.testing.assert_array_equal(engine({"a": x, "b:0": x})["sum"], 2 * x)
