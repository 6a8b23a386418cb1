"""Channels: names that move from manifest to manifest, one step at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import islice, pairwise

from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.records import MAX_RECORD_BYTES, Manifest, Policy, Rollout, Step, decode
from farm.store import layout
from farm.store.channel_memory import ChannelMemory, release_id
from farm.store.leases import Lease
from farm.store.rollouts import (
    Stage,
    next_rollout,
    require_same_release,
    staged_or_lost,
    still_staged,
)
from farm.store.signing import Keys, key_id
from farm.store.step_notes import MOST_LABELS, StepNote
from farm.store.store import Store
from farm.store.whole_models import require_complete
from farm.util.backoff import Backoff
from farm.util.hashing import hash_bytes
from farm.util.progress import Event, Progress, silent
from farm.util.text import format_size

DEFAULT_CHANNEL = "latest"
_ATTEMPTS = 100
_LARGEST_STEP = 1 << 18
# How far back a reader goes for what a step does not say itself, and of how many it reads the manifests.
LOOK_BACK = 100
_REPLAYED = 10


@dataclass(frozen=True)
class Head:
    """A channel's newest step, with its stored bytes and their tag for a swap."""

    step: Step
    data: bytes
    tag: str

    @cached_property
    def digest(self) -> str:
        return hash_bytes(self.data)


@dataclass(frozen=True)
class Release(Head):
    """A channel's newest step with its manifest."""

    manifest: Manifest


@dataclass(frozen=True)
class Move:
    """A change to a channel. Its functions are called again whenever another writer wins.

    `change` makes the new manifest from the newest release. `admit` sees the channel's memory with the
    old and the new manifest, and refuses by raising. `details` gives further fields of the step, and
    `set_policy` the new policy from the old. `known` is a release whose manifest need not be read again.
    A promotion with a `stage` offers the new manifest to that share of devices, and keeps the old one.

    With `over_damage`, a manifest that cannot be read reaches `change` as an empty one. With
    `over_untrusted`, a signer may replace a step that it does not trust, so `change` must take nothing
    from that step.
    """

    channel: str
    action: str
    change: Callable[[Release | None], Manifest]
    admit: Callable[[ChannelMemory, Manifest, Manifest], None] | None = None
    details: Callable[[], dict[str, object]] = dict
    note: StepNote = field(default_factory=StepNote)
    set_policy: Callable[[Policy | None], Policy | None] | None = None
    known: Release | None = None
    stage: Stage | None = None
    over_damage: bool = False
    over_untrusted: bool = False


def channel_names(store: Store) -> list[str]:
    keys = (info.key for info in store.records(layout.CHANNELS))
    names = (key.removeprefix(layout.CHANNELS).removesuffix(".json") for key in keys)
    return sorted(filter(layout.is_channel_name, names))


def is_trusted(step: Step, channel: str, keys: Keys) -> bool:
    return keys.is_trusted(step) and (not keys.trusted or step.channel == channel)


def require_trusted(step: Step, channel: str, keys: Keys) -> None:
    """With trusted keys, refuse a step that none of them signed for this channel."""
    if not keys.is_trusted(step):
        raise IntegrityError(f'Step {step.sequence} of channel "{channel}" {_why_not_trusted(step, keys)}.')
    if keys.trusted and step.channel != channel:
        raise IntegrityError(f'Channel "{channel}" holds a step that was signed for "{step.channel}".')


def _why_not_trusted(step: Step, keys: Keys) -> str:
    signers, trusted = {each.key for each in step.signatures}, set(map(key_id, keys.trusted))
    if not signers:
        return "is not signed, as its writer gave no --sign-key"
    if signers & trusted:
        return "was altered after it was signed"
    theirs, ours = (", ".join(sorted(name[:12] for name in names)) for names in (signers, trusted))
    return f"is not signed by a trusted key: it names key {theirs}, and you trust {ours}"


def require_trusted_source(step: Step, channel: str, keys: Keys) -> None:
    """`require_trusted` for someone who may write, and so has ways out that a device has not."""
    try:
        require_trusted(step, channel, keys)
    except IntegrityError as error:
        colleague = "If a colleague signed it, add:  --trust THEIR.pub\n" if step.signatures else ""
        raise IntegrityError(
            f"{error}\n{colleague}"
            f"To go on without that signature, find a manifest that you know to be good:  "
            f"farm history --channel {channel}\n"
            f"and sign it:  farm promote DIGEST {channel} --sign-key PATH"
        ) from None


def read_step(store: Store, channel: str) -> Head | None:
    """The newest step alone, which can be read even where its manifest is damaged."""
    key = layout.channel_key(channel)
    stored = store.backend.read(key)
    if stored is None:
        return None
    return Head(decode(Step, stored.data, f"{store.url}/{key}"), stored.data, stored.tag)


def read_channel(store: Store, channel: str, known: Release | None = None) -> Release | None:
    """The newest release, or None for a channel that has none. Signatures are not checked here."""
    head = read_step(store, channel)
    if head is None:
        return None
    same = known is not None and known.step.manifest == head.step.manifest
    manifest = known.manifest if known and same else store.get_manifest(head.step.manifest)
    return Release(head.step, head.data, head.tag, manifest)


