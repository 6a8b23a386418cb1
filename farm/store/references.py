"""The ways to name a manifest: a channel, one of its steps as `channel@sequence`, or a digest."""

import os
import re
from dataclasses import dataclass

from farm.errors import BadInput, StoreUnavailable
from farm.records import Manifest, Step
from farm.store import layout
from farm.store.channels import channel_names, read_step, require_trusted_source, step_at
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.text import suggest


@dataclass(frozen=True)
class ResolvedManifest:
    """A manifest and its digest. `step` is None where the digest itself was given."""

    digest: str
    manifest: Manifest
    step: Step | None = None


def as_digest(text: str) -> str | None:
    """The digest that `text` spells, if it does. No channel's name is long enough to be one."""
    match = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", text.strip().lower())
    return match[1] if match else None


def looks_like_digest(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{7,}", text) is not None


def manifest_at(store: Store, text: str) -> ResolvedManifest:
    """The manifest whose digest a user gave."""
    digest = as_digest(text)
    if digest is None:
        raise BadInput(f'"{text}" is not a manifest digest. Give all 64 digits, as farm history shows them.')
    key = layout.blob_key(digest)
    if store.backend.stat(key) is None:
        raise BadInput(
            f"{store.url} has no manifest {digest}. If farm gc removed it, only a mirror can have it.\n"
            "See the manifests of a channel:  farm history"
        )
    # Records are canonical JSON, so this tells an engine from a manifest without fetching the engine.
    if b"".join(store.backend.stream(key, 0, 2)) == b'{"':
        manifest = store.get_manifest(digest)
        if "engines" in manifest.model_fields_set:
            return ResolvedManifest(digest, manifest)
    raise BadInput(f"{digest} is in {store.url}, but is not a manifest. See those there are:  farm history")


def absent_channel(store: Store, channel: str) -> str:
    """That a channel is not there, and what may have been meant."""
    if "://" not in store.url and not os.path.isdir(store.url):
        return f'There is no store at {store.url}, and so no channel "{channel}". Check that address.'
    try:
        known = f" {suggest(channel, channel_names(store))}"
    except (BadInput, StoreUnavailable):  # a hint must not fail for want of a listing
        known = ""
    digest = " Of a digest, give all 64 digits." if looks_like_digest(channel) else ""
    return f'{store.url} has no channel "{channel}".{known}{digest}'


def no_such_channel(store: Store, channel: str) -> BadInput:
    return BadInput(absent_channel(store, channel))


def resolve(store: Store, reference: str, keys: Keys) -> ResolvedManifest:
    """Find a manifest. With trusted keys, the step that names it has to be signed by one."""
    if as_digest(reference) or reference.startswith("sha256:"):
        return manifest_at(store, reference)
    channel, at, sequence = reference.partition("@")
    if at and not re.fullmatch(r"[0-9]{1,18}", sequence):
        raise BadInput(f'"{reference}" names no step. Write it like {channel or "prod"}@3.')
    head = read_step(store, channel)
    if head is None:
        raise no_such_channel(store, channel)
    require_trusted_source(head.step, channel, keys)
    step = step_at(store, head, int(sequence)) if at else head.step
    require_trusted_source(step, channel, keys)
    return ResolvedManifest(step.manifest, store.get_manifest(step.manifest), step)
