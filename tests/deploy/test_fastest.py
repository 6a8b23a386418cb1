"""`--fastest`: the choice by measured latency."""

import farm
from farm.records import Check, Latency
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
