"""When an engine loads, and which one is taken."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.compat.rules import incompatibility
from farm.compat.versions import numbers
from farm.config.devices import read_device
from farm.deploy.choose import EngineQuery, choose, kernel_cache
from farm.deploy.explain import explain
from farm.errors import BadInput
from farm.records import Blob, Range, SideFile, Tensor
from tests.support.deploy import L4, check, classic

RTX = {"runtime": "tensorrt-rtx", "version": "1.7.1.116", "gpu": None, "cc": ("8.6", "8.9")}
ORIN = {"gpu": "Jetson AGX Orin", "arch": "aarch64", "l4t": "36.4.3"}
ON_ORIN = ORIN | {"cc": ("8.7",)}
FORWARD, SAME_CC, AMPERE = {"forward_compatible": True}, {"same_cc_compatible": True}, {"ampere_plus": True}


def trt(version):
    return {"runtimes": {"tensorrt": version}}


def rtx(version="1.7.1.116"):
    return {"runtimes": {"tensorrt-rtx": version}}


def on(device=None, **options):
    return EngineQuery(device=read_device(L4 | (device or {})), **options)


def order(entries, wanted):
    return [entry.target for entry in choose(entries, "m", wanted).ranked]


@pytest.mark.parametrize(
    ("built", "device", "reason"),
    [
        ({}, {}, None),
        ({}, {"gpu": "L40S"}, "GPU model L4"),
        ({}, {"gpu": None, "cc": "8.9"}, "names none"),
        ({}, {"gpu": "A10G"}, "needs CC 8.9"),
        ({}, {"os": "windows"}, "needs Linux"),
        ({}, {"arch": "aarch64"}, "x86_64"),
        ({}, {"driver": "579.99"}, "driver 580"),
        ({"cuda": 12}, {"driver": "535.1"}, None),
        ({"cuda": 12}, {"driver": "530"}, "driver 535"),
        ({}, trt("10.16.1.11.post1"), None),
        ({}, trt("10.16.1.12"), "TensorRT 10.16.1.11"),
        ({}, trt("10.16"), "all four numbers"),
        ({}, rtx(), "needs TensorRT 10"),
        (SAME_CC, {"gpu": "L40S"}, None),
        (SAME_CC, {"gpu": "H100"}, "needs CC 8.9"),
        (AMPERE, {"gpu": "A100"}, None),
        (AMPERE, {"gpu": "T4"}, "8.0 or higher"),
        (AMPERE, {"gpu": "B200"}, None),
        (AMPERE, {"gpu": "Future", "cc": "14.0"}, "not known to support"),
        (AMPERE | FORWARD | {"version": "10.7.0.23"}, {"gpu": "B200"}, "not known to support"),
        (AMPERE | {"fields": {"precision": "fp8"}}, {"gpu": "A100"}, "8.9 or higher for fp8"),
        (AMPERE | {"arch": "aarch64"}, {"gpu": "GH200", "arch": "aarch64"}, None),
        (AMPERE | {"arch": "aarch64"}, ORIN | {"l4t": None}, "Jetson"),
        (FORWARD, trt("10.9.0.34"), "10.16.1.11 or newer"),
        (FORWARD, trt("11.4.0.1"), None),
        (FORWARD, trt("12.0.0.1"), "up to 11.x"),
        (FORWARD | {"version": "8.6.1.6"}, {}, None),
        (FORWARD | {"version": "8.6.1.6"}, trt("11.0.0.1"), "up to 10.x"),
        (
            FORWARD | {"version": "10.4.0.26", "gpu": "V100", "cc": ("7.0",)},
            {"gpu": "V100"},
            "dropped CC 7.0",
        ),
        (ON_ORIN, ORIN | {"gpu": "Orin", "l4t": "36.4.0", "driver": "540.4"}, None),
        (ON_ORIN, ORIN | {"l4t": "36.3"}, "L4T 36.4"),
        (ON_ORIN, ORIN | {"gpu": "Jetson Orin Nano"}, "GPU model"),
        (RTX, rtx() | {"gpu": "RTX 3090", "os": "windows"}, None),
        (RTX, rtx() | {"gpu": "RTX 5090"}, "needs CC 8.6 or 8.9"),
        (RTX | FORWARD, rtx("1.8.0.1"), "TensorRT-RTX 1.7.1.116"),
        (RTX | {"cc": ("9.0",), "unsupported_gpu": True}, rtx() | {"gpu": "H200"}, None),
    ],
)
def test_rules(built, device, reason):
    found = incompatibility(classic(**built), read_device(L4 | device))
    assert found is None if reason is None else reason in found


def test_weights_then_precision_then_hardware_then_version():
    best_first = [
        classic("exact"),
        classic("exact-forward", **FORWARD, host_code=True),
        classic("near", **FORWARD, version="10.10.0.31"),
        classic("far", **FORWARD, version="10.9.0.34"),
        classic("same-cc", **SAME_CC),
        classic("ampere", **AMPERE),
        classic("fp32", fields={"precision": "fp32", "rank": 1}),
        classic("stale", fields={"stale": True}),
    ]
    assert order(reversed(best_first), on(allow_host_code=True)) == [entry.target for entry in best_first]
    assert order(best_first, on(precisions=("fp32", "fp16")))[:2] == ["fp32", "exact"]
    assert order(best_first, on(precisions=("bf16",))) == []


@pytest.mark.parametrize(
    "asked", [{}, {"precisions": ("fp16", "fp32")}, {"fastest": True}, {"variants": ("v", "")}]
)
def test_no_preference_outranks_the_current_weights(asked):
    stale = classic("stale", fields={"stale": True, "variant": asked.get("variants", ("",))[0]})
    current = classic("current", fields={"precision": "fp32", "rank": 1})
    assert order([stale, current], on(**asked)) == ["current", "stale"]


def test_native_code_needs_consent():
    plugin = SideFile(name="p.so", sha256="0" * 64, size=1, plugin=True)
    entries = [classic("lean", host_code=True), classic("plugin", fields={"files": (plugin,)})]
    assert ["--allow-host-code" in r.reason for r in choose(entries, "m", on()).rejected] == [True, True]
    assert len(order(entries, on(allow_host_code=True))) == 2


def test_batch_size_and_variant():
    def taking(target, *spans, shape=(-1, 3), **fields):
        profiles = tuple({"x": Range(min=(a, 3), opt=(a, 3), max=(b, 3))} for a, b in spans)
        inputs = (Tensor(name="x", dtype="float32", source_dtype="float32", shape=shape),)
        return classic(target, fields={"inputs": inputs, "profiles": profiles, **fields})

    entries = [taking("two", (1, 4), (16, 32)), taking("static", shape=(8, 3)), classic("unknown")]
    entries.append(taking("large", (1, 64), variant="large"))
    assert [order(entries, on(batch_size=n)) for n in (4, 8, 32, 33)] == [["two"], ["static"], ["two"], []]
    assert order(entries, on(batch_size=33, variants=("large",))) == ["large"]


def test_a_check_counts_only_for_its_cc_and_version():
    checks = (check("loaded", version="10.16.1.11"), check("compared", "8.6", "10.16.1.11"))
    entries = [classic(**FORWARD, **AMPERE, fields={"checks": checks})]
    assert order(entries, on(require_check="loaded"))
    assert not order(entries, on(require_check="compared"))
    assert order(entries, on({"gpu": "A10"}, require_check="compared"))
    assert not order(entries, on(trt("11.0.0.1"), require_check="loaded"))


def test_the_kernel_cache_is_that_of_the_devices_cc():
    blobs = {cc: Blob(sha256=cc[-1] * 64, size=1) for cc in ("8.6", "8.9")}
    entry = classic(**RTX, fields={"checks": tuple(check(cc=cc, kernel_cache=b) for cc, b in blobs.items())})
    assert kernel_cache(entry, on(rtx()).device) == blobs["8.9"]
    assert kernel_cache(entry, None) is None


def test_a_target_must_mean_one_kind_of_machine():
    versions = [classic(), classic(version="11.4.0.1"), classic("other", version="10.9.0.34")]
    with pytest.raises(BadInput, match=r"--runtime tensorrt=10\.16\.1\.11 or --runtime tensorrt=11\.4\.0\.1"):
        choose(versions, "m", EngineQuery(target="l4"))
    [chosen] = choose(versions, "m", EngineQuery(target="l4", runtimes={"tensorrt": "11"})).ranked
    assert chosen.built_for.version == "11.4.0.1"

    with pytest.raises(BadInput, match="--device FILE"):
        choose([classic(**RTX), classic(**RTX | {"cc": ("7.5",)})], "m", EngineQuery(target="l4"))
    narrow = [
        classic(**RTX | {"cc": ("8.9",)}, fields={"precision": "fp8"}),
        classic(**RTX, fields={"rank": 1}),
    ]
    with pytest.raises(BadInput, match="--precision"):
        choose(narrow, "m", EngineQuery(target="l4"))
    assert order(narrow, EngineQuery(target="l4", precisions=("fp8",))) == ["l4"]


def test_a_rejection_gives_each_reason_and_the_target_to_add():
    entries = [classic("a10g", gpu="A10G", cc=("8.6",)), classic(**FORWARD)]
    wanted = on(trt("10.9.0.34"))
    assert explain(choose(entries, "m", wanted), wanted).splitlines() == [
        'No engine of "m" fits NVIDIA L4 (CC 8.9, TensorRT 10.9.0.34):',
        "  fp16 for a10g   needs CC 8.6",
        "  fp16 for l4     needs TensorRT 10.16.1.11 or newer",
        'Add to your job file:  l4-trt10-9: {runtime: tensorrt, gpu: L4, version: "10.9.0.34"}',
    ]


GPUS = st.sampled_from([("L4", "8.9"), ("L40S", "8.9"), ("A10G", "8.6"), ("T4", "7.5")])
VERSIONS = st.sampled_from(["10.9.0.34", "10.16.1.11", "11.4.0.1"])


@st.composite
def any_entry(draw):
    (gpu, cc), rank = draw(GPUS), draw(st.integers(0, 1))
    level = draw(st.sampled_from([{}, SAME_CC, AMPERE] if cc != "7.5" else [{}, SAME_CC]))
    fields = {"precision": ("fp32", "fp16")[rank], "rank": rank, "stale": draw(st.booleans())}
    place = {"gpu": gpu, "cc": (cc,), "version": draw(VERSIONS), "forward_compatible": draw(st.booleans())}
    return classic(draw(st.sampled_from("abc")), fields=fields, **place, **level)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(any_entry(), min_size=2, max_size=10), GPUS, VERSIONS, st.randoms(use_true_random=False))
def test_the_choice_follows_the_rules_in_any_order(entries, gpu, version, random):
    wanted = on({"gpu": gpu[0]} | trt(version))
    choice = choose(entries, "m", wanted)
    assert choose(random.sample(entries, len(entries)), "m", wanted) == choice

    def loads(built):
        hardware = built.gpu == gpu[0] or (built.same_cc_compatible and built.cc == (gpu[1],))
        newer = built.forward_compatible and numbers(version) > numbers(built.version)
        return (hardware or (built.ampere_plus and gpu[1] != "7.5")) and (built.version == version or newer)

    def standing(entry):
        built = entry.built_for
        age = [-number for number in numbers(built.version)]
        return (entry.stale, entry.rank, built.ampere_plus, built.same_cc_compatible, age)

    assert [standing(e) for e in choice.ranked] == sorted(standing(e) for e in entries if loads(e.built_for))
    assert len(choice.ranked) + len(choice.rejected) == len(entries)
    assert not any(loads(rejection.engine.built_for) for rejection in choice.rejected)
