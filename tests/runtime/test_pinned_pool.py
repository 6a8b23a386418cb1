"""The blocks that results are lent from, with a record in place of the driver."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from farm.errors import GpuError
from farm.runtime import pinned_pool
from farm.runtime.pinned_pool import MAX_BLOCKS, PinnedPool

SIZE = 1 << 20


@pytest.fixture
def pinned(monkeypatch):
    sizes = {}
    monkeypatch.setattr(pinned_pool, "call", lambda _, address, size, flags: sizes.update({address: size}))
    monkeypatch.setattr(pinned_pool, "api", lambda: SimpleNamespace(cuMemHostUnregister=sizes.pop))
    return sizes


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a[1:].T, memoryview, np.from_dlpack])
def test_a_block_is_reused_only_when_nothing_refers_to_it(pinned, keep):
    blocks = PinnedPool()
    kept = keep(np.ndarray((4, 4), np.float32, blocks.take(SIZE), 256))
    (first,) = pinned
    assert blocks.take(SIZE).ctypes.data != first
    del kept
    assert blocks.take(SIZE).ctypes.data == first


def test_pinned_memory_is_bounded_and_arrays_outlive_it(pinned):
    blocks = PinnedPool()
    assert blocks.take(1024) is None and blocks.take(1 << 30) is None
    blocks.take(SIZE // 2)
    kept = [blocks.take(SIZE) for _ in range(MAX_BLOCKS)]
    assert blocks.take(SIZE) is None
    assert list(pinned.values()) == [SIZE] * MAX_BLOCKS
    kept[0][:] = 1
    blocks.close()
    assert not pinned and kept[0].sum() == SIZE


@pytest.mark.filterwarnings("ignore:.*fork")
def test_blocks_are_given_up_after_a_fork(pinned):
    blocks = PinnedPool()
    before = blocks.take(SIZE)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    after = blocks.take(SIZE)
    assert list(pinned) == [after.ctypes.data] != [before.ctypes.data]


def test_results_are_copied_where_memory_cannot_be_pinned(monkeypatch):
    def refuse(*arguments):
        raise GpuError("not supported")

    monkeypatch.setattr(pinned_pool, "call", refuse)
    assert PinnedPool().take(SIZE) is None