def steps_from(store: Store, head: Head) -> Iterator[tuple[Step, str]]:
    """A step and its ancestors with their digests, newest first, as far as the store still has them."""
    step, digest = head.step, head.digest
    while True:
        yield step, digest
        if step.parent is None or (data := store.find_bytes(step.parent)) is None:
            return
        digest = step.parent
        step = decode(Step, data, f"Step {digest}")


def step_at(store: Store, head: Head, sequence: int) -> Step:
    step = next((step for step, _ in steps_from(store, head) if step.sequence <= sequence), None)
    if step is None or step.sequence != sequence:
        raise BadInput(
            f'Channel "{head.step.channel}" has no step {sequence}, or farm gc did not keep it.\n'
            f"See those that it has:  farm history --channel {head.step.channel}"
        )
    return step


def _last_memory(store: Store, newest: Head) -> tuple[ChannelMemory, list[Step]]:
    """The memory of the last step that has one, and the steps from `newest` back to that one."""
    steps: list[Step] = []
    memory = None
    with suppress(IntegrityError):
        for step, _ in islice(steps_from(store, newest), LOOK_BACK):
            steps.append(step)
            if memory := ChannelMemory.of(step):
                break
    return memory or ChannelMemory(), steps


def read_policy(store: Store, head: Head) -> Policy | None:
    """A step of trt-farm 0.1 says nothing of the policy, which then is the one before it."""
    return _last_memory(store, head)[0].policy


def recall(store: Store, newest: Head | None) -> ChannelMemory:
    """A channel's memory, replayed from its history for the steps that trt-farm 0.1 wrote."""
    memory, steps = _last_memory(store, newest) if newest else (ChannelMemory(), [])
    for before, step in pairwise(reversed(steps[: _REPLAYED + 1])):
        with suppress(IntegrityError):
            old, new = (store.get_manifest(each.manifest) for each in (before, step))
            memory = memory.after(old, new, step.sequence, step.action)
    return memory


def search_newest_step(store: Store, channel: str, keys: Keys) -> Head | None:
    """The highest trusted step among the blobs, for when the channel's own file cannot be relied on."""

    def read(key: str) -> Head | None:
        stored = store.backend.read(key)
        if stored is None or layout.blob_key(hash_bytes(stored.data)) != key:
            return None
        try:
            step = decode(Step, stored.data, key)
        except (IntegrityError, BadInput):
            return None
        return Head(step, stored.data, "") if step.channel == channel and keys.is_trusted(step) else None

    small = [info.key for info in store.backend.list(layout.BLOBS) if info.size <= _LARGEST_STEP]
    with ThreadPoolExecutor(16) as pool:
        found = filter(None, pool.map(read, small))
        return max(found, key=lambda head: (head.step.sequence, head.step.time), default=None)


def require_writable(release: Head | None, channel: str, keys: Keys) -> None:
    """Refuse to build on a step that no trusted key signed, or to leave a signed channel unsigned."""
    if release is None:
        return
    if release.step.signatures and keys.signer is None:
        raise BadInput(f'Channel "{channel}" is signed, and this write would not be.\nAdd:  --sign-key PATH')
    require_trusted_source(release.step, channel, keys)


def move_channel(lease: Lease, move: Move, keys: Keys, progress: Progress = silent) -> Release | None:
    """Make the move a new step, unless it changes nothing. Its blobs must be in the store already."""
    store, channel, note = lease.store, move.channel, move.note
    replacing = move.over_untrusted and keys.signer is not None
    highest = search_newest_step(store, channel, keys) if replacing else None
    for _ in Backoff(_ATTEMPTS, first=0.02):
        current, intact = _read_to_replace(store, move)
        if not replacing:
            require_writable(current, channel, keys)
        # A signer that replaces a step takes nothing from it.
        trusted = current if current and is_trusted(current.step, channel, keys) else None
        before, after = _outcome(store, move, current, trusted, highest)
        if current is None and not after.stable.engines and not after.memory.policy:
            return None
        if trusted and intact and _sequence(trusted) >= _sequence(highest) and after.is_like(before):
            if note.message or (note.labels and move.action in ("promote", "rollback")):
                progress(Event("warning", f"No step was made, so this is not recorded: {note.describe()}"))
            return current
        untouched = current.step.manifest if current and intact and after.stable is before.stable else None
        step = Step(
            channel=channel,
            sequence=_next_sequence(current, highest),
            manifest=untouched or store.put_bytes(_encoded(after.stable)).sha256,
            parent=current.digest if current else None,
            time=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            action=move.action,
        )
        fields = _step_fields(store, move, trusted, before, after, step.sequence)
        step = keys.sign(Step.model_validate(step.to_json() | fields))
        made = Release(step, step.encode(), "", after.stable)
        if after.staged:
            store.put_bytes(_encoded(after.staged))
        store.put_bytes(made.data)
        lease.require_held()
        tag = current.tag if current else None
        if store.swap(layout.channel_key(channel), made.data, tag) or _landed(store, made):
            return made
    raise StoreUnavailable(f'Other writers kept moving channel "{channel}". Try again.')


