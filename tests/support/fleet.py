"""Devices that pull for real in this process, each with a cache and a folder of its own."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import farm
from tests.support.releases import make_entry, publish

KINDS = {"RTX 3090": "8.6", "RTX 4090": "8.9", "RTX 5090": "12.0"}
HEALTH_CHECK = '! grep -q bad "$FARM_ENGINE"'


def release(store, run, bad=(), model="m", channel="latest", keys=None):
    """An engine for each kind of GPU. Those for the kinds in `bad` fail the health check."""
    entries = [
        make_entry(
            store,
            f"{run} {model} {cc}{' bad' * (gpu in bad)}".encode(),
            model=model,
            target=f"cc{cc}",
            built_for={"cc": (cc,)},
        )
        for gpu, cc in KINDS.items()
    ]
    return publish(store, *entries, channel=channel, keys=keys).step.manifest


@dataclass
class Device:
    id: str
    gpu: str
    store: object
    reports: str
    channel: str = "prod"
    model: str = "m"

    @property
    def description(self):
        return {"gpu": self.gpu, "runtimes": {"tensorrt-rtx": "1.7.1.116"}}

    @property
    def options(self):
        where = {"store": self.store, "channel": self.channel, "out": Path("devices", self.id, "out")}
        return where | {
            "device": self.description,
            "device_id": self.id,
            "report": self.reports,
            "health_check": HEALTH_CHECK,
        }

    def pull(self, **more):
        with mock.patch.dict(os.environ, FARM_CACHE=str(Path("devices", self.id, "cache").absolute())):
            return farm.pull(self.model, **self.options | more)

    @property
    def run(self):
        """The training run of the engine in its folder."""
        with suppress(FileNotFoundError):
            return Path("devices", self.id, "out", self.model, "model.engine").read_text().split()[0]
        return None
