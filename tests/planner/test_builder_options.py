"""Plugins by target, extra flags and variables, and the batch axis, from a job file to a plan."""

import re
from pathlib import Path

import pytest
from polygraphy.tools.convert import Convert

import farm
from farm.config.builder_options import REFUSED_FLAGS
from farm.graph.inspect import inspect_graph
from farm.planner.profiles import ResolvedProfiles, has_batch_axis
from tests.support import graphs
from tests.support.jobs import model, write_jobs
from tests.support.plugins import library_header

CLASSIC = {"runtime": "tensorrt", "version": "10.16.1.11"}
FLEET = {
    "l4": CLASSIC | {"gpu": "L4"},
    "orin": CLASSIC | {"gpu": "Jetson AGX Orin", "external": True},
    "win": CLASSIC | {"gpu": "RTX 4090", "os": "windows"},
}


def plan(targets=FLEET, **builder):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), builder=builder)}, targets)
    return farm.plan()


def keys(**builder):
    return [build.key for build in plan(**builder).builds]


@pytest.fixture
def libraries():
    for name, platform in {"x86": ("linux", "x86_64"), "arm": ("linux", "aarch64")}.items():
        Path("jobs", name).mkdir(parents=True)
        Path("jobs", name, "nms.so").write_bytes(library_header(*platform))
    Path("jobs/nms.dll").write_bytes(library_header("windows", "x86_64"))
    return {"l4": "x86/nms.so", "orin": ["arm/nms.so"], "win": ["x86/nms.so", "nms.dll"]}


def test_each_target_has_its_own_plugins(libraries):
    without, own = keys(), keys(plugins=libraries)
    assert len({*without, *own}) == 6
    assert keys(plugins=libraries | {"orin": []}) == [own[0], without[1], own[2]]
    assert keys(targets={"l4": FLEET["l4"]}, plugins=["x86/nms.so"]) == own[:1]


def test_a_library_of_another_platform_is_refused(libraries):
    for plugins, message in [
        (["x86/nms.so"], 'for linux x86_64, and target "orin" is linux aarch64'),
        (libraries | {"win": "x86/nms.so"}, 'for linux x86_64, and target "win" is windows x86_64'),
        (libraries | {"l4": "nms.dll"}, 'for windows x86_64, and target "l4" is linux x86_64'),
        ({"l4": "x86/nms.so"}, 'none for target "orin"'),
        ({"l4": {"a": "b"}}, "a list of libraries"),
    ]:
        with pytest.raises(farm.BadInput, match=message):
            plan(plugins=plugins)


def test_flags_and_variables_are_in_the_key_however_they_are_written():
    streams = keys(extra_args=["--max-aux-streams", 2])
    assert streams == keys(extra_args="--max-aux-streams 2") == keys(extra_args=["--max-aux-streams 2"])
    assert keys(env={"A": 1, "B": "x"}) == keys(env={"B": "x", "A": "1"})
    assert keys(extra_args=[], env={}) == keys()
    others = [{}, {"extra_args": "--max-aux-streams 3"}, {"env": {"A": 1}}, {"env": {"A": 2}}]
    assert len({streams[0], *(keys(**builder)[0] for builder in others)}) == 5


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        ({"extra_args": "--sparse-weights --version-compatible"}, "--version-compatible changes where"),
        ({"extra_args": "--hardware-comp=ampere_plus"}, "--hardware-compatibility-level changes where"),
        ({"extra_args": "--fp16"}, "--fp16 changes the precision"),
        ({"extra_args": "-oelsewhere"}, "cannot be passed on"),
        ({"extra_args": "sparse-weights"}, "is no flag"),
        ({"extra_args": "--mark-debug 'x"}, "cannot be split"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 1}}, "CUDA_VISIBLE_DEVICES changes the GPU"),
        ({"env": {"POLYGRAPHY_USE_TENSORRT_RTX": 1}}, "chooses the toolchain"),
        ({"env": {"PYTHONUSERBASE": "/opt"}}, "chooses the toolchain"),
        ({"env": {"PYTHONNOUSERSITE": 1}}, "chooses the toolchain"),
        ({"env": {"A": "two\nlines"}}, "one line"),
        ({"env": ["A=1"]}, "names with values"),
    ],
)
def test_what_would_make_an_entry_untrue_is_refused_at_its_line(builder, message):
    with pytest.raises(farm.BadInput, match=rf"job\.yaml:\d+: .*{message}"):
        plan(**builder)


def test_the_refused_flags_are_polygraphys_and_cover_all_of_their_spellings():
    refused = {flag for flags in REFUSED_FLAGS.values() for flag in flags.split()}
    options = re.findall(r"^  (-.*?)(?:  |$)", Convert().setup_parser().format_help(), re.MULTILINE)
    spellings = [set(re.findall(r"--[\w-]+", option)) for option in options]
    only_for_rtx = {"--use-gpu", "--compute-capabilities"}
    assert only_for_rtx.union(*(each for each in spellings if each & refused)) == refused


def test_windows_is_exempt_from_forward_compatibility_unless_it_builds_for_itself():
    plan({"win": FLEET["win"] | {"forward_compatible": True, "external": True}})
    with pytest.raises(farm.BadInput, match="cannot embed the runtime for Windows"):
        plan({"win": FLEET["win"] | {"forward_compatible": True}})
    plan()
    assert list(farm.plan(trt_forward_compatible=True).exempt) == ["win"]


@pytest.mark.parametrize(
    ("given", "returned", "batched"),
    [
        (["n", 4], ["n", 4], True),
        (["Batch_size", 4], ["Batch_size", 4], True),
        (["sequence", 4], ["sequence", 4], False),
        (["num_points", 4], ["num_points", 4], False),
        (["s0", 4], ["s0", 4], False),
        (["n", 4], ["rows", 4], False),
        (["n", 4], [None, 4], False),
        (["?", 4], ["?", 4], False),
        (["n", "n"], ["n", "n"], False),
        ([1, 4], [1, 4], False),
    ],
)
def test_a_batch_axis_is_one_name_that_leads_every_tensor(given, returned, batched):
    x, y = graphs.tensor("x", graphs.FLOAT, given), graphs.tensor("y", graphs.FLOAT, returned)
    info = inspect_graph(graphs.save(Path("m.onnx"), [graphs.node("Relu", ["x"], ["y"])], [x], [y]))
    assert has_batch_axis(info, ResolvedProfiles((), (), (), ())) == batched