@dataclass(frozen=True)
class _State:
    """What a channel holds. `staged` is the manifest of its `rollout`, where a move has made one."""

    memory: ChannelMemory
    stable: Manifest
    rollout: Rollout | None
    staged: Manifest | None = None

    def is_like(self, other: "_State") -> bool:
        ours, theirs = ((each.memory, each.stable.encode(), each.rollout) for each in (self, other))
        return ours == theirs


def _sequence(head: Head | None) -> int:
    return head.step.sequence if head else 0


def _next_sequence(current: Head | None, highest: Head | None) -> int:
    """Devices refuse a step below one that they have seen, whatever has been put in its place since."""
    return max(_sequence(current), _sequence(highest)) + 1


def _outcome(
    store: Store, move: Move, current: Release | None, trusted: Release | None, highest: Head | None
) -> tuple[_State, _State]:
    """The channel before and after a move. Raises if the move is refused."""
    running = trusted.step.rollout if trusted else None
    before = _State(recall(store, current), current.manifest if current else Manifest(), running)
    memory = before.memory
    if highest and _sequence(trusted) < highest.step.sequence:
        # Overwriting a signed channel must not be a way to shed its policy or its rollbacks.
        signed = recall(store, highest)
        memory = signed.model_copy(update={"policy": signed.policy or memory.policy})
    if move.set_policy:
        memory = memory.model_copy(update={"policy": move.set_policy(memory.policy)})
    new = move.change(current)
    stable, staged = _stable_and_staged(store, move, trusted, new)
    for manifest in filter(None, (stable, staged)):
        require_complete(before.stable, manifest, move.channel)
    if move.admit:
        move.admit(memory, before.stable, new)
    rollout = next_rollout(running, move.stage, staged, _next_sequence(current, highest)) if staged else None
    return before, _State(memory, stable, rollout, staged)


def _stable_and_staged(
    store: Store, move: Move, current: Release | None, new: Manifest
) -> tuple[Manifest, Manifest | None]:
    """The manifest of the channel after a move, and the one that a rollout then offers."""
    if move.stage and not (current and (current.manifest.engines or current.step.rollout)):
        raise BadInput(
            f'Channel "{move.channel}" has no release for its other devices to stay on.\n'
            "Promote this one with no --percent."
        )
    if current is None:
        return new, None
    if move.action == "promote":
        require_same_release(store, current.step, new)
        return (current.manifest, new) if move.stage and new != current.manifest else (new, None)

    def change(staged: Manifest) -> Manifest:
        return move.change(replace(current, manifest=staged))

    return new, still_staged(store, current.step, current.manifest, move.action, change)


def _step_fields(
    store: Store, move: Move, trusted: Head | None, before: _State, after: _State, sequence: int
) -> dict[str, object]:
    left = before.stable
    if trusted and before.rollout and move.action == "rollback":
        left = Manifest(engines=(*left.engines, *staged_or_lost(store, trusted.step).engines))
    return {
        **after.memory.after(left, after.stable, sequence, move.action).step_fields(),
        **_note_fields(
            move.note, before.stable, after.staged if move.stage and after.staged else after.stable
        ),
        **({"rollout": after.rollout.to_json()} if after.rollout else {}),
        **move.details(),
    }


def _note_fields(note: StepNote, old: Manifest, new: Manifest) -> dict[str, object]:
    """A step also has the labels of the engines that it brings, so that the history needs no manifest."""
    held = {release_id(entry): entry.labels for entry in old.engines}
    values: dict[str, set[str]] = defaultdict(set)
    for entry in (
        entry for entry in new.engines if entry.labels and held.get(release_id(entry)) != entry.labels
    ):
        for key, value in entry.labels.items():
            values[key].add(value)
    brought = {
        key: ",".join(sorted(found)[:3]) + (",..." if len(found) > 3 else "")
        for key, found in sorted(values.items())[:MOST_LABELS]
    }
    return StepNote(labels=brought | note.labels, message=note.message).model_dump(exclude_defaults=True)


def _read_to_replace(store: Store, move: Move) -> tuple[Release | None, bool]:
    """The newest release, and whether its manifest could be read."""
    if not move.over_damage:
        return read_channel(store, move.channel, move.known), True
    if (head := read_step(store, move.channel)) is None:
        return None, True
    try:
        return Release(head.step, head.data, head.tag, store.get_manifest(head.step.manifest)), True
    except IntegrityError:
        return Release(head.step, head.data, head.tag, Manifest()), False


def _encoded(manifest: Manifest) -> bytes:
    content = manifest.encode()
    if len(content) > MAX_RECORD_BYTES:
        raise BadInput(
            f"The manifest would be larger than the limit of {format_size(MAX_RECORD_BYTES)}, "
            "so nothing could read it. Spread the models over several channels."
        )
    return content


def _landed(store: Store, ours: Head) -> bool:
    """A write whose answer was lost is sent again, and then loses to its own first try."""
    newest = read_step(store, ours.step.channel)
    for step, digest in steps_from(store, newest) if newest else ():
        if step.sequence <= ours.step.sequence:
            return digest == ours.digest
    return False
