"""Which allocator a builder gets."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from farm.builder import allocator
from farm.builder.allocator import allocator_settings
from farm.system.host import host_arch

pytestmark = pytest.mark.skipif(host_arch() != "x86_64", reason="jemalloc is used only on x86-64")


@pytest.fixture(autouse=True)
def nothing_preloaded(monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)


def test_a_builder_on_the_cpu_runs_on_jemalloc_which_takes_its_settings():
    program = "print('libjemalloc' in open('/proc/self/maps').read())"
    environment = os.environ | allocator_settings(with_gpu=False, own={})
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    assert done.stdout == b"True\n" and b"Invalid conf" not in done.stderr


def test_a_gpu_or_the_users_own_choice_keeps_glibc(monkeypatch):
    assert list(allocator_settings(with_gpu=True, own={})) == ["GLIBC_TUNABLES"]
    assert list(allocator_settings(with_gpu=False, own={"LD_PRELOAD": ""})) == ["GLIBC_TUNABLES"]
    monkeypatch.setenv("LD_PRELOAD", "libmine.so")
    assert list(allocator_settings(with_gpu=False, own={})) == ["GLIBC_TUNABLES"]


@pytest.mark.parametrize("folder", ["my venv", "a:b", "$LIB", None])
def test_so_does_a_ray_that_is_absent_or_whose_path_the_loader_would_misread(folder, tmp_path, monkeypatch):
    ray = tmp_path / str(folder)
    (ray / "core").mkdir(parents=True)
    (ray / "core" / "libjemalloc.so").touch()
    monkeypatch.setattr(allocator, "find_spec", lambda _: folder and SimpleNamespace(origin=ray / "ray.py"))
    assert list(allocator_settings(with_gpu=False, own={})) == ["GLIBC_TUNABLES"]
