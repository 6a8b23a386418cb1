"""What a release offers a device, and which earlier releases of a channel may stand in for it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from farm.deploy.choose import EngineQuery, Rejection, choose, choose_parts, latencies, matching_models
from farm.deploy.explain import NothingFits, explain
from farm.deploy.names import require_plain_names
from farm.deploy.record import ChosenModel, Origin
from farm.deploy.release_source import ReleaseSource, Snapshot
from farm.errors import FarmError, StoreUnavailable
from farm.records import Entry, Slot
from farm.store.channel_memory import ChannelMemory
from farm.util.hashing import hash_value
from farm.util.text import suggest

# Each costs a download and a health check.
_MOST_EARLIER = 3


@dataclass(frozen=True)
class Offer:
    """Models that a destination takes together or not at all, and the engines that were passed over."""

    models: tuple[ChosenModel, ...]
    rejected: tuple[Rejection, ...] = ()
    doubts: tuple[str, ...] = ()

    @property
    def origin(self) -> Origin:
        """Models that were pulled one by one may be from several steps. This is the oldest."""
        return min((model.origin for model in self.models), key=lambda origin: origin.sequence or 0)

    @property
    def entries(self) -> list[Entry]:
        return [entry for model in self.models for entry in model.entries]

    @property
    def content(self) -> str:
        return hash_value({model.name: model.content for model in self.models})

    def in_format(self, name: str) -> "Offer":
        origins = ((model, model.origin.model_copy(update={"format": name})) for model in self.models)
        return replace(self, models=tuple(model.model_copy(update={"origin": new}) for model, new in origins))


def named_models(snapshot: Snapshot, patterns: Iterable[str]) -> list[str]:
    models = []
    for pattern in patterns:
        if not (found := matching_models(pattern, snapshot.manifest.engines)):
            raise NothingFits(
                f'{snapshot.title} has no model "{pattern}". {suggest(pattern, snapshot.names)}'
            )
        models += found
    return list(dict.fromkeys(models))


def best_offer(
    snapshot: Snapshot, patterns: Iterable[str], query: EngineQuery, without: Collection[str] = ()
) -> Offer:
    """The best engines but those with a hash in `without`. One model with no engine fails them all."""
    by_name: dict[str, list[Entry]] = {name: [] for name in named_models(snapshot, patterns)}
    for entry in snapshot.manifest.engines:
        for name in {entry.model, entry.whole_name} & by_name.keys() if entry.sha256 not in without else ():
            by_name[name].append(entry)
    made = {name: choose_parts(entries, name, query) for name, entries in by_name.items()}
    choices = [choice for each in made.values() for choice in each]
    rejected = tuple(rejection for choice in choices for rejection in choice.rejected)
    if unfit := [choice for choice in choices if not choice.ranked]:
        problems = (explain(c, query) if c.rejected else f'"{c.model}" has no engine.' for c in unfit)
        error = NothingFits("\n".join(problems), rejected)
        error.document |= {"manifest": snapshot.digest, "sequence": snapshot.sequence}
        raise error
    models = tuple(
        ChosenModel(name=name, entries=[choice.ranked[0] for choice in each], origin=snapshot.origin)
        for name, each in made.items()
    )
    for model in models:
        require_plain_names(model.name, model.entries)
    return Offer(models, rejected, tuple(filter(None, (_untimed(c.ranked, query) for c in choices))))


def _untimed(ranked: Sequence[Entry], query: EngineQuery) -> str | None:
    alike = [entry for entry in ranked if entry.variant == ranked[0].variant and not entry.stale]
    if not query.fastest or len({entry.sha256 for entry in alike}) < 2:
        return None
    timed = latencies(alike, query.device, query.batch_size)
    if not (untimed := [f"{e.precision} for {e.target}" for e in alike if e.sha256 not in timed]):
        return None
    return (
        f'--fastest has no latency on this kind of GPU for "{ranked[0].model}" {", ".join(untimed)} '
        "at the shapes of the others, so a faster engine may be passed over. Give them the same opt, "
        "and on such a GPU run:  farm verify"
    )


def fits(entry: Entry, query: EngineQuery) -> bool:
    return bool(choose([entry], entry.model, query).ranked)


class LookBack:
    """A walk back from a channel's newest step, which learns what the channel has taken from a device."""

    def __init__(self, source: ReleaseSource, head: Snapshot, patterns: Sequence[str], query: EngineQuery):
        self._source, self._head, self._patterns, self._query = source, head, patterns, query
        self._memory = (head.step and ChannelMemory.of(head.step)) or ChannelMemory()
        self.saw_withdrawal = False
        self._wrong: set[str] = set()
        self._given_up: set[Slot] = set()

    def is_withdrawn(self, model: ChosenModel) -> bool:
        """Whether it was found wrong or rolled back, as far as the walk has gone."""
        return any(e.sha256 in self._wrong or self._memory.rolled_back_at(e) for e in model.entries)

    def offers(self, in_place: Sequence[ChosenModel]) -> list[Offer]:
        """The earlier releases that may be tried, newest first. The walk ends at a good one in place."""
        found: dict[str, Offer] = {}
        reached = min((model.origin.sequence or 0 for model in in_place), default=0)
        for snapshot, barred in self._walk():
            with suppress(NothingFits):
                # A pattern brings back no model that has left the channel.
                names = named_models(snapshot, self._patterns)
                names = [name for name in names if name in self._patterns or name in self._head.names]
                offer = best_offer(snapshot, names, self._query, barred)
                found |= {offer.content: offer} if names and offer.content not in found else {}
            settled = (snapshot.sequence or 0) <= reached and not any(map(self.is_withdrawn, in_place))
            if settled or (len(found) > _MOST_EARLIER and not in_place):
                break
        # One more, since the first may have the files of the newest release.
        return list(found.values())[: _MOST_EARLIER + 1]

    def _walk(self) -> Iterator[tuple[Snapshot, set[str]]]:
        try:
            later = self._source.stable(self._head)
            kept = self._fitting(later)
            if self._head.rollout:
                yield later, set()
            for snapshot, undone in self._source.earlier(self._head):
                assert later.step is not None
                fitting, slots = self._fitting(snapshot), {entry.slot for entry in kept}
                held = {entry.sha256 for entry in kept}
                # The other parts of a model leave with one that is wrong, and may serve with an earlier one.
                along = {
                    e.whole_name for e in snapshot.manifest.engines if e.whole and later.step.withdraws(e)
                }
                for entry in (entry for entry in fitting if entry.sha256 not in held):
                    self.saw_withdrawal |= later.step.withdraws(entry) or entry.whole_name in along
                    if later.step.withdraws(entry):
                        self._wrong.add(entry.sha256)
                    elif entry.slot not in slots and entry.whole_name not in along:
                        self._given_up.add(entry.slot)  # its target or its model was removed
                barred = (
                    entry.sha256
                    for entry in fitting
                    if entry.model in undone
                    or entry.slot in self._given_up
                    or self._memory.rolled_back_at(entry)
                )
                yield snapshot, self._wrong.union(barred)
                later, kept = snapshot, fitting
        except StoreUnavailable:
            raise
        except FarmError:  # the history ends where gc has cut it, or where it cannot be trusted
            return

    def _fitting(self, snapshot: Snapshot) -> list[Entry]:
        entries = snapshot.manifest.engines
        names = {name for pattern in self._patterns for name in matching_models(pattern, entries)}
        return [e for e in entries if {e.model, e.whole_name} & names and fits(e, self._query)]
