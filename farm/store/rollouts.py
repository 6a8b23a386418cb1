"""Staged rollouts: a channel offers a new release to a share of its devices, and keeps the stable one."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from farm.errors import BadInput, IntegrityError
from farm.records import Manifest, Rollout, Slot, Step
from farm.store.channel_memory import release_id
from farm.store.store import Store
from farm.util.hashing import hash_bytes
from farm.util.text import parse_percent


@dataclass(frozen=True)
class Stage:
    """The share of devices that a promotion is for, and the salt that picks them, if one was given."""

    percent: float
    salt: str | None

    @staticmethod
    def parse(percent: float | str | None, salt: str | None) -> "Stage | None":
        if percent is None:
            if salt is not None:
                raise BadInput("--salt picks the devices of a rollout. Add:  --percent SHARE")
            return None
        text = str(percent).strip()
        if not 0 < (share := parse_percent("--percent", text if text.endswith("%") else f"{text}%")) <= 100:
            raise BadInput(f"--percent {text} is not above 0 and up to 100. To end a rollout:  farm rollback")
        return Stage(share, None if salt is None else str(salt))


class OfferedEngine(NamedTuple):
    """What decides which devices get an engine. Checks and labels are no part of that."""

    slot: Slot
    release: str
    rank: int
    cc: tuple[str, ...]
    forward_compatible: bool


def offered_engines(manifest: Manifest) -> set[OfferedEngine]:
    return {
        OfferedEngine(e.slot, release_id(e), e.rank, e.built_for.cc, e.built_for.forward_compatible)
        for e in manifest.engines
    }


def changed_models(before: Manifest, after: Manifest) -> set[str]:
    """The models of which some device may get another engine."""
    return {each.slot.model for each in offered_engines(before) ^ offered_engines(after)}


def staged_manifest(store: Store, step: Step) -> Manifest | None:
    return store.get_manifest(step.rollout.manifest) if step.rollout else None


def staged_or_lost(store: Store, step: Step) -> Manifest:
    """For ending a rollout, which no damage may prevent."""
    with suppress(IntegrityError):
        return staged_manifest(store, step) or Manifest()
    return Manifest()


def require_no_rollout(step: Step, what: str) -> None:
    if rollout := step.rollout:
        raise BadInput(
            f'Channel "{step.channel}" is rolling a release out to {rollout.share}, '
            f"and takes no {what} meanwhile.\n"
            f"To finish that:  farm promote {rollout.manifest} {step.channel}\n"
            f"To end it:  farm rollback --channel {step.channel}"
        )


def require_same_release(store: Store, step: Step, promoted: Manifest) -> None:
    if (staged := staged_manifest(store, step)) and changed_models(staged, promoted):
        require_no_rollout(step, "other release")


def still_staged(
    store: Store, step: Step, stable: Manifest, action: str, change: Callable[[Manifest], Manifest]
) -> Manifest | None:
    """What a running rollout offers after a write that is no promotion; None if that ends it."""
    if step.rollout is None or action in ("rollback", "repair"):
        return None
    if action not in ("policy", "verify"):
        require_no_rollout(step, action)
    staged = store.get_manifest(step.rollout.manifest)
    changed, own = change(staged), offered_engines(staged) - offered_engines(stable)
    # If one of its own engines was withdrawn, its devices are better off with the stable release.
    return changed if own <= offered_engines(changed) else None


def next_rollout(running: Rollout | None, stage: Stage | None, staged: Manifest, sequence: int) -> Rollout:
    digest = hash_bytes(staged.encode())
    if running is None:
        assert stage is not None
        salt = secrets.token_hex(8) if stage.salt is None else stage.salt
        return Rollout(manifest=digest, percent=stage.percent, salt=salt, since=sequence)
    if stage and stage.salt not in (None, running.salt):
        raise BadInput("The rollout keeps the salt of its start, and so its devices. Leave out --salt.")
    return running.model_copy(update={"manifest": digest, "percent": (stage or running).percent})
