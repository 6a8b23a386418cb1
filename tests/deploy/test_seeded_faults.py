"""A fault at each step of a pull, and then a start with what is left of the cache and the store."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import farm
from farm.deploy import folder
from farm.store.backends.folder import FolderBackend
from tests.support.deploy import DEVICE, parts, release_only, side_file, signing_keys
from tests.support.releases import make_entry

# Each call of one of these is a step of the pull.
STEPS = [
    (FolderBackend, "read"),
    (FolderBackend, "stream"),
    (os, "fsync"),
    (os, "replace"),
    (Path, "rename"),
    (folder, "_atomic_exchange"),
    (subprocess, "Popen"),
]
NO_FAULT, CUT_SHORT = 40, 41


def pull(out):
    hooks = {"health_check": "true", "on_change": "echo $FARM_SEQUENCE > announced"}
    return farm.pull("m,t5", device=DEVICE, store="store", out=out, **hooks)


def release(store, version, keys):
    labels = side_file(store, "labels.txt", f"labels {version}".encode())
    plain = make_entry(store, f"m {version}".encode(), files=(labels,))
    release_only(store, plain, *parts(store, version), keys=keys)


def files_below(*folders):
    return [path for each in folders for path in Path(each).rglob("*") if path.is_file()]


def versions(paths):
    """The releases of these engines and side files. One that is cut or empty has none."""
    return {path.read_text().partition(" ")[2] for path in paths if path.name != "entry.json"}


def served(result):
    return versions(path for each in result.pulled for path in (each.path, *each.files.values()))


def pull_with_fault(out, fault, step, atomic):
    """Runs in a process of its own, so that it can die."""
    calls, synced = itertools.count(), {(p.stat().st_ino, p.stat().st_mtime_ns) for p in files_below(".")}
    happened = []

    def noting_fsync(descriptor):
        status = os.fstat(descriptor)
        synced.add((status.st_ino, status.st_mtime_ns))

    def happen():
        happened.append(step)
        if fault == "power cut":
            for path in files_below("cache", "out"):
                if (path.stat().st_ino, path.stat().st_mtime_ns) not in synced:
                    path.write_bytes(b"")
            os._exit(CUT_SHORT)
        elif fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        elif fault == "ctrl-c":
            os.kill(os.getpid(), signal.SIGINT)
        elif fault == "cut cache":
            for path in Path("cache/engines").glob("*/file/*"):
                path.write_bytes(b"cut")

    def with_fault(function):
        def call(*arguments, **options):
            if next(calls) == step:
                happen()
            return function(*arguments, **options)

        return call

    os.fsync = noting_fsync
    if not atomic:
        folder._atomic_exchange = lambda *folders: False
    for owner, name in STEPS:
        setattr(owner, name, with_fault(getattr(owner, name)))
    try:
        result = pull(out)
    except (farm.FarmError, OSError, KeyboardInterrupt):
        return CUT_SHORT
    # With no folder, nothing can keep a fault from the cache once the pull has looked at it.
    assert served(result) in ({"1"}, {"2"}) or (fault == "cut cache" and not out)
    return 0 if happened else NO_FAULT


def in_own_process(function, *arguments):
    if not (child := os.fork()):
        code = 1
        try:
            code = function(*arguments)
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("out", "fault", "atomic"),
    [
        *(("out", fault, True) for fault in ("power cut", "full disk", "ctrl-c", "cut cache")),
        *(("out", fault, False) for fault in ("power cut", "full disk")),
        *((None, fault, True) for fault in ("power cut", "full disk", "cut cache")),
    ],
)
def test_a_device_starts_on_one_whole_release_after_a_fault_at_any_step(
    store, out, fault, atomic, monkeypatch
):
    keys, chance = signing_keys(monkeypatch), random.Random(f"{out} {fault} {atomic}")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # the power cuts here are not the disk's
    release(store, 1, keys)
    pull(out)
    release(store, 2, keys)
    kept = ["cache", *filter(None, [out])]
    for name in kept:
        shutil.copytree(name, f"before/{name}")
    # There are over a hundred steps. Each gets a power cut, and a seeded seventh of them each other fault.
    stride = 1 if (out, fault, atomic) == ("out", "power cut", True) else 7
    for step in itertools.count(chance.randrange(stride), stride):
        for name in kept:
            shutil.rmtree(name)
            shutil.copytree(f"before/{name}", name)
        Path("announced").write_text("1")
        if (code := in_own_process(pull_with_fault, out, fault, step, atomic)) == NO_FAULT:
            break
        assert code in (0, CUT_SHORT), step
        if out and (atomic or fault != "power cut"):
            held = [versions(files_below(each)) for each in ("out/m", "out/t5")]
            assert all(each in ({"1"}, {"2"}) for each in held), step
            assert fault == "power cut" or held[0] == held[1], step
        if out and chance.random() < 0.5:
            shutil.rmtree("cache")
        if out or fault != "cut cache":
            os.rename("store", "away")
            result = pull(out)
            assert served(result) == {str(result.sequence)} == {Path("announced").read_text().strip()}, step
            os.rename("away", "store")
        assert served(pull(out)) == {"2"} and Path("announced").read_text().strip() == "2", step
        assert {path.name for path in Path().glob("out/*") if path.is_dir()} <= {"m", "t5"}, step
    assert step > 30


@pytest.mark.parametrize("fault", ["ctrl-c", "busy"])
def test_a_fault_between_two_models_leaves_both_on_one_release(store, fault, monkeypatch):
    release(store, 1, None)
    pull("out")
    release(store, 2, None)
    exchange = folder._atomic_exchange

    def faulty(staged, in_use):
        if in_use.name == "t5" and fault == "busy":
            raise OSError(errno.EBUSY, "Device or resource busy")
        if in_use.name == "t5":
            os.kill(os.getpid(), signal.SIGINT)
        return exchange(staged, in_use)

    monkeypatch.setattr(folder, "_atomic_exchange", faulty)
    with pytest.raises(KeyboardInterrupt if fault == "ctrl-c" else farm.FarmError):
        pull("out")
    expected = {"2" if fault == "ctrl-c" else "1"}
    assert versions(files_below("out/m", "out/t5")) == expected
    os.rename("store", "away")
    assert served(pull("out")) == expected
