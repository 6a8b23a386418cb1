"""The one function that takes a destination from its record to the next.

It goes through what the destination could have, best first, and takes the first that is whole and passes:

1. the newest release of the channel;
2. the last good release, unless the channel has withdrawn it;
3. the channel's earlier releases, or in an outage what other pulls have left in the cache.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from operator import methodcaller

from farm.deploy import upgrade
from farm.deploy.cache import CacheChanged, NoRoom
from farm.deploy.choose import EngineQuery, matching_models
from farm.deploy.destination import Destination
from farm.deploy.download import BlobMissing
from farm.deploy.eviction import free_unneeded
from farm.deploy.explain import NothingFits, cautions
from farm.deploy.fetcher import Fetcher, NotCached
from farm.deploy.hooks import HookNotStarted, Hooks, Unhealthy, stoppable
from farm.deploy.offers import LookBack, Offer, best_offer, fits
from farm.deploy.record import Change, ChosenModel, DestinationRecord, RefusedFiles, cache_record, is_older
from farm.deploy.release_source import NoRelease, ReleaseSource, Snapshot
from farm.deploy.results import HeldBack, PulledModel, PullResult
from farm.errors import BadInput, FarmError, IntegrityError, StoreUnavailable
from farm.records import Step
from farm.store.backends.base import LoginExpired
from farm.store.channels import is_trusted, require_trusted
from farm.store.signing import public_texts
from farm.util.deadline import Deadline, stopping
from farm.util.hashing import hash_value
from farm.util.progress import Progress

_ATTEMPTS = 5
_AGAIN = "It is tried again later. To try it now, add:  --recheck"


@dataclass(frozen=True)
class Assignment:
    """Which models a destination is to have, from where, and how it copes with faults.

    `scope` tells this kind of pull from others. Refused files are first tried again after `pause` seconds.
    Nobody waits for a `patient` pull, so any download that moves may finish.
    """

    source: ReleaseSource
    query: EngineQuery
    patterns: Sequence[str]
    destination: Destination
    scope: list[object]
    hooks: Hooks
    offline: bool
    may_fall_back: bool
    recheck: bool
    forget: bool
    progress: Progress
    deadline: float
    pause: float
    patient: bool = False
    stop: threading.Event | None = None


class Withdrawn(NothingFits):
    """The channel has taken back what is in place, and has nothing in its stead. `result` is what stays."""

    def __init__(self, unfit: NothingFits, result: PullResult) -> None:
        super().__init__(f"{result.withdrawal()}\n{unfit}", unfit.rejected)
        self.result = result
        self.document = unfit.document | {"withdrawn": list(result.withdrawn)}


class NothingPassed(FarmError):
    """The newest release is held back, and nothing else is served. `reasons` are those of all tries."""

    def __init__(self, message: str, held_back: HeldBack, refusals: Sequence[FarmError]) -> None:
        super().__init__(message)
        self.held_back, self.reasons = held_back, list(dict.fromkeys(map(str, refusals)))
        self.document = {"held_back": asdict(held_back)}


class _RecordChanged(Exception):
    """The record is no longer the one that this attempt began with."""


def advance(assignment: Assignment) -> PullResult:
    """Bring the destination as far as it can go, and say what it has, what it has not taken, and why."""
    fetcher = Fetcher(assignment.source, assignment.query, assignment.recheck, assignment.progress)
    failed: set[str] = set()
    for _ in range(_ATTEMPTS):
        try:
            return _Attempt(assignment, fetcher, failed).run()
        except (_RecordChanged, CacheChanged):
            continue
        except NoRoom:
            if not free_unneeded(spare_before=False):
                raise
        except LoginExpired as error:
            raise BadInput(str(error)) from error
    raise FarmError(
        "The cache was emptied or damaged again and again during this pull. Let `farm cache` keep more."
    )


class _Attempt:
    """One pass through the offers. `failed` has the refusals of this pull, which `recheck` leaves alone."""

    def __init__(self, assignment: Assignment, fetcher: Fetcher, failed: set[str]) -> None:
        self._job, self._fetcher, self._failed = assignment, fetcher, failed
        self._source, self._destination = assignment.source, assignment.destination
        self._scope = hash_value([assignment.scope, self._destination.kind])
        self._cache = cache_record(self._source.url, None if self._source.pinned else self._source.channel)
        self._own = self._destination.record or self._cache
        self._own_scope = "" if self._destination.record else self._scope
        self._head: Snapshot | None = None
        # What stood in the way of the newest release.
        self._outage: FarmError | None = None
        self._unfit: NothingFits | None = None
        self._refusals: list[FarmError] = []
        self._gone: list[ChosenModel] = []

    def run(self) -> PullResult:
        self._fetcher.online, self._cache_before = not self._job.offline, self._cache.read()
        self._destination.finish_swap(self._job.stop)
        self._prepare_records()
        self._placed = self._of(self._own.read(), self._own_scope)
        self._source.deadline = self._deadline()
        try:
            result = self._take_first()
        finally:
            if self._cache.read() != self._cache_before:
                free_unneeded()
        self._announce(result)
        return result

    def _take_first(self) -> PullResult:
        for offer in self._offers():
            try:
                return self._result(offer, self._take(offer))
            except (Unhealthy, HookNotStarted) as refusal:
                self._refusals.append(refusal)
            except (StoreUnavailable, BlobMissing) as error:
                self._note_outage(error)
            except NoRoom as error:
                if self._fetcher.online:
                    raise
                self._fetcher.warn(f"The files of {offer.origin.title} cannot be put in place: {error}")
        raise self._failure()

    # What could be taken

    def _offers(self) -> Iterator[Offer]:
        job, last_good = self._job, self._last_good()
        good = [model for model in last_good if not model.withdrawn]
        if head := self._read_head():
            # A pattern does not notice that one of its models has left the channel.
            left = [
                m for m in good if self._is_ours(m) and not matching_models(m.name, head.manifest.engines)
            ]
            patterns = [*job.patterns, *(model.name for model in left)]
            yield from self._offers_of(head, patterns, good)
            if head.step and self._fetcher.online and (job.may_fall_back or self._unfit):
                yield from self._stand_ins(LookBack(self._source, head, patterns, job.query), good, left)
        if not job.may_fall_back or (self._unfit and self._fetcher.online):
            return
        if not self._fetcher.online:
            yield from self._at_hand(good)
        if self._refusals:
            yield from self._whole_offer(last_good)

    def _offers_of(
        self, head: Snapshot, patterns: Sequence[str], good: Sequence[ChosenModel]
    ) -> Iterator[Offer]:
        """The best engines, and the next best for as long as one of them does not load."""
        without: set[str] = set()
        try:
            while True:
                offer = best_offer(head, patterns, self._job.query, without)
                # The engine in use is better than a second best with older weights.
                if without and good and any(entry.stale for entry in offer.entries):
                    return
                yield offer
                if not ((refusal := self._refusal(offer)) and refusal.engine):
                    return
                without.add(refusal.engine)
        except NothingFits as unfit:
            self._unfit = None if without else unfit

    def _stand_ins(
        self, history: LookBack, good: list[ChosenModel], left: list[ChosenModel]
    ) -> Iterator[Offer]:
        try:
            earlier = history.offers(good)
        except StoreUnavailable as error:
            self._note_outage(error)
            return
        self._gone = [model for model in good if model in left or history.is_withdrawn(model)]
        if self._job.may_fall_back:
            if not self._gone and not self._unfit:
                yield from self._whole_offer(good)
            yield from earlier
        if self._gone and self._fetcher.online:
            self._save(
                [model.model_copy(update={"withdrawn": True}) for model in self._gone], only_known=True
            )
            raise _RecordChanged

    def _at_hand(self, good: Sequence[ChosenModel]) -> Iterator[Offer]:
        """What needs no store: the last good release, and then that of each other kind of pull."""
        others = sorted(filter(self._serves, self._cache.read().placed), key=lambda model: model.scope)
        groups = ([m for m in models if not m.withdrawn] for _, models in groupby(others, lambda m: m.scope))
        offers = [offer for models in groups for offer in self._whole_offer(models)]
        offers.sort(key=lambda offer: -(offer.origin.sequence or 0))
        for offer in (*self._whole_offer(good), *offers):
            if self._source.pinned in (None, *{model.origin.manifest for model in offer.models}):
                yield offer

    def _whole_offer(self, models: Sequence[ChosenModel]) -> Iterator[Offer]:
        """These models in the order of the patterns, if there is one for each."""
        named = [[model for model in models if model.is_named([pattern])] for pattern in self._job.patterns]
        if all(named):
            yield Offer(tuple({model.name: model for each in named for model in each}.values()))

    def _last_good(self) -> list[ChosenModel]:
        """A new destination starts from what the last of its kind had."""
        known = self._of(self._cache.read(), self._scope) | self._placed
        return list(filter(self._serves, known.values()))

    def _serves(self, model: ChosenModel) -> bool:
        keys, origin = public_texts(self._source.keys), model.origin
        trusted = not keys or origin.sequence is None or not set(keys).isdisjoint(origin.trust)
        named = model.is_named(self._job.patterns)
        return named and trusted and all(fits(entry, self._job.query) for entry in model.entries)

    def _is_ours(self, model: ChosenModel) -> bool:
        came = model.origin.store, model.origin.channel
        return not self._source.pinned and came == (self._source.url, self._source.channel)

    # The channel

    def _read_head(self) -> Snapshot | None:
        """The newest release, from the store or else from the cache."""
        source, seen = self._source, self._newest_seen()
        if self._fetcher.online:
            try:
                self._head = source.snapshot(None if source.pinned else self._newest_step(seen))
                return self._head
            except (StoreUnavailable, BlobMissing, NoRelease) as error:
                if isinstance(error, NoRelease) and not (seen or any(map(self._is_ours, self._last_good()))):
                    raise
                self._note_outage(error)
        if self._job.may_fall_back or (source.pinned and self._job.offline):
            self._head = self._cached_head()
        return self._head

    def _cached_head(self) -> Snapshot | None:
        source, seen = self._source, self._newest_seen()
        if source.pinned:
            return source.cached(None)
        return source.cached(seen) if seen and is_trusted(seen, source.channel, source.keys) else None

    def _newest_step(self, seen: Step | None) -> Step:
        # Read before the store is asked: a later step that another pull sees meanwhile makes this no replay.
        source, floors = self._source, [record.signed for record in self._channel_records()]
        floor = max([upgrade.signed_step(source.url, source.channel), *floors]) if source.keys.trusted else 0
        step = source.step()
        older = f'Step {step.sequence} of channel "{source.channel}" is older than step'
        afresh = "If the channel was started afresh or restored on purpose, pull once with:  --forget"
        if step.sequence < floor:
            raise IntegrityError(
                f"{older} {floor}, which this machine has already seen. A real rollback is a new step:  "
                f"farm rollback\n{afresh} --trust KEY"
            )
        if seen and not source.keys.trusted and is_older(step, seen):
            self._fetcher.warn(
                f"{older} {seen.sequence}, so it is taken for an old copy and ignored.\n{afresh}"
            )
            step = seen
        signed = bool(source.keys.trusted)
        self._update(lambda was: was.after_seeing(source.url, source.channel, step, signed), vital=signed)
        return step

    def _channel_records(self) -> list[DestinationRecord]:
        records = (self._own.read(), self._cache.read())
        return [
            each for each in records if (each.store, each.channel) == (self._source.url, self._source.channel)
        ]

    def _newest_seen(self) -> Step | None:
        steps = [record.newest for record in self._channel_records() if record.newest]
        return next((step for step in steps if not any(is_older(step, other) for other in steps)), None)

    def _note_outage(self, error: FarmError) -> None:
        if isinstance(error, LoginExpired) or not (self._job.may_fall_back or isinstance(error, NotCached)):
            raise error
        if self._fetcher.online:
            self._outage, self._fetcher.online = error, False

    def _deadline(self) -> Deadline:
        job, good = self._job, [model for model in self._last_good() if not model.withdrawn]

        def can_fall_back() -> bool:
            quick = Fetcher(self._source, job.query, False, job.progress)
            return any(
                all(self._destination.find(model, quick) or quick.cached(model) for model in offer.models)
                for offer in self._at_hand(good)
            )

        limited = job.may_fall_back and (good or self._cache.read().placed)
        seconds = job.deadline if limited else math.inf
        return Deadline(seconds, self._source.url, can_fall_back, job.stop, patient=job.patient)

    # Taking an offer

    def _take(self, offer: Offer) -> list[PulledModel]:
        """Fetch, stage, check and swap what the destination lacks of an offer."""
        job, destination, fetcher = self._job, self._destination, self._fetcher
        had = {model.content for model in self._placed.values()}
        same = [model for model in offer.models if model.name in self._placed and model.content in had]
        if destination.kind == "cache":  # files that a trim has taken come back as they were, with no hooks
            fetcher.fetch(same)
        kept = list(filter(None, (destination.find(model, fetcher) for model in same)))
        new = [model for model in offer.models if model.name not in {each.chosen.name for each in kept}]
        if new:
            self._require_due(offer)
            destination.approve(
                new, [self._placed[model.name] for model in new if model.name in self._placed]
            )
            self._want([digest for model in offer.models for digest in model.digests])
        fetched = fetcher.fetch(new)
        with stoppable(job.stop) as stop, destination.reserved(self._scope, stop):
            self._require_unchanged(offer)
            try:
                staged = destination.stage(fetched, stopping(stop))
                if staged and job.hooks.health_check:
                    job.hooks.check(staged, [*staged, *kept], stop)
                    staged = destination.stage(fetcher.fetch(new), stopping(stop))
            except Unhealthy as fault:
                self._refuse(offer, fault)
                raise
            taken = [replace(model, changed=True) for model in self._swap(offer, staged)]
            taken += [destination.refresh(model, fetcher) for model in kept]
        self._want(())
        by_name = {model.chosen.name: model for model in taken}
        return [by_name[model.name] for model in offer.models]

    def _swap(self, offer: Offer, staged: Sequence[PulledModel]) -> list[PulledModel]:
        """The record goes first, so that the next pull can finish a swap that a power cut has broken off."""
        changed = {model.chosen.name for model in staged}
        owed = {name for name, model in self._placed.items() if model.unannounced}
        owed |= changed if self._job.hooks.on_change else set()
        replaced = [self._placed[name] for name in changed if name in self._placed]
        models = [model.model_copy(update={"unannounced": model.name in owed}) for model in offer.models]
        self._save(models, vital=bool(staged) and self._destination.kind == "folder")
        try:
            swapped = self._destination.swap(staged, replaced) if staged else []
        except BaseException:
            self._save(replaced)
            raise
        if staged:
            self._update_refusal(offer, None)
        return swapped

    def _require_unchanged(self, offer: Offer) -> None:
        """Another pull may have overtaken this one."""
        now = self._of(self._own.read(), self._own_scope)
        for name in (model.name for model in offer.models):
            old, new = (
                (each[name].origin, each[name].content) if name in each else None
                for each in (self._placed, now)
            )
            if old != new:
                raise _RecordChanged

    def _want(self, digests: Sequence[str]) -> None:
        """Keep these files in the cache until they are taken or refused, and free what was wanted before."""
        key = hash_value([self._scope, self._job.patterns])
        if self._fetcher.online and tuple(digests) != self._cache.read().wanted.get(key, ()):

            def change(was: DestinationRecord) -> DestinationRecord:
                others = {other: wanted for other, wanted in was.wanted.items() if other != key}
                return was.changed(wanted=others | {key: tuple(digests)} if digests else others)

            with suppress(OSError):
                self._cache.update(change)
            if digests:
                free_unneeded()

    def _announce(self, result: PullResult) -> None:
        """Run `on_change` for this swap, and for an earlier one whose hook has not succeeded."""
        placed = self._of(self._own.read(), self._own_scope)
        waiting = {name for name, model in placed.items() if model.unannounced}
        owed = [model for model in result.models if model.changed or model.chosen.name in waiting]
        if owed and self._job.hooks.on_change:
            with stoppable(self._job.stop) as stop:
                self._job.hooks.announce(owed, result.models, stop)
            self._save(
                [model.chosen.model_copy(update={"unannounced": False}) for model in owed], only_known=True
            )

    # Refusals

    def _refusal_key(self, offer: Offer) -> str:
        return hash_value([self._scope, self._job.hooks.health_check, offer.content])

    def _refusal(self, offer: Offer) -> RefusedFiles | None:
        return (self._cache.read().refused | self._own.read().refused).get(self._refusal_key(offer))

    def _require_due(self, offer: Offer) -> None:
        if refusal := self._refusal(offer):
            due = self._job.recheck or refusal.is_due(self._job.pause)
            at_hand = self._fetcher.online or all(map(self._fetcher.cached, offer.models))
            if self._refusal_key(offer) in self._failed or not (due and at_hand):
                raise Unhealthy(refusal.reason, refusal.engine)

    def _refuse(self, offer: Offer, fault: Unhealthy) -> None:
        tries = earlier.tries + 1 if (earlier := self._refusal(offer)) else 1
        self._failed.add(self._refusal_key(offer))
        self._update_refusal(
            offer, RefusedFiles(reason=str(fault), engine=fault.engine, tries=tries, time=time.time())
        )
        self._want(())

    def _update_refusal(self, offer: Offer, refusal: RefusedFiles | None) -> None:
        """What a program cannot load may be due to that program, so the next one is not told."""
        change: Change = lambda was: was.after_refusing(self._refusal_key(offer), refusal)  # noqa: E731
        self._own.update(change) if self._destination.kind == "program" else self._update(change)

    # The records

    @staticmethod
    def _of(record: DestinationRecord, scope: str) -> dict[str, ChosenModel]:
        return {model.name: model for model in record.placed if model.scope == scope}

    def _prepare_records(self) -> None:
        source, job = self._source, self._job
        if job.forget:
            self._update(lambda was: was.changed(newest=None, signed=0))
            upgrade.signed_step_file(source.url, source.channel).unlink(missing_ok=True)
        served = upgrade.served_file([job.scope, self._destination.label])
        for model, step in upgrade.served_models(served, source.url, source.keys):
            self._save([model], only_known=self._destination.kind != "cache")
            if step:
                self._update(methodcaller("after_seeing", source.url, source.channel, step, False))
        with suppress(OSError):
            served.unlink()
        with suppress(OSError):
            lasting = self._own if self._destination.kind == "folder" else self._cache
            lasting.update(lambda was: was.changed(trust=public_texts(source.keys)))

    def _save(self, models: Sequence[ChosenModel], *, only_known: bool = False, vital: bool = False) -> None:
        """Note models as in place. With `only_known`, the destination's record takes only those it has."""

        def placing(scope: str, chosen: Sequence[ChosenModel]) -> Change:
            return lambda was: was.after_placing(
                [each.model_copy(update={"scope": scope}) for each in chosen]
            )

        held = {model.content for model in self._of(self._own.read(), self._own_scope).values()}
        with suppress(*() if vital else (OSError,)):
            self._own.update(
                placing(self._own_scope, [m for m in models if not only_known or m.content in held])
            )
        with suppress(OSError):
            self._cache.update(placing(self._scope, models))

    def _update(self, change: Change, *, vital: bool = False) -> None:
        """Change both records. One that cannot be written remembers nothing, unless the change is `vital`."""
        errors = []
        for record in {self._own, self._cache}:
            try:
                record.update(change)
            except OSError as error:
                errors.append(error)
        if vital and len(errors) == (2 if self._destination.kind == "folder" else 1):
            raise BadInput(
                f"--trust has to note the newest step in {self._cache.path}: {errors[0].strerror}.\n"
                "Set FARM_CACHE to a folder that you can write to."
            )

    # The outcome

    def _result(self, offer: Offer, models: Sequence[PulledModel]) -> PullResult:
        result = self._describe(offer, models)
        for message in (
            *offer.doubts,
            *(c for entry in offer.entries for c in cautions(entry, self._job.query)),
        ):
            self._fetcher.warn(message)
        if self._outage:
            self._fetcher.warn(f"{self._outage}\nServing the last good pull, from {offer.origin.title}.")
        if result.held_back:
            again = f"\n{_AGAIN}" if self._refusals else ""
            self._fetcher.warn(f"{result.held_back.sentence()} Serving {offer.origin.title}.{again}")
        if result.withdrawn:
            self._fetcher.warn(result.withdrawal())
        return result

    def _describe(self, offer: Offer, models: Sequence[PulledModel]) -> PullResult:
        head, origin = self._head, offer.origin
        behind = head is not None and (head.digest, head.sequence) != (origin.manifest, origin.sequence)
        return PullResult(
            origin.manifest,
            origin.sequence,
            offline=not self._fetcher.online and not self._source.pinned,
            models=tuple(map(self._fetcher.counted, models)),
            rejected=offer.rejected,
            held_back=self._held_back() if behind else None,
            withdrawn=tuple(model.chosen.name for model in self._withdrawn()),
            channel=origin.channel,
        )

    def _held_back(self) -> HeldBack | None:
        if self._head and self._unfit and self._fetcher.online:
            reason = "the engine for this device was withdrawn"
            return HeldBack(self._head.digest, self._head.sequence, reason)
        if self._head and self._refusals and not self._unfit:
            return HeldBack(self._head.digest, self._head.sequence, str(self._refusals[0]).rstrip("."))
        return None

    def _withdrawn(self) -> list[PulledModel]:
        """The models that are still in place, although the channel has taken them back."""
        placed = self._of(self._own.read(), self._own_scope).values()
        marked = (model for model in placed if model.withdrawn and model.is_named(self._job.patterns))
        return list(filter(None, (self._destination.find(model, self._fetcher) for model in marked)))

    def _failure(self) -> FarmError:
        """Why nothing could be taken."""
        if self._unfit and (staying := self._withdrawn()):
            offer = Offer(tuple(model.chosen for model in staying))
            return Withdrawn(self._unfit, replace(self._describe(offer, staying), held_back=None))
        if self._unfit and not self._outage:
            return self._unfit
        if held := self._held_back():
            if isinstance(self._refusals[0], HookNotStarted):
                return self._refusals[0]
            nothing = " There is no earlier good release to serve." if self._job.may_fall_back else ""
            return NothingPassed(f"{held.sentence()}{nothing}\n{_AGAIN}", held, self._refusals)
        if seen := self._newest_seen():
            require_trusted(seen, self._source.channel, self._source.keys)
        if isinstance(self._outage, BlobMissing | NoRelease):
            return self._outage
        names = ", ".join(f'"{pattern}"' for pattern in self._job.patterns)
        return StoreUnavailable(
            f"{self._outage or '--offline keeps to the cache.'}\nThe cache holds no pull of {names} from "
            f"{self._source.url} that fits. Pull once while the store can be reached."
        )
