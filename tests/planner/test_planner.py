"""The pure planner: rules for targets, the fewest builds, and commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from farm.builder.toolchain import Toolchain
from farm.compat import gpus
from farm.compat.device import Device
from farm.config.models import ModelConfig, ShapeOptions, TargetConfig
from farm.deploy.choose import EngineQuery, choose
from farm.driver.entries import entries_for
from farm.errors import BadInput
from farm.graph.info import GraphInfo, GraphTensor, Source, SourceFile
from farm.planner.plan import ResolvedModel, plan_builds
from farm.planner.plugins import TargetPlugins
from farm.planner.profiles import resolve_profiles
from farm.planner.targets import Defaults, resolve_target
from farm.records import EngineArtifact
from farm.system.cuda import Gpu
from farm.worker.build import built_for
from tests.support import graphs
from tests.support.toolchains import tool

TEN, ELEVEN = "10.16.1.11", "11.4.0.106"


def plan(targets, precision="fp16", defaults=None, selected=lambda name: True, dtype="float32", **keys):
    quantised = (precision,) if precision in ("fp8", "fp4", "int8") else ()
    info = GraphInfo((GraphTensor("x", dtype, ("n", 4)),), (), quantised=quantised)
    source = Source("/m.onnx", None, "0" * 64, (SourceFile("m.onnx", "0" * 64, 1),), info)
    model = ModelConfig(name="m", onnx="m.onnx", dims={"n": [1, 2, 4]}, **keys)
    configs = [TargetConfig(name=name, **target) for name, target in targets.items()]
    wants = tuple(want for config in configs for want in resolve_target(config, defaults or Defaults()))
    job = ResolvedModel(
        model, precision, 0, "", source, resolve_profiles(model, info.inputs, ShapeOptions()), wants
    )
    job.plugins.update(dict.fromkeys(targets, TargetPlugins()))
    return plan_builds([job], lambda job, want: want, selected)


def trt(gpu=None, version=TEN, **keys):
    return {"runtime": "tensorrt", "gpu": gpu, "version": version, **keys}


def rtx(*ccs, **keys):
    return {"runtime": "tensorrt-rtx", "cc": ccs, "version": "1.7.1.116", **keys}


def test_one_rtx_build_serves_every_target_but_turing():
    targets = {"a": rtx(7.5, 8.6), "b": rtx(12.0, os="windows"), "c": rtx(8.9)}
    assert [(b.target_names, b.recipe.hardware.ccs) for b in plan(targets)] == [
        (("a",), ("7.5",)),
        (("a", "b", "c"), ("8.6", "8.9", "12.0")),
    ]
    (alone,) = plan(targets, selected=lambda name: name == "c")
    assert (alone.target_names, alone.key) == (("c",), plan(targets)[1].key)


def test_a_gpu_that_lacks_the_precision_is_skipped():
    skipped, built = plan({"t": rtx(8.6, 8.9)}, "fp8")
    assert (skipped.skipped, built.recipe.hardware.ccs) == ("fp8 needs CC 8.9 or newer, not 8.6", ("8.9",))


def test_defaults_yield_to_a_targets_own_keys_and_exempt_what_cannot_follow():
    targets = {
        "l4": trt("L4"),
        "l40s": trt("L40S"),
        "own": trt("L40", same_cc_compatible=False),
        "old": trt("L4", "10.3.0.26"),
        "orin": trt("Jetson AGX Orin"),
        "pc": rtx(8.9),
    }
    builds = plan(targets, defaults=Defaults(forward_compatible=True, same_cc_compatible=True))
    found = {b.target_names: (b.recipe.compatibility.same_cc, len(b.targets[0].exempt)) for b in builds}
    assert found == {
        ("l4", "l40s"): (True, 0),
        ("own",): (False, 0),
        ("old",): (False, 1),
        ("orin",): (False, 1),
        ("pc",): (False, 2),
    }


def test_rtx_on_an_unlisted_gpu_builds_on_that_gpu():
    (build,) = plan({"t": rtx(9.0, allow_unsupported_gpu=True)})
    assert "--use-gpu" in build.recipe.command() and build.requirements.ccs == ("9.0",)


def test_keys_of_released_stores_stay_as_they_are():
    assert plan({"t": rtx(8.9)}, analyze=False)[0].key[:16] == "3a675961a89df81b"
    assert plan({"t": trt("L4")}, "fp32")[0].key[:16] == "82cbf78e0308a07c"


@pytest.mark.parametrize(
    ("target", "keys", "words"),
    [
        (rtx(9.0), {}, "Use classic TensorRT"),
        (rtx(8.9, forward_compatible=True), {}, "never move between releases"),
        (rtx(8.9, same_cc_compatible=True), {}, "ignores it"),
        (rtx(8.9, ampere_plus=True), {}, "ignores it"),
        (rtx(12.1, version="1.4"), {}, "lacks CC 12.1"),
        (rtx(8.9, version="10.16"), {}, "version of classic TensorRT"),
        (rtx(8.9), {"builder": {"tf32": False}}, "always uses TF32"),
        (rtx(8.9), {"builder": {"tactic_sources": ["cudnn"]}}, "no such source"),
        (rtx(8.8), {}, "no usable GPU has CC 8.8"),
        (trt("L4", "10.8", same_cc_compatible=True), {}, "10.9 or newer"),
        (trt("L4", "8.5", forward_compatible=True), {}, "8.6 or newer"),
        (trt("T4", ampere_plus=True), {}, "CC 8.0 or newer"),
        (trt("L4", ampere_plus=True, same_cc_compatible=True), {}, "already covers"),
        (trt("Jetson AGX Orin", same_cc_compatible=True), {}, "Jetson"),
        (trt("Jetson AGX Orin", arch="x86_64"), {}, "aarch64"),
        (trt("V100"), {}, "dropped CC 7.0"),
        (trt("B200", "10.7"), {}, "10.8 or newer"),
        (trt("L4", "10.1", os="windows"), {}, "10.2 or newer"),
        (trt(cc=8.9), {}, "tied to one GPU model"),
        (trt("L4", allow_unsupported_gpu=True), {}, "only for tensorrt-rtx"),
        (trt("L4", "8.6"), {"dtype": "int64"}, "truncate_long_and_double"),
        (
            trt("L4"),
            {"builder": {"strongly_typed": False}, "keep_fp32": ["Softmax"]},
            "flags choose the types",
        ),
    ],
)
def test_what_cannot_work_or_would_be_ignored_is_refused(target, keys, words):
    with pytest.raises(BadInput, match=words):
        plan({"t": target}, **keys)


OPTIONS = {"workspace": "1GiB", "optimization_level": 4, "tactic_sources": ["jit_convolutions"]}
COMMANDS = [
    (trt("L4", forward_compatible=True, same_cc_compatible=True), {"builder": OPTIONS}),
    (trt("L4", ELEVEN, ampere_plus=True, os="windows"), {"builder": {"tactic_sources": [], "tf32": False}}),
    (
        trt("L4"),
        {"precision": "bf16", "builder": {"strongly_typed": False, "tactic_sources": ["cublas_lt", "cudnn"]}},
    ),
    (trt("L4"), {"precision": "fp8", "builder": {"strongly_typed": False}}),
]
EXPECTED = [
    [
        "strongly_typed=True",
        "tf32=True",
        "version_compatible=True",
        "SAME_COMPUTE_CAPABILITY",
        "NATIVE_INSTANCENORM",
        "WORKSPACE: 1073741824",
        "builder_optimization_level=4",
        "TacticSource.JIT_CONVOLUTIONS",
        "max=[4, 4]",
    ],
    ["AMPERE_PLUS", "RuntimePlatform.WINDOWS_AMD64", "tactic_sources=[]"],
    ["bf16=True", "CUBLAS_LT", "CUDNN"],
    ["fp8=True"],
]


@pytest.mark.parametrize(("case", "expected"), list(zip(COMMANDS, EXPECTED, strict=True)))
def test_polygraphy_parses_each_classic_command_into_names_that_tensorrt_has(case, expected):
    (build,) = plan({"t": case[0]}, **case[1])
    graphs.relu(Path("model.onnx"))
    flags = build.recipe.command()[7:]
    program = Path(sys.executable).with_name("polygraphy")
    script = subprocess.check_output(
        [program, "run", "model.onnx", "--trt", *flags, "--gen-script", "-"],
        env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "0"},
        text=True,
    )
    assert [word for word in expected if word not in script] == []
    # The bindings cannot be imported without TensorRT's libraries, but they hold its names.
    bindings = next(tool(f"bindings-{build.requirements.version[:2]}").glob("*/tensorrt.so")).read_bytes()
    names = re.findall(r"trt\.(\w+)\.(\w+)", script)
    names += [
        ("BuilderFlag", flag.upper()) for flag in re.findall(r"\b(tf32|bf16|fp8|version_compatible)=", script)
    ]
    assert (
        names and [pair for pair in names if any(f"{name}\0".encode() not in bindings for name in pair)] == []
    )


VERSIONS = ["8.6.1.6", "10.3.0.26", "10.8.0.43", "10.9.0.34", TEN, ELEVEN]
CLASSIC_TARGETS = st.builds(
    trt,
    st.sampled_from(sorted(gpus.MODELS)),
    st.lists(st.sampled_from(VERSIONS), min_size=1, max_size=2),
    forward_compatible=st.sampled_from([None, True, False]),
    same_cc_compatible=st.sampled_from([None, None, True, False]),
    ampere_plus=st.sampled_from([False, False, True]),
    os=st.sampled_from(["linux", "linux", "windows"]),
)
RTX_TARGETS = st.builds(
    lambda ccs, **keys: rtx(*ccs, **keys),
    st.sets(st.sampled_from([*gpus.RTX_CCS, "9.0"]), min_size=1),
    allow_unsupported_gpu=st.just(True),
    os=st.sampled_from(["linux", "windows"]),
)


def is_possible(target):
    try:
        return bool(plan({"t": target}))
    except BadInput:
        return False


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(CLASSIC_TARGETS | RTX_TARGETS, min_size=1, max_size=8),
    st.sampled_from(["fp32", "fp16", "bf16", "fp8", "fp4", "int8"]),
    st.builds(Defaults, st.booleans(), st.booleans()),
    st.randoms(use_true_random=False),
)
def test_whatever_is_planned_for_a_target_its_device_can_pull(targets, precision, defaults, random):
    fleet = {f"t{number}": target for number, target in enumerate(filter(is_possible, targets))}
    assume(fleet)
    builds = [build for build in plan(fleet, precision, defaults) if build.recipe]
    backwards = [build for build in plan(dict(reversed(fleet.items())), precision, defaults) if build.recipe]
    assert sorted(build.key for build in builds) == sorted({build.key for build in backwards})
    for build in builds:
        requirements = build.requirements
        able = [
            gpu for name, cc in gpus.MODELS.items() if requirements.takes_gpu(gpu := Gpu(name, cc, "", 0))
        ]
        gpu = random.choice(able) if requirements.ccs else None
        place = built_for(build.recipe, Toolchain(requirements.runtime, requirements.version, 13), gpu)
        entries = entries_for(build, EngineArtifact(sha256="1" * 64, size=1, built_for=place), build.recipe)
        for want in build.targets:
            runtimes = {want.runtime: want.version}
            device = Device(gpu=want.gpu, cc=want.cc, os=want.config.os, arch=want.arch, runtimes=runtimes)
            choice = choose(entries, "m", EngineQuery(device, allow_host_code=True))
            assert choice.ranked, choice.rejected
