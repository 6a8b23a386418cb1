"""What a promotion, a submit or an import has to pass on its way into a channel."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from farm.checks.verdicts import failed_entries
from farm.errors import BadInput
from farm.records import Entry, Level, Manifest, Policy
from farm.releases import objections
from farm.releases.imported import present_graphs
from farm.releases.interface import Predecessors
from farm.releases.objections import Objection, entry_name
from farm.store.channel_memory import ChannelMemory, release_id
from farm.store.signing import Keys
from farm.store.step_notes import CAUSES, Cause
from farm.store.store import Store
from farm.util.progress import Event, Progress

_REMEDIES: dict[Cause, str] = {
    "stale": "Build the stale engines from the model's present weights.",
    "failed": "Mend the model or its tolerances, and submit again.",
    "lost-target": "Submit what is missing, or move only some --models.",
    "unchecked": "Check them where such a GPU is:  farm verify",
    "synthetic": "Give the model samples under verify: in its job file, and check it on a GPU.",
    "interface": "Publish it under another name, or update the model's callers first.",
    "rolled-back": "Submit a mended model, or move only the other --models.",
    "slower": "See what changed:  farm diff",
}


class GateRefusal(BadInput):
    """A move that a gate of the channel stopped."""


def _other_weights(entry: Entry, manifest: Manifest) -> Iterator[Objection]:
    """An import from a graph that is new to the channel may be ahead of the other engines, or behind."""
    graphs = present_graphs(entry, (other for other in manifest.engines if other is not entry))
    if entry.source and not entry.stale and graphs and entry.source.sha256 not in graphs:
        yield Objection(
            None,
            f"{entry_name(entry)} comes from another graph ({entry.source.sha256[:12]}) than the model's "
            "other engines, so devices may differ in their results. Check --onnx, or build the others again",
        )


def rollback_command(channel: str, models: Sequence[str], store: str | None) -> str:
    """The rollback to suggest, quoted for a shell."""
    words = ["farm", "rollback", "--channel", channel]
    words += ["--models", ",".join(models)] if models else []
    return shlex.join([*words, *(["--store", store] if store else [])])


@dataclass
class Gates:
    """The judge of one move. It keeps its last verdict, as a move is tried again when another writer wins.

    `incoming` is what a promotion takes from its source, and `level` its `--require-check`.
    """

    store: Store
    keys: Keys
    channel: str
    action: Literal["promote", "submit", "import"]
    allow: frozenset[str]
    level: Level | None = None
    incoming: list[Entry] = field(default_factory=list)
    passed: list[Objection] = field(default_factory=list)

    def admit(self, memory: ChannelMemory, old: Manifest, new: Manifest) -> None:
        found = list(dict.fromkeys(self._objections(memory, old, new)))
        if blocking := [each for each in found if each.blocks and each.cause not in self.allow]:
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

    def _objections(self, memory: ChannelMemory, old: Manifest, new: Manifest) -> Iterator[Objection]:
        policy, governed = memory.policy or Policy(), memory.policy is not None
        strict = governed or self.action == "promote"
        held = {(entry.slot, release_id(entry)): entry for entry in old.engines}
        pairs = [(held.get((entry.slot, release_id(entry))), entry) for entry in new.engines]
        arriving = [entry for before, entry in pairs if before is None]

        turned = [entry for before, entry in pairs if not (before and before.stale)]
        for entry in (entry for entry in (*self.incoming, *turned) if entry.stale):
            # A promotion has to waive other weights each time, but a mere suspicion only once.
            blocks = governed and entry in turned if objections.weights_unknown(entry) else strict
            yield Objection("stale", objections.stale(entry), blocks)
        if self.action != "submit":  # which has judged its engines already
            engines = set(map(objections.offer, old.engines))
            # Also an engine that the channel holds, if it would get back the devices on which it failed.
            offered = (entry for entry in new.engines if objections.offer(entry) not in engines)
            for entry in failed_entries(self.store, offered, self.keys):
                yield Objection("failed", f"{entry_name(entry)} has failed a check on a GPU", strict)
        for line in objections.lost_targets(old, new):
            yield Objection("lost-target", line, strict)
        for line in objections.lost_forward_compatibility(old, new):
            yield Objection("lost-target", line, governed)

        if self.level:
            yield from (each for entry in self.incoming for each in objections.unchecked(entry, self.level))
        for before, entry in pairs:
            # What the channel holds already may stay as it is.
            known = {each.cause for each in objections.short_of(policy, before)} if before else set()
            yield from (each for each in objections.short_of(policy, entry) if each.cause not in known)
        predecessors = Predecessors(old, new)
        for entry in arriving:
            yield from objections.against_predecessor(policy, entry, predecessors)
        revived = [entry for before, entry in pairs if before and before.stale and not entry.stale]
        yield from objections.returning(memory, [*arriving, *revived])
        if self.action == "import":
            changed = (entry for before, entry in pairs if not before or before.source != entry.source)
            yield from (each for entry in changed for each in _other_weights(entry, new))
        if policy.model_extra:
            unknown = ", ".join(sorted(policy.model_extra))
            yield Objection(
                None, f"This farm is too old to apply a part of the policy ({unknown}). Upgrade it"
            )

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
