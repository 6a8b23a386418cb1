"""The store against a model of it, under seeded runs of interleaved and killed operations.

An operation may be killed before any call to the back end, or have another run in its midst. The
model learns of a move when the swap succeeds, and says what the channel must hold by then.
"""

import os
import random
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

import farm
from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.records import BuildRecord, BuiltFor, EngineArtifact, Entry, Manifest, SideFile
from farm.store import layout
from farm.store.channels import Move, move_channel
from farm.store.leases import writing
from farm.store.signing import Keys
from farm.store.step_notes import CAUSES
from farm.store.store import Store
from farm.util.hashing import hash_bytes
from tests.support.faults import Killed, Watched
from tests.support.releases import RTX_4090

SEEDS = range(int(os.environ.get("FARM_TEST_SEEDS", "5")))
MODELS, CHANNELS = ("a", "b", "c"), ("latest", "prod")
PLACE = BuiltFor(runtime="tensorrt-rtx", version="1.7.1.116", cuda=13, cc=("8.9",))
DEVICE = RTX_4090 | {"runtimes": {"tensorrt-rtx": "1.7.1.116"}}


@dataclass
class Moment:
    """One step: each model's content, and for each model the step that a rollback continues from."""

    contents: dict[str, str]
    continues: dict[str, int]
    manifest: str


def submit(store, contents):
    """The store's side of a submit: reuse what is cached, however old, and upload the rest."""
    with writing(store) as lease:
        entries = []
        for model, content in contents.items():
            key = layout.build_key(content, "rtx")
            record = store.get_record(BuildRecord, key)
            if record is None or store.missing([record.engine]):
                engine = EngineArtifact(**store.put_bytes(content.encode()).to_json(), built_for=PLACE)
                record = BuildRecord(key=hash_bytes(key.encode()), engine=engine)
                store.backend.write(key, record.encode())
            labels = SideFile(**store.put_bytes(f"labels {content}".encode()).to_json(), name="labels.txt")
            slot = {"model": model, "precision": "fp16", "target": "t"}
            entries.append(Entry(**record.engine.to_json(), **slot, key=record.key, files=(labels,)))

        def change(current):
            old = current.manifest if current else Manifest()
            return old.with_engines([*(e for e in old.engines if e.model not in contents), *entries])

        move_channel(lease, Move("latest", "submit", change), Keys())


