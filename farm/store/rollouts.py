"""Staged rollouts: a channel offers a new release to a share of its devices, and keeps the stable one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from farm.errors import BadInput, IntegrityError
from farm.records import Manifest, Rollout, Slot, Step
from farm.store.channel_memory import release_id
from farm.store.store import Store


@dataclass(frozen=True)
class Stage:
    """The share of devices that a promotion is for. The salt counts only where it starts a rollout."""

    percent: float
    salt: str


def staged_manifest(store: Store, step: Step) -> Manifest | None:
    return store.get_manifest(step.rollout.manifest) if step.rollout else None


def staged_or_lost(store: Store, step: Step) -> Manifest:
    """For ending a rollout, which no damage may prevent."""
    with suppress(IntegrityError):
        return staged_manifest(store, step) or Manifest()
    return Manifest()


def offers(manifest: Manifest) -> set[tuple[Slot, str, tuple[str, ...], bool]]:
    """What devices get of a manifest. Checks and labels are no part of that."""
    return {(e.slot, release_id(e), e.built_for.cc, e.built_for.forward_compatible) for e in manifest.engines}


def require_no_rollout(step: Step, what: str) -> None:
    if rollout := step.rollout:
        raise BadInput(
            f'Channel "{step.channel}" is rolling a release out to {rollout.share}, '
            f"and takes no {what} meanwhile.\n"
            f"To finish that:  farm promote {rollout.manifest} {step.channel}\n"
            f"To end it:  farm rollback --channel {step.channel}"
        )


def still_staged(
    store: Store, step: Step, stable: Manifest, action: str, change: Callable[[Manifest], Manifest]
) -> Manifest | None:
    """What a running rollout offers after a write that is no promotion; None if that ends it."""
    if action in ("rollback", "repair"):
        return None
    if action not in ("policy", "verify"):
        require_no_rollout(step, action)
    assert step.rollout is not None
    staged = store.get_manifest(step.rollout.manifest)
    changed = change(staged)
    # If one of its own engines was withdrawn, its devices are better off with the stable release.
    return changed if offers(staged) - offers(stable) <= offers(changed) else None


def next_rollout(running: Rollout | None, stage: Stage | None, manifest: str, sequence: int) -> Rollout:
    if running is None:
        assert stage is not None
        return Rollout(manifest=manifest, percent=stage.percent, salt=stage.salt, since=sequence)
    return running.model_copy(update={"manifest": manifest, "percent": (stage or running).percent})
