"""Choosing what a rollback restores, and finding who else holds what it undid."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress, takewhile

from farm.checks.faults import faulty_entries
from farm.checks.narrowing import as_built, withdrawn_whole
from farm.deploy.choose import matching_models, select_models
from farm.errors import BadInput, FarmError, IntegrityError
from farm.records import Entry, Manifest, Step
from farm.releases.objections import offer
from farm.store.channel_memory import ChannelMemory
from farm.store.channels import (
    DEFAULT_CHANNEL,
    Release,
    channel_names,
    read_channel,
    require_trusted_source,
    step_at,
    steps_from,
)
from farm.store.history import earlier_steps
from farm.store.rollouts import changed_models, require_no_rollout, staged_or_lost
from farm.store.signing import Keys
from farm.store.store import Store
from farm.store.whole_models import with_other_parts
from farm.util.hashing import hash_bytes
from farm.util.progress import Event, Progress


@dataclass(frozen=True)
class Restore:
    """What a rollback brings back: `models`, or for None everything, from one step's manifest."""

    sequence: int
    manifest: Manifest
    models: set[str] | None

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self.manifest.engines if self.models is None or entry.model in self.models]


def named_channel(store: Store, channel: str | None, command: str) -> str:
    """A command that takes a release away goes to `latest` only where no other channel could be meant."""
    if channel is not None:
        return channel
    if set(names := channel_names(store)) - {DEFAULT_CHANNEL}:
        raise BadInput(
            f"farm {command} does not guess the channel, and {store.url} has: {', '.join(names)}. "
            "Nothing was changed.\nAdd:  --channel NAME"
        )
    return DEFAULT_CHANNEL


def select_whole(patterns: Iterable[str], entries: Sequence[Entry], where: str) -> set[str]:
    """The models that a move takes. One part stands for all the parts of its model."""
    named = with_other_parts(select_models(patterns, entries, where), entries)
    return named & {entry.model for entry in entries}


def stable_step(store: Store, head: Release) -> Step:
    """Where the end of a rollout goes back to: the step before it, or a later one that changed the stable
    release. Devices pass over the steps after that one, and must not miss a withdrawal."""
    assert head.step.rollout is not None
    first, steps = head.step.rollout.since - 1, (step for step, _ in steps_from(store, head))
    *_, step = takewhile(lambda step: step.sequence >= first and step.manifest == head.step.manifest, steps)
    return step


def still_holding(
    store: Store, channel: str, old: Release, new: Release, progress: Progress
) -> tuple[str, ...]:
    """The other channels with what a rollback took out. The rollback stands even if this fails."""
    had = Manifest(engines=(*old.manifest.engines, *staged_or_lost(store, old.step).engines))
    undone = ChannelMemory().after(had, new.manifest, new.step.sequence, "rollback")

    def holds(name: str) -> bool:
        try:
            release = read_channel(store, name, old)
        except FarmError as error:
            progress(Event("warning", f'Channel "{name}" may still hold what was undone: {error}'))
            return False
        served = (release.manifest, staged_or_lost(store, release.step)) if release else ()
        return any(undone.rolled_back_at(entry) for manifest in served for entry in manifest.engines)

    try:
        others = [name for name in channel_names(store) if name != channel] if undone.rolled_back else []
    except FarmError as error:
        progress(Event("warning", f"Other channels may still hold what was undone: {error}"))
        return ()
    with ThreadPoolExecutor(8) as pool:
        return tuple(compress(others, pool.map(holds, others)))


def _released(entries: Iterable[Entry]) -> list[Entry]:
    """The entries without what a later submit or check may add to the same engine."""
    added: dict[str, object] = {
        "checks": (),
        "unchecked": (),
        "labels": {},
        "analysis": None,
        "converted": None,
        "computes_in": None,
    }
    return [as_built(entry).model_copy(update=added) for entry in entries]


