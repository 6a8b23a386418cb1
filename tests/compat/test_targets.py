"""A target and a device that are written alike fit each other."""

import pytest

from farm.compat.gpus import default_arch
from tests.planner.test_planner import plan, rtx, trt


@pytest.mark.parametrize("target", [rtx(12.1), trt(cc=12.1, same_cc_compatible=True), trt("GB10")])
def test_a_target_of_cc_12_1_has_the_architecture_of_such_a_device(target):
    (build,) = plan({"t": target})
    assert build.recipe.platform.arch == default_arch(None, "12.1") == "aarch64"
    assert build.targets[0].caution is None


def test_a_mixed_rtx_list_keeps_its_key_and_says_that_it_leaves_the_gb10_out():
    (mixed,), (stated,) = (plan({"t": rtx(8.9, 12.0, 12.1, **keys)}) for keys in ({}, {"arch": "x86_64"}))
    assert mixed.key == stated.key
    assert "A GB10 needs a target of its own" in mixed.targets[-1].caution
    assert not any(target.caution for target in (*mixed.targets[:-1], *stated.targets))
