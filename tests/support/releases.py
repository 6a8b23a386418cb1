"""Releases of made-up bytes, for tests of what never opens an engine."""

from farm.records import BuiltFor, Entry, Manifest, Step
from farm.store import layout
from farm.store.channels import Move, move_channel, read_step
from farm.store.leases import writing
from farm.store.signing import Keys

RTX_4090 = {
    "gpu": "NVIDIA GeForce RTX 4090",
    "cc": "8.9",
    "os": "linux",
    "arch": "x86_64",
    "driver": "580.65",
}


def make_entry(store, data=b"engine", *, model="m", precision="fp16", target="t", built_for=None, **fields):
    """An entry whose blob is in the store. `built_for` overrides fields of an RTX engine for CC 8.9."""
    place = {"runtime": "tensorrt-rtx", "version": "1.7.1.116", "cuda": 13, "cc": ("8.9",)} | (
        built_for or {}
    )
    blob = store.put_bytes(data).to_json()
    return Entry(
        **blob, model=model, precision=precision, target=target, built_for=BuiltFor(**place), **fields
    )


def publish(store, *entries, channel="latest", keys=None):
    """Put entries into their slots of a channel, and return the release."""

    def change(current):
        manifest = current.manifest if current else Manifest()
        slots = {entry.slot for entry in entries}
        return manifest.with_engines([*(e for e in manifest.engines if e.slot not in slots), *entries])

    with writing(store) as lease:
        return move_channel(lease, Move(channel, "submit", change), keys or Keys())


def write_as_older_farm(store, channel, manifest, action="submit", **fields):
    """Make a step as the first release of farm does, with nothing carried forward."""
    head = read_step(store, channel)
    step = Step(
        channel=channel,
        sequence=head.step.sequence + 1 if head else 1,
        manifest=store.put_bytes(manifest.encode()).sha256,
        parent=head.digest if head else None,
        time="2026-01-01T00:00:00+00:00",
        action=action,
        **fields,
    )
    store.put_bytes(step.encode())
    store.backend.write(layout.channel_key(channel), step.encode())