@dataclass(frozen=True)
class RollbackSearch:
    """The search for the step to go back to, from `current` and by digests alone.

    `patterns` is None for the whole channel.
    """

    store: Store
    channel: str
    current: Release
    patterns: Sequence[str] | None
    keys: Keys

    def to(self, sequence: int) -> Restore:
        self._require_rollout_chosen()
        step = step_at(self.store, self.current, sequence)
        manifest = self._manifest_of(step)
        return Restore(
            step.sequence, manifest, self._chosen([*manifest.engines, *self.current.manifest.engines])
        )

    def previous(self) -> Restore:
        """The last state of the chosen models that differs from this one, and that was not undone.

        Adding checks or labels is no release, and neither is taking away what failed a check.
        """
        now = self.current.manifest
        if self.current.step.rollout:
            self._require_rollout_chosen()
            step = stable_step(self.store, self.current)
            return Restore(step.sequence, self._manifest_of(self.current.step), None)
        seen = {entry.model: entry for entry in now.engines}
        for step, undone in earlier_steps(self.store, self.current):
            if step.manifest == self.current.step.manifest:
                # Being the ancestor of a signed step says nothing for a step's own content.
                require_trusted_source(step, self.channel, self.keys)
                continue
            if step.action == "policy" and step.manifest == hash_bytes(Manifest().encode()):
                continue  # A policy that was set before the first release.
            manifest = self._manifest_of(step)
            seen |= {entry.model: entry for entry in manifest.engines}
            known = [*seen.values(), *now.engines]
            named = (name for each in self.patterns or ("*",) for name in matching_models(each, known))
            models = (with_other_parts(named, known) - with_other_parts(undone, known)) & seen.keys()
            before = [entry for entry in manifest.engines if entry.model in models]
            after = [entry for entry in now.engines if entry.model in models]
            held = {entry.sha256 for entry in after}
            failed = [entry for entry, _ in self._faulty(before)]
            sound = withdrawn_whole(before, [e for e in before if e.sha256 in held or e not in failed])
            if _released(sound) != _released(after):
                everything = self._chosen(known) is None and not undone
                return Restore(step.sequence, manifest, None if everything else models)
        chosen = self._chosen([*seen.values()])
        what = "release" if chosen is None else f"release of {', '.join(sorted(chosen))}"
        *_, (oldest, _) = steps_from(self.store, self.current)
        lost = f" farm gc removed the steps before {oldest.sequence}." if oldest.parent else ""
        raise BadInput(
            f'Channel "{self.channel}" has no earlier {what} to go back to.{lost}\n{self._history()}'
        )

    def _require_rollout_chosen(self) -> None:
        """A rollout ends whole, and so only by a rollback of a model that it changes."""
        if self.current.step.rollout and self.patterns:
            stable, staged = self.current.manifest, staged_or_lost(self.store, self.current.step)
            if not changed_models(stable, staged) & (
                self._chosen([*stable.engines, *staged.engines]) or set()
            ):
                require_no_rollout(self.current.step, "rollback of other models")

    def faults(self, restore: Restore) -> list[str]:
        """A line for each engine that would come back though it was found wrong."""
        return [f"{entry.title} {fault}" for entry, fault in self._faulty(restore.entries)]

    def _faulty(self, entries: Iterable[Entry]) -> list[tuple[Entry, str]]:
        offered = set(map(offer, self.current.manifest.engines))
        return faulty_entries(
            self.store, (entry for entry in entries if offer(entry) not in offered), self.keys
        )

    def _chosen(self, entries: Sequence[Entry]) -> set[str] | None:
        if self.patterns is None:
            return None
        return select_whole(self.patterns, entries, f'Channel "{self.channel}"')

    def _manifest_of(self, step: Step) -> Manifest:
        require_trusted_source(step, self.channel, self.keys)
        try:
            return self.store.get_manifest(step.manifest)
        except IntegrityError as error:
            raise IntegrityError(
                f"Step {step.sequence} cannot be restored: {error}\n{self._history()}"
            ) from error

    def _history(self) -> str:
        return f"See the steps, and name one with --to:  farm history --channel {self.channel}"
