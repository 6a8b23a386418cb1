"""Values that users' stores hold. If one changes, their engines are built or checked again."""

import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.checks.keys import check_basis, check_key
from farm.graph.info import Rewrites
from farm.graph.rewrite_cache import rewritten
from farm.planner.recipe import Compatibility, Hardware, Options, Platform, Recipe
from farm.records import Entry, Range, SideFile
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.jobs import write_jobs

PINNED = json.loads(Path(__file__).with_name("keys.json").read_text())
PLAIN = Recipe(
    "0" * 64,
    Rewrites(),
    ({"x": Range(min=(1, 4), opt=(2, 4), max=(4, 4))},),
    Options(),
    Hardware(),
    Platform("tensorrt", None, "x86_64"),
    Compatibility(),
)
CHANGES = {
    "graph": "1" * 64,
    "profiles": PLAIN.profiles * 2,
    "plugins": (SideFile(sha256="2" * 64, size=1, name="libmine.so", plugin=True),),
    "fixed": ("x",),
    "analysis": "5" * 64,
    "added": ({"x": Range(min=(3, 4), opt=(3, 4), max=(3, 4))},),
    "rewrites.half_norms": True,
    "rewrites.measured": True,
    "rewrites.faster_forms": True,
    "rewrites.activations_apart": True,
    "rewrites.fix_dims": (("x", 0, 1),),
    "rewrites.open_batch": ("x",),
    "rewrites.repairs": ("fold_constants",),
    "rewrites.io_types": (("x", "fp16"),),
    "rewrites.precision": "fp16",
    "rewrites.keep_fp32": ("Softmax",),
    "rewrites.truncate": True,
    "rewrites.quantised": "int8",
    "rewrites.calibrate": True,
    "rewrites.float_weights": True,
    "rewrites.unname_dims": ("?",),
    "options.strongly_typed": False,
    "options.precision_flag": "fp16",
    "options.tf32": False,
    "options.optimization_level": 5,
    "options.workspace": 1 << 30,
    "options.tactic_sources": ("cublas",),
    "options.extra_args": ("--sparse-weights",),
    "options.env": (("CUDA_MODULE_LOADING", "EAGER"),),
    "hardware.ccs": ("8.6", "8.9"),
    "hardware.gpu": "L4",
    "hardware.use_gpu": True,
    "platform.runtime": "tensorrt-rtx",
    "platform.os": "windows",
    "platform.arch": "aarch64",
    "platform.cross": True,
    "platform.cuda": 12,
    "platform.l4t": "36.4",
    "compatibility.forward": True,
    "compatibility.same_cc": True,
    "compatibility.ampere_plus": True,
}
L4 = {"runtime": "tensorrt", "gpu": "L4", "version": "10.16.1.11"}
JOBS = {
    "rtx": ({}, {"runtime": "tensorrt-rtx", "cc": [8.6, 8.9], "version": "1.7.1.116"}),
    "fp16": ({"precision": "fp16", "keep_fp32": ["Softmax"], "analyze": False}, L4),
    "fp16, analysed": ({"precision": "fp16"}, L4),
    "bf16": ({"precision": "bf16"}, L4),
    "weakly typed": ({"precision": "bf16", "builder": {"strongly_typed": False, "workspace": "1GiB"}}, L4),
    "truncated": ({"truncate_long_and_double": True}, L4),
    "compatible": ({}, L4 | {"forward_compatible": True, "same_cc_compatible": True, "cuda": 13}),
    "windows": ({}, L4 | {"os": "windows"}),
}
REWRITES = {
    "fp16": Rewrites(precision="fp16"),
    "bf16": Rewrites(precision="bf16", keep_fp32=("Softmax",)),
    "truncated": Rewrites(truncate=True, unname_dims=("n",)),
}


def embedding(path):
    """Its weights owe nothing to a random generator, whose numbers may change with NumPy."""
    table = np.linspace(-2, 2, 64 * 16, dtype=np.float32).reshape(64, 16)
    nodes = [
        graphs.node("Gather", ["table", "ids"], ["rows"], "gather"),
        graphs.node("MatMul", ["rows", "w"], ["scores"], "product"),
        graphs.node("Softmax", ["scores"], ["y"], "softmax"),
    ]
    ids, y = graphs.tensor("ids", graphs.INT64, ["n"]), graphs.tensor("y", graphs.FLOAT, ["n", 64])
    return graphs.save(path, nodes, [ids], [y], {"table": table, "w": table.T})


def changed(name):
    part, _, field = name.partition(".")
    value = replace(getattr(PLAIN, part), **{field: CHANGES[name]}) if field else CHANGES[name]
    return replace(PLAIN, **{part: value})


def planned_key(name):
    keys, target = JOBS[name]
    write_jobs({"m": {"onnx": str(embedding("m.onnx")), "dims": {"n": [1, 2, 4]}, **keys}}, {"t": target})
    return farm.plan().builds[0].key


def rewritten_hash(name):
    path = embedding(Path("m.onnx"))
    return hash_file(rewritten(path, hash_file(path), REWRITES[name]))


def check_keys():
    blob = {"sha256": "3" * 64, "size": 1}
    entry = Entry(
        **blob,
        built_for={"runtime": "tensorrt", "version": "10.16.1.11", "cc": ["8.9"]},
        model="m",
        precision="fp16",
        target="t",
        source={"address": "m.onnx", "sha256": "4" * 64},
        verify={"inputs": blob, "atol": 0.02},
    )
    return [check_key(check_basis(entry, graph), "NVIDIA L4", "10.16.1.11") for graph in (True, False)]


def test_every_field_of_a_recipe_is_pinned():
    def names(value):
        for field in fields(value):
            inner = getattr(value, field.name)
            if hasattr(inner, "__dataclass_fields__"):
                yield from (f"{field.name}.{name}" for name in names(inner))
            else:
                yield field.name

    assert set(names(PLAIN)) == set(CHANGES)


def test_the_key_of_a_plain_recipe():
    assert PLAIN.key("10.16.1.11") == PINNED["plain"]


@pytest.mark.parametrize("name", CHANGES)
def test_the_key_with_one_field_changed(name):
    assert changed(name).key("10.16.1.11") == PINNED["recipes"][name]


@pytest.mark.parametrize("name", JOBS)
def test_the_key_of_a_job_file(name):
    assert planned_key(name) == PINNED["jobs"][name]


@pytest.mark.parametrize("name", REWRITES)
def test_the_bytes_of_a_rewritten_graph(name):
    assert rewritten_hash(name) == PINNED["rewrites"][name]


@pytest.mark.parametrize("rule", PINNED["checks"])
def test_a_stored_check_is_known_by_the_rule_that_made_it(monkeypatch, rule):
    """Only a new rule of comparison, which raises the version, may have engines checked again."""
    monkeypatch.setattr("farm.checks.keys.COMPARE_VERSION", int(rule))
    assert check_keys() == PINNED["checks"][rule]
