"""`--fastest`: the choice by measured latency."""

import farm
from farm.records import Check, HotLatency, Latency, Range, Tensor
from tests.support.cli import farm_cli
from tests.support.deploy import DEVICE
from tests.support.releases import make_entry, publish


def timed(store, precision, rank, times, **fields):
    fixed = {"key": "k", "version": "1.7.1.116", "level": "compared"}
    checks = [
        Check(**fixed, gpu=gpu, cc="9.0" if gpu == "H100" else "8.9", latency_ms=Latency(median=ms, p99=ms))
        for gpu, ms in times.items()
    ]
    return make_entry(store, precision.encode(), precision=precision, rank=rank, checks=checks, **fields)


def chosen(store, **options):
    return farm.pull("m", store=store, device=DEVICE, fastest=True, **options).pulled[0].engine.precision


def test_the_lowest_latency_among_the_allowed_precisions_wins(store):
    times = {"fp8": 4.0, "fp32": 2.0, "fp16": 1.0}
    publish(store, *(timed(store, name, rank, {"L4": times[name]}) for rank, name in enumerate(times)))
    assert farm.pull("m", store=store, device=DEVICE).pulled[0].engine.precision == "fp8"
    assert (chosen(store), chosen(store, precision="fp8,fp32")) == ("fp16", "fp32")
    common = ("--store", "store", "--fastest", "--json")
    assert farm_cli("coverage", DEVICE, *common).json["coverage"][0]["engine"]["precision"] == "fp16"
    assert farm_cli("pull", "m", "--target", "t", *common).json["pulled"][0]["engine"]["precision"] == "fp16"


def test_only_times_from_one_gpu_model_are_compared(store):
    own = "NVIDIA GeForce RTX 4090"
    publish(store, timed(store, "fp8", 0, {own: 3, "L40S": 1}), timed(store, "fp16", 1, {own: 2, "L40S": 5}))
    assert chosen(store) == "fp16"


def test_with_no_time_for_the_device_the_usual_order_holds_and_the_pull_says_so(store, caplog):
    left_behind = timed(store, "bf16", 2, {"L4": 1}, stale=True)
    publish(store, timed(store, "fp8", 0, {"H100": 4}), timed(store, "fp16", 1, {"H100": 1}), left_behind)
    assert chosen(store) == "fp8" and "no latency on this kind of GPU" in caplog.text


def timed_at(store, precision, rank, times):
    """`times` are by batch size: at the opt, and then at hot shapes."""
    (opt, median), *others = times.items()
    entry = timed(store, precision, rank, {"L4": median})
    hot = [HotLatency(shapes={"x": (size,)}, median=ms, p99=ms) for size, ms in others]
    return entry.model_copy(
        update={
            "inputs": (Tensor(name="x", dtype="float32", source_dtype="float32", shape=(-1,)),),
            "profiles": ({"x": Range(min=(1,), opt=(opt,), max=(32,))},),
            "checks": (entry.checks[0].model_copy(update={"hot_latency_ms": tuple(hot)}),),
        }
    )


def test_times_at_other_shapes_do_not_count(store, caplog):
    publish(store, timed_at(store, "fp16", 0, {32: 4}), timed_at(store, "fp32", 1, {1: 1}))
    assert chosen(store) == "fp16" and "at the shapes of the others" in caplog.text


def test_a_batch_size_picks_the_hot_shape_that_every_engine_was_timed_at(store):
    publish(store, timed_at(store, "fp8", 0, {32: 3, 1: 2}), timed_at(store, "fp16", 1, {32: 4, 1: 1}))
    assert [chosen(store, batch_size=size) for size in (None, 1, 8)] == ["fp8", "fp16", "fp8"]
