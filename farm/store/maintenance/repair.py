"""Setting damage aside, so that every channel reads again and the next submit rebuilds the rest."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone

from farm.errors import BadInput, IntegrityError
from farm.records import Manifest
from farm.store import layout
from farm.store.channels import (
    Head,
    Move,
    channel_names,
    is_trusted,
    move_channel,
    read_step,
    search_newest_step,
)
from farm.store.history import earlier_steps
from farm.store.leases import Lease
from farm.store.maintenance.fsck import Problem, scan
from farm.store.reachability import Pin, read_pins
from farm.store.references import as_digest
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.progress import silent


def repair(
    lock: Lease, problems: list[Problem], keys: Keys, is_sound: Callable[[Manifest], bool]
) -> list[Problem]:
    """The problems with what was done about each, and any that only came to light meanwhile.

    A channel goes back only to a manifest that `is_sound`.
    """
    store = lock.store
    done = [_repair_one(lock, problem, keys) for problem in problems]
    if any(problem.kind == "channel" or problem.key.startswith(layout.PINS) for problem in problems):
        # What a channel or a pin names could not be looked at while it was unreadable.
        seen = {problem.key for problem in problems}
        hidden = (problem for problem in scan(store, keys, silent).problems if problem.key not in seen)
        done += [_repair_one(lock, problem, keys) for problem in hidden]
    for channel in channel_names(store):
        if head := read_step(store, channel):
            if _is_lost(store, head.digest):
                store.put_bytes(head.data)
            if _is_lost(store, head.step.manifest):
                done.append(_replace_manifest(lock, channel, head, keys, is_sound))
            elif head.step.rollout and _is_lost(store, head.step.rollout.manifest):
                move = Move(channel, "repair", lambda current: current.manifest if current else Manifest())
                done.append(_moved(lock, move, keys, "its rollout was ended"))
    for pin in read_pins(store):
        if _is_lost(store, pin.manifest):
            key = layout.pin_key(pin.manifest)
            done.append(
                _repaired(Problem(key=key, kind="record", cause="pins a lost manifest"), _aside(lock, key))
            )
    return done


def _is_lost(store: Store, digest: str) -> bool:
    return store.backend.stat(layout.blob_key(digest)) is None


def _repaired(problem: Problem, how: str) -> Problem:
    return problem.model_copy(update={"repair": how})


def _aside(lock: Lease, key: str) -> str:
    lock.require_held()
    with suppress(FileNotFoundError):
        lock.store.backend.move(key, layout.DAMAGED + key)
    return f"set aside in {layout.DAMAGED}"


def _repair_one(lock: Lease, problem: Problem, keys: Keys) -> Problem:
    backend, key = lock.store.backend, problem.key
    name = key.rpartition("/")[2].removesuffix(".json")
    match problem.kind:
        case "record" if key.startswith(layout.PINS) and (digest := as_digest(name)):
            backend.write(key, Pin(manifest=digest, time=datetime.now(timezone.utc).isoformat()).encode())
            return _repaired(problem, "pinned again")
        case "corrupt" | "record":
            return _repaired(problem, _aside(lock, key))
        case "missing":
            if backend.stat(layout.DAMAGED + key) is None:
                backend.write(layout.DAMAGED + key, b"")
            return _repaired(problem, "noted as lost")
        case "step":
            return _repaired(problem, "copied")
        case "channel":
            # Putting an unsigned step back signs nothing, and keeps gc away from the channel's engines.
            newest = search_newest_step(lock.store, name, keys) or search_newest_step(
                lock.store, name, Keys()
            )
            damaged = backend.read(key)
            if newest is None or damaged is None:
                return _repaired(problem, _aside(lock, key))
            backend.write(layout.DAMAGED + key, damaged.data)
            lock.require_held()
            backend.write(key, newest.data)
            return _repaired(problem, f"restored to step {newest.step.sequence}, the newest among the blobs")
    return problem


def _replace_manifest(
    lock: Lease, channel: str, head: Head, keys: Keys, is_sound: Callable[[Manifest], bool]
) -> Problem:
    """Roll a channel whose manifest is lost back to the last sound one that is there, or else empty it."""
    manifest, details, how = Manifest(), dict[str, object](), "emptied, as no sound earlier manifest is left"
    try:
        for step, undone in earlier_steps(lock.store, head):
            if not is_trusted(step, channel, keys):
                break
            if undone or _is_lost(lock.store, step.manifest):
                continue
            if is_sound(earlier := lock.store.get_manifest(step.manifest)):
                manifest, details = earlier, {"restores": step.sequence}
                how = f"rolled back to step {step.sequence}"
                break
    except (BadInput, IntegrityError) as error:
        return _lost_manifest(channel, f". {error}")
    return _moved(
        lock, Move(channel, "repair", lambda _: manifest, details=details.copy, over_damage=True), keys, how
    )


def _moved(lock: Lease, move: Move, keys: Keys, how: str) -> Problem:
    try:
        move_channel(lock, move, keys)
    except (BadInput, IntegrityError) as error:
        return _lost_manifest(move.channel, f". {error}")
    return _repaired(_lost_manifest(move.channel), how)


def _lost_manifest(channel: str, more: str = "") -> Problem:
    return Problem(key=layout.channel_key(channel), kind="channel", cause=f"names a lost manifest{more}")
