"""What a promotion, a submit or an import has to pass on its way into a channel."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from farm.checks.faults import faulty_entries
from farm.errors import BadInput
from farm.records import Entry, Level, Manifest, Policy
from farm.releases import objections
from farm.releases.interface import Predecessors
from farm.releases.objections import Objection
from farm.store.channel_memory import ChannelMemory, release_id
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import Keys
from farm.store.step_notes import CAUSES, Cause
from farm.store.store import Store
from farm.util.progress import Event, Progress

_REMEDIES: dict[Cause, str] = {
    "stale": "Build the stale engines from the model's present weights.",
    "failed": "Mend the model or its tolerances, and submit again.",
    "unmeasured": "Submit it with its analysis on, or check it where such a GPU is:  farm verify",
    "lost-target": "Submit what is missing, or move only some --models.",
    "unchecked": "Check them where such a GPU is:  farm verify",
    "synthetic": "Give the model samples under verify: in its job file, and check it on a GPU.",
    "unevaluated": "Give the model evaluate: in its job file, and submit it again.",
    "interface": "Publish it under another name, or update the model's callers first.",
    "rolled-back": "Submit a mended model, or move only the other --models.",
    "slower": "See what changed:  farm diff",
    "unhealthy": "See the devices:  farm fleet --channel NAME --devices",
}


class GateRefusal(BadInput):
    """A move that a gate of the channel stopped."""


@dataclass
class Gates:
    """The gates of one move. `admit` runs again whenever another writer wins.

    `incoming` is what a promotion takes from its source, and `level` its `--require-check`. `fleet` gives
    the objections of the devices' reports. `passed` has the objections that did not stop the last try.
    """

    store: Store
    keys: Keys
    channel: str
    action: Literal["promote", "submit", "import"]
    allow: frozenset[str]
    level: Level | None = None
    incoming: list[Entry] = field(default_factory=list)
    fleet: Callable[[Policy], Iterable[Objection]] | None = None
    passed: list[Objection] = field(default_factory=list)

    def admit(self, memory: ChannelMemory, old: Manifest, new: Manifest) -> None:
        later = (memory.policy or Policy()).model_extra or {}
        if unknown := [name for name, value in later.items() if value]:
            raise GateRefusal(
                f'The policy of "{self.channel}" has gates that this farm is too old to apply '
                f"({', '.join(unknown)}), so the channel did not move. Upgrade farm."
            )
        found = list(dict.fromkeys(self._objections(memory, old, new)))
        standing = self._standing(memory.policy) - self.allow
        if blocking := [each for each in found if each.cause in standing]:
            raise GateRefusal(self._refusal(blocking, memory.policy))
        self.passed = found

    @property
    def waived(self) -> list[str]:
        """The gates that had something against the move, and that it was allowed past."""
        met = {each.cause for each in self.passed}
        return [cause for cause in CAUSES if cause in met and cause in self.allow]

    def step_fields(self) -> dict[str, object]:
        return {"allowed": self.waived} if self.waived else {}

    def warnings(self, *, but: Cause | None = None) -> list[str]:
        return [
            f"{each.text}{f' (--allow {each.cause})' if each.cause in self.allow else ''}."
            for each in self.passed
            if but is None or each.cause != but
        ]

    def warn(self, progress: Progress, *, but: Cause | None = None) -> None:
        for warning in self.warnings(but=but):
            progress(Event("warning", warning))

    def _standing(self, policy: Policy | None) -> set[str]:
        """The gates that stop this move. The others only warn. A policy adds gates, and takes none away."""
        if self.action == "promote":
            return set(CAUSES)
        # Only a policy raises these objections, so they always stop the move.
        standing = {"unchecked", "synthetic", "unevaluated", "slower"}
        if self.channel != DEFAULT_CHANNEL:
            # Not "stale": the machines that build one release submit one after the other.
            standing |= {"failed", "lost-target", "unmeasured", "interface", "rolled-back"}
        if policy:
            standing |= {"stale", "failed", "lost-target"}
            standing |= {"interface"} if policy.same_interface else set()
            standing |= {"rolled-back"} if policy.no_rolled_back else set()
        return standing

    def _objections(self, memory: ChannelMemory, old: Manifest, new: Manifest) -> Iterator[Objection]:
        policy = memory.policy or Policy()
        held = {(entry.slot, release_id(entry)): entry for entry in old.engines}
        pairs = [(held.get((entry.slot, release_id(entry))), entry) for entry in new.engines]
        arriving = [entry for before, entry in pairs if before is None]

        turned = [entry for before, entry in pairs if not (before and before.stale)]
        for entry in (entry for entry in (*self.incoming, *turned) if entry.stale):
            # An import with no graph may well have the new weights, so it needs --allow stale only once.
            waived = objections.weights_unknown(entry) and entry not in turned
            yield Objection(None if waived else "stale", objections.stale(entry))
        engines = set(map(objections.offer, old.engines))
        # Also an engine that the channel holds, if it would get back the devices on which it failed.
        offered = [entry for entry in new.engines if objections.offer(entry) not in engines]
        if self.action != "submit":  # which has judged its engines already
            for entry, fault in faulty_entries(self.store, offered, self.keys):
                yield Objection("failed", f"{entry.title} {fault}")
        yield from objections.lost_targets(old, new)
        if self.action == "promote" or self.channel != DEFAULT_CHANNEL:
            yield from (each for entry in offered for each in objections.unmeasured(entry))
        if self.level:
            yield from (each for entry in self.incoming for each in objections.unchecked(entry, self.level))
        for before, entry in pairs:
            # What the channel holds already may stay as it is.
            known = {each.cause for each in objections.short_of(policy, before)} if before else set()
            yield from (each for each in objections.short_of(policy, entry) if each.cause not in known)
        yield from self.fleet(policy) if self.fleet else ()
        predecessors = Predecessors(old, new)
        for entry in arriving:
            yield from objections.against_predecessor(policy, entry, predecessors)
        revived = [entry for before, entry in pairs if before and before.stale and not entry.stale]
        yield from objections.returning(memory, [*arriving, *revived])
        for before, entry in pairs:
            if entry.imported and (not before or before.source != entry.source):
                yield from objections.other_graph(entry, new)

    def _refusal(self, blocking: list[Objection], policy: Policy | None) -> str:
        causes = [cause for cause in CAUSES if any(each.cause == cause for each in blocking)]
        done = {"promote": "promoted", "submit": "published", "import": "imported"}[self.action]
        rule = f", whose policy is {policy.options()}" if policy else ""
        lines = [f'Nothing was {done} to "{self.channel}"{rule}:']
        for cause in causes:
            lines += (f"  {each.text}" for each in blocking if each.cause == cause)
        lines += dict.fromkeys(map(self._remedy, causes))
        lines.append(f"If this is meant, add:  {' '.join(f'--allow {cause}' for cause in causes)}")
        return "\n".join(lines)

    def _remedy(self, cause: Cause) -> str:
        if self.action != "promote" and cause in ("unchecked", "slower", "stale", "lost-target"):
            return "Publish it to another channel, check and complete it there, and then promote it."
        return _REMEDIES[cause]