class World:
    def __init__(self, store, seed):
        self.store, self.random, self.seen = store, random.Random(seed), Counter()
        self.steps = {channel: [] for channel in CHANNELS}
        self.oldest_kept = dict.fromkeys(CHANNELS, 0)
        self.pins = {}

    def now(self, channel):
        return self.steps[channel][-1].contents if self.steps[channel] else {}

    def run(self, nested=False):
        kinds = ["submit"] * 4 + ["promote", "rollback", "gc"] * 2 + ["pin", "unpin"]
        kind = self.random.choice(kinds)
        act, landed = getattr(self, kind)()
        fate = self.random.choice(["ends", "killed"] if nested else ["ends", "ends", "killed", "overtaken"])
        if kind == "gc" and fate == "overtaken":
            fate = "killed"  # a writer in its midst would only wait
        backend = Fated(self, fate, self.random.randrange(70 if kind == "gc" else 14), landed)
        try:
            act(Store(backend))
            self.seen[kind] += 1
        except Killed:
            self.seen["killed"] += 1
            for key in backend.claims:
                self.store.backend.write(key, b'{"format":1,"holder":"killed","expires":1.0}')
        except StoreUnavailable:
            assert (kind, nested) == ("gc", True)
            self.seen["gc held off"] += 1
        except (BadInput, IntegrityError):
            assert not backend.moved
            assert backend.overtaken or not self.possible(kind, landed)

    def possible(self, kind, landed):
        return kind in ("submit", "gc") or landed(dry=True)

    def record(self, channel, contents, continues=None):
        steps = self.steps[channel]
        own = dict.fromkeys(MODELS, len(steps))
        manifest = farm.ls(store=self.store, channel=channel).manifest
        steps.append(Moment(contents, own | (continues or {}), manifest))

    def submit(self):
        models = self.random.sample(MODELS, self.random.randint(1, 2))
        contents = {model: f"{model}{self.random.randrange(4)}" for model in models}
        return lambda store: submit(store, contents), lambda: self.record(
            "latest", self.now("latest") | contents
        )

    def promote(self):
        model, versions = self.random.choice([None, *MODELS]), len(self.steps["latest"])

        def landed(dry=False):
            if dry:
                return bool(self.now("latest")) and (model is None or model in self.now("latest"))
            # The source was read at some moment since the promotion began.
            sources = [moment.contents for moment in self.steps["latest"][max(versions - 1, 0) :]]
            allowed = [
                self.graft(self.now("prod"), source, [model] if model else MODELS) for source in sources
            ]
            assert self.actual("prod") in allowed
            return self.record("prod", self.actual("prod"))

        return lambda store: farm.promote("latest", "prod", store=store, models=model, allow=CAUSES), landed

    def rollback(self):
        channel, model = self.random.choice(CHANNELS), self.random.choice([None, None, *MODELS])
        models = [model] if model else MODELS

        def landed(dry=False):
            steps, now = self.steps[channel], self.now(channel)
            at = dict.fromkeys(models, len(steps) - 1)
            for index in reversed(range(len(steps))):
                here = [name for name in models if at[name] >= index]
                if (then := self.graft(now, steps[index].contents, here)) != now:
                    if dry:
                        return index >= self.oldest_kept[channel]
                    return self.record(channel, then, dict.fromkeys(here, index))
                at |= {name: steps[index].continues[name] for name in here}
            assert dry, "rolled back with nothing to go back to"
            return False

        return lambda store: farm.rollback(store=store, channel=channel, models=model), landed

    def gc(self):
        keep, grace = self.random.randint(1, 4), self.random.choice([0, 0, 3600])
        if grace:
            for path in sorted(self.store.backend.root.rglob("*")):
                if random.Random(path.name).random() < 0.8:
                    os.utime(path, (1e9, 1e9))

        def act(store):
            for channel, steps in self.steps.items():
                self.oldest_kept[channel] = max(self.oldest_kept[channel], len(steps) - keep)
            self.seen["deleted"] += len(farm.gc(store=store, keep=keep, grace=grace, yes=True).garbage)

        return act, None

    def pin(self):
        moment = self.steps["latest"][-1] if self.steps["latest"] else None

        def act(store):
            if moment:
                farm.pin(moment.manifest, store=store)
                self.pins[moment.manifest] = moment.contents

        return act, lambda dry: True

    def unpin(self):
        def act(store):
            if self.pins:
                farm.pin(self.pins.popitem()[0], store=store, remove=True)

        return act, lambda dry: True

    @staticmethod
    def graft(base, donor, models):
        return {m: c for m, c in base.items() if m not in models} | {
            m: donor[m] for m in models if m in donor
        }

    def actual(self, channel=None, manifest=None):
        engines = farm.ls(store=self.store, channel=channel, manifest=manifest).engines
        return {entry.model: self.store.get_bytes(entry.sha256).decode() for entry in engines}

    def kept(self):
        moments = (m for channel in CHANNELS for m in self.steps[channel][self.oldest_kept[channel] :])
        return {moment.manifest: moment.contents for moment in moments} | self.pins

    def check(self):
        for channel, steps in self.steps.items():
            assert self.actual(channel) == self.now(channel)
            if steps:
                history = farm.history(store=self.store, channel=channel).steps
                expected = [(index + 1, moment.manifest) for index, moment in enumerate(steps)]
                assert [(step.sequence, step.manifest) for step in history] == expected[::-1][: len(history)]
                assert len(history) >= len(steps) - self.oldest_kept[channel]
        for manifest, contents in self.kept().items():
            assert self.actual(manifest=manifest) == contents

    def pull_everything(self, out):
        for manifest, contents in self.kept().items():
            if contents:
                farm.pull(contents, store=self.store, manifest=manifest, device=DEVICE, out=out)
            for model, content in contents.items():
                assert Path(out, model, "model.engine").read_text() == content
                assert Path(out, model, "labels.txt").read_text() == f"labels {content}"


class Fated(Watched):
    """One process's view of the store. At its `calls`-th call it is killed, or overtaken by another."""

    def __init__(self, world, fate, calls, landed):
        super().__init__(world.store.backend, self.meet_fate)
        self.world, self.fate, self.calls, self.landed = world, fate, calls, landed
        self.claims, self.moved, self.overtaken, self.lock = set(), False, False, threading.Lock()

    def meet_fate(self, method, key):
        if method == "delete" and key in self.claims and self.calls >= 0:
            return  # its work is over by the time that it withdraws its lease
        with self.lock:
            self.calls -= 1
            if self.fate == "killed" and self.calls < 0:
                raise Killed
            if self.fate == "overtaken" and self.calls < 0 and not self.overtaken:
                self.overtaken = True
                self.world.seen["overtaken"] += 1
                self.world.run(nested=True)
        if method in ("write", "swap") and key.startswith(("leases/", "locks/")):
            self.claims.add(key)

    def swap(self, key, data, tag):
        won = super().swap(key, data, tag)
        if won and key.startswith(layout.CHANNELS):
            self.moved = True
            self.landed()
        return won


@pytest.mark.parametrize("seed", SEEDS)
def test_every_kept_manifest_pulls_whole(store, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # processes die here, machines do not
    world = World(store, seed)
    store.backend.write("hints/durations.json", b"{}")
    for round_ in range(2):
        for _ in range(40):
            world.run()
            world.check()
        assert farm.fsck(store=store).problems == ()
        monkeypatch.setenv("FARM_CACHE", str(tmp_path / f"cache{round_}"))
        world.pull_everything(tmp_path / f"out{round_}")
    assert all(world.seen[kind] for kind in ("submit", "gc", "killed", "overtaken", "deleted")), world.seen
