"""diff and promote name the inputs and outputs that changed."""

import pytest

import farm
from farm.records import Tensor
from tests.support.cli import farm_cli
from tests.support.releases import make_entry, publish

pytestmark = pytest.mark.usefixtures("default_store")


def tensor(name, size=16, dtype="float32"):
    return Tensor(name=name, dtype=dtype, source_dtype="float32", shape=(-1, size))


X, Y = tensor("x"), tensor("y")


@pytest.mark.parametrize("slot", [{}, {"precision": "fp32"}, {"target": "renamed"}], ids=str)
@pytest.mark.parametrize(
    ("inputs", "outputs", "lines"),
    [
        ([X], [Y], []),
        ([X], [tensor("logits", 8)], ['output "y" float32 [-1, 16] is now "logits" float32 [-1, 8]']),
        ([tensor("x", dtype="float16")], [Y], ['input "x" float32 [-1, 16] is now "x" float16 [-1, 16]']),
        ([tensor("mask"), X], [Y], ['input "mask" float32 [-1, 16] is new']),
        ([], [Y], ['input "x" float32 [-1, 16] is gone']),
    ],
)
def test_each_changed_tensor_is_named(store, slot, inputs, outputs, lines):
    publish(store, make_entry(store, b"old", inputs=[X], outputs=[Y]), channel="prod")
    publish(store, make_entry(store, b"new", inputs=inputs, outputs=outputs, **slot))
    assert [line for change in farm.diff("prod", "latest").changes for line in change.interface] == lines


def test_diff_promote_and_rollback_say_it_once(store):
    def release(data, output):
        publish(store, *(make_entry(store, data, target=name, outputs=[output]) for name in "tu"))

    release(b"old", Y)
    farm.promote("latest", "prod")
    release(b"new", tensor("logits", 8))
    for command in ("diff prod latest", "promote latest prod --allow interface", "rollback --channel prod"):
        ran = farm_cli(*command.split())
        assert (ran.out + ran.err).count('"logits" float32 [-1, 8]') == 1
