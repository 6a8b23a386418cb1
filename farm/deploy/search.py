"""What a destination could have, best first:

1. the newest release of the channel;
2. the last good release, unless the channel has withdrawn it;
3. the channel's earlier releases, or in an outage what other pulls have left in the cache.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

from farm.deploy.assignment import Assignment
from farm.deploy.choose import matching_models
from farm.deploy.download import BlobMissing
from farm.deploy.explain import NothingFits
from farm.deploy.fetcher import Fetcher, NotCached
from farm.deploy.hooks import HookNotStarted
from farm.deploy.memory import PullMemory, RecordChanged
from farm.deploy.offers import LookBack, Offer, best_offer, fits
from farm.deploy.record import ChosenModel, named
from farm.deploy.release_source import NoRelease, Snapshot
from farm.deploy.reports import LONGEST_REASON, DeviceReport, reported_engines
from farm.deploy.results import HeldBack
from farm.errors import FarmError, IntegrityError, StoreUnavailable
from farm.records import Step
from farm.store.backends.base import LoginExpired
from farm.store.channels import is_trusted, require_trusted
from farm.store.signing import public_texts
from farm.util.text import one_line

TRY_AGAIN = "It is tried again later. To try it now, add:  --recheck"
_AFRESH = "If the channel was started afresh or restored on purpose, pull once with:  --forget"


class NothingPassed(FarmError):
    """The newest release is held back, and nothing else is served. `reasons` are those of all tries."""

    def __init__(self, message: str, held_back: HeldBack, reasons: Iterable[str]) -> None:
        super().__init__(message)
        self.held_back, self.reasons = held_back, list(dict.fromkeys(reasons))
        self.document = {"held_back": asdict(held_back)}


class OfferSearch:
    """Gives the next offer for as long as the caller notes why it could not take the last.

    `outage`, `unfit` and `refusals` are what stood in the way of `head`, the newest release. `gone` has the
    last good models that the channel has taken back.
    """

    def __init__(self, assignment: Assignment, memory: PullMemory, fetcher: Fetcher) -> None:
        self._job, self._source, self._memory, self._fetcher = assignment, assignment.source, memory, fetcher
        self.outage: FarmError | None = None
        self.unfit: NothingFits | None = None
        self.refusals: list[tuple[Offer, FarmError]] = []
        self.gone: list[ChosenModel] = []
        self.head: Snapshot | None = None
        self._last_good = self._usable(memory.placed().values())
        if not any(self._together(self._last_good)):
            self._last_good = self._usable((memory.inherited() | memory.placed()).values())
        self._good = [model for model in self._last_good if not model.withdrawn]

    def __iter__(self) -> Iterator[Offer]:
        self.head = head = self._read_head()
        if head:
            # A pattern does not notice that one of its models has left the channel.
            left = [model for model in self._good if self._is_ours(model) and model.name not in head.names]
            patterns = [*self._wanted(head), *(model.name for model in left)]
            yield from self._newest(head, patterns)
            if head.step and self._fetcher.online and (self._job.may_fall_back or self.unfit):
                yield from self._stand_ins(LookBack(self._source, head, patterns, self._job.query), left)
        if not self._job.may_fall_back or (self.unfit and self._fetcher.online):
            return
        if not self._fetcher.online:
            yield from self.at_hand()
        if self.refusals:
            yield from self._together(self._last_good)

    def at_hand(self) -> Iterator[Offer]:
        """What needs no store: the last good release, and then that of each other kind of pull."""
        others = (m for m in self._memory.cache.read().placed if not m.withdrawn)
        kinds = groupby(sorted(others, key=lambda model: model.scope), lambda model: model.scope)
        offers = [offer for _, models in kinds for offer in self._together(self._usable(models))]
        offers.sort(key=lambda offer: -(offer.origin.sequence or 0))
        for offer in (*self._together(self._good), *offers):
            if self._source.pinned in (None, *{model.origin.manifest for model in offer.models}):
                yield offer

    def note_outage(self, error: FarmError) -> None:
        if isinstance(error, LoginExpired) or not (self._job.may_fall_back or isinstance(error, NotCached)):
            raise error
        if self._fetcher.online:
            self.outage, self._fetcher.online = error, False

    def held_back(self) -> HeldBack | None:
        """The best release that was passed over, and why."""
        if self.head and self.unfit and self._fetcher.online:
            return HeldBack(self.head.digest, self.head.sequence, "the engine for this device was withdrawn")
        for offer, fault in self.refusals[:1]:
            return HeldBack(offer.origin.manifest, offer.origin.sequence, str(fault).rstrip("."))
        return None

    def failure(self) -> FarmError:
        """Why nothing could be taken."""
        faults = [fault for _, fault in self.refusals]
        if self.unfit and not self.outage:
            return self.unfit
        if faults and isinstance(faults[0], HookNotStarted):
            return faults[0]
        if held := self.held_back():
            nothing = " There is no earlier good release to serve." if self._job.may_fall_back else ""
            return NothingPassed(f"{held.sentence()}{nothing}\n{TRY_AGAIN}", held, map(str, faults))
        if seen := self._memory.newest_step():
            require_trusted(seen, self._source.channel, self._source.keys)
        if isinstance(self.outage, BlobMissing | NoRelease):
            return self.outage
        names = ", ".join(f'"{pattern}"' for pattern in self._job.patterns)
        return StoreUnavailable(
            f"{self.outage or '--offline keeps to the cache.'}\nThe cache holds no pull of {names} from "
            f"{self._source.url} that fits. Pull once while the store can be reached."
        )

    def report(self, fault: Exception | None, trying: Sequence[ChosenModel] = ()) -> None:
        """Tell the fleet how the pull stands. A release whose `--on-change` has failed counts as refused."""
        job, query, head = self._job, self._job.query, self.head
        if not job.reporter.is_on or self._source.pinned:
            return
        cause = self.refusals[0][1] if self.refusals else self.unfit or fault
        placed = named(self._memory.placed().values(), job.patterns)
        in_place = {model.content for model in placed}
        failed = [each for offer, _ in self.refusals for each in offer.models if each.content not in in_place]
        failed += (model for model in placed if cause and model.unannounced)
        is_held = failed or (head and isinstance(cause, NothingFits))
        is_taken = head and not trying and {model.origin.manifest for model in placed} == {head.digest}
        device = query.device if query.target is None else None
        report = DeviceReport.model_construct(
            gpu=device.gpu if device else None,
            cc=device.cc if device else None,
            runtimes=device.runtimes if device else {},
            target=query.target,
            channel=self._source.channel,
            models=tuple(job.patterns),
            precisions=query.precisions,
            variants=query.variants,
            sequence=head.sequence if head else None,
            manifest=head.digest if head else None,
            rollout=head.rollout.since if head and head.rollout else None,
            status="held_back" if is_held else "taken" if is_taken else "behind",
            reason=one_line(" ".join(str(cause or "").split()))[:LONGEST_REASON],
            engines=reported_engines(placed),
            refused=reported_engines(failed),
            trying=reported_engines(trying),
        )
        job.reporter.tell(report)

    def _read_head(self) -> Snapshot | None:
        """The newest release, from the store or else from the cache."""
        source = self._source
        if self._fetcher.online:
            try:
                return source.snapshot(None if source.pinned else self._read_step())
            except (StoreUnavailable, BlobMissing) as error:
                self.note_outage(error)
            except NoRelease as error:
                if not (self._memory.newest_step() or any(map(self._is_ours, self._last_good))):
                    raise
                self.note_outage(error)
        if source.pinned:
            return source.cached(None)
        seen = self._memory.newest_step()
        return source.cached(seen) if seen and is_trusted(seen, source.channel, source.keys) else None

    def _read_step(self) -> Step:
        # Before the store is asked: a later step that another pull sees meanwhile makes this one no replay.
        signed, seen = bool(self._source.keys.trusted), self._memory.newest_step()
        floor = self._memory.newest_signed() if signed else 0
        step = self._source.step()
        older = f'Step {step.sequence} of channel "{self._source.channel}" is older than step'
        if step.sequence < floor:
            raise IntegrityError(
                f"{older} {floor}, which this machine has already seen. A real rollback is a new step:  "
                f"farm rollback\n{_AFRESH} --trust KEY"
            )
        if seen and not signed and self._source.is_old_copy(step, seen):
            self._fetcher.warn(f"{older} {seen.sequence}, so it is ignored as an old copy.\n{_AFRESH}")
            step = seen
        self._memory.saw(step, signed=signed)
        return step

    def _newest(self, head: Snapshot, patterns: Sequence[str]) -> Iterator[Offer]:
        """The best engines, and the next best for as long as one of them does not load."""
        without: set[str] = set()
        try:
            while True:
                offer = best_offer(head, patterns, self._job.query, without)
                # The engine in use is better than a second best with older weights.
                if without and self._good and any(entry.stale for entry in offer.entries):
                    return
                yield offer
                if not ((refusal := self._memory.refusal(offer)) and refusal.engine):
                    return
                without.add(refusal.engine)
        except NothingFits as unfit:
            self.unfit = None if without else unfit

    def _stand_ins(self, history: LookBack, left: Sequence[ChosenModel]) -> Iterator[Offer]:
        try:
            earlier = history.offers(self._good)
        except StoreUnavailable as error:
            self.note_outage(error)
            return
        self.gone = [model for model in self._good if model in left or history.is_withdrawn(model)]
        if self._job.may_fall_back:
            if not self.gone and not self.unfit:
                yield from self._together(self._good)
            if history.saw_withdrawal or not self.unfit:
                yield from earlier
        if self.gone and self._fetcher.online:
            self._memory.amend([model.model_copy(update={"withdrawn": True}) for model in self.gone])
            raise RecordChanged

    def _wanted(self, head: Snapshot) -> Iterator[str]:
        """The patterns. Where a folder has a model's parts as models of their own, they stay so."""
        entries = head.manifest.engines
        placed = self._memory.placed() if self._job.destination.kind == "folder" else {}
        apart = {e.whole.name: e.whole.models for e in entries if e.whole and e.model in placed}
        apart = {name: parts for name, parts in apart.items() if name not in (*placed, *self._job.patterns)}
        for pattern in self._job.patterns:
            if apart and apart.keys() & (found := matching_models(pattern, entries)):
                yield from (part for name in found for part in apart.get(name, [name]))
            else:
                yield pattern

    def _together(self, models: Sequence[ChosenModel]) -> Iterator[Offer]:
        """These models as one offer, if there is one for each pattern."""
        if all(named(models, [pattern]) for pattern in self._job.patterns):
            yield Offer(tuple(models))

    def _usable(self, models: Iterable[ChosenModel]) -> list[ChosenModel]:
        """Those that were asked for, fit the device, and were pinned or accepted under a trusted key."""
        keys = set(public_texts(self._source.keys))
        return [
            model
            for model in named(models, self._job.patterns)
            if not keys or model.origin.sequence is None or keys.intersection(model.origin.trust)
            if all(fits(entry, self._job.query) for entry in model.entries)
        ]

    def _is_ours(self, model: ChosenModel) -> bool:
        came = model.origin.store, model.origin.channel
        return not self._source.pinned and came == (self._source.url, self._source.channel)
