"""The one function that takes a destination from its record to the next.

It takes the first offer of the search that can be fetched, staged and checked, and swaps that in.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from farm.deploy.assignment import Assignment
from farm.deploy.cache import CacheChanged, NoRoom, lock_path, locked
from farm.deploy.download import BlobMissing
from farm.deploy.eviction import free_unneeded
from farm.deploy.explain import NothingFits, cautions
from farm.deploy.fetcher import Fetcher
from farm.deploy.hooks import HookNotStarted, Unhealthy, stoppable
from farm.deploy.memory import PullMemory, RecordChanged
from farm.deploy.offers import Offer
from farm.deploy.record import ChosenModel, named
from farm.deploy.results import PulledModel, PullResult
from farm.deploy.search import TRY_AGAIN, OfferSearch
from farm.errors import BadInput, FarmError, StoreUnavailable
from farm.store.backends.base import LoginExpired
from farm.util.deadline import Deadline, stopping
from farm.util.hashing import hash_value

_ATTEMPTS = 5


class Withdrawn(NothingFits):
    """The channel has taken back what is in place, and has nothing in its stead. `result` is what stays."""

    def __init__(self, unfit: NothingFits, result: PullResult) -> None:
        super().__init__(f"{result.withdrawal()}\n{unfit}", unfit.rejected)
        self.result = result
        self.document = unfit.document | {"withdrawn": list(result.withdrawn)}


def advance(assignment: Assignment) -> PullResult:
    """Bring the destination as far as it can go, and say what it has, what it has not taken, and why."""
    memory = PullMemory(assignment)
    fetcher = Fetcher(assignment.source, assignment.query, assignment.recheck, assignment.progress)
    assignment.destination.finish_swap(assignment.stop)
    memory.begin()
    before = memory.cache.read()
    for _ in range(_ATTEMPTS):
        try:
            return _Attempt(assignment, memory, fetcher).run()
        except (RecordChanged, CacheChanged):
            continue
        except NoRoom:
            if not free_unneeded(spare_before=False):
                raise
        except LoginExpired as error:
            raise BadInput(str(error)) from error
        finally:
            if memory.cache.read() != before:
                free_unneeded()
    raise FarmError(
        "The cache was emptied or damaged again and again during this pull. Let `farm cache` keep more."
    )


class _Attempt:
    """One pass through the offers."""

    def __init__(self, job: Assignment, memory: PullMemory, fetcher: Fetcher) -> None:
        self._job, self._memory, self._fetcher = job, memory, fetcher
        self._search = OfferSearch(job, memory, fetcher)
        self._destination, self._placed = job.destination, memory.placed()

    def run(self) -> PullResult:
        try:
            result = self._take_best()
            self._announce(result)
        except (FarmError, OSError) as error:
            self._search.report(error)
            raise
        self._search.report(self._search.outage)
        return result

    def _take_best(self) -> PullResult:
        job, search = self._job, self._search
        self._fetcher.online = not job.offline
        seconds = job.deadline if job.may_fall_back and any(search.at_hand()) else math.inf
        job.source.deadline = Deadline(
            seconds, job.source.url, self._can_fall_back, job.stop, patient=job.patient
        )
        blocked: FarmError | None = None
        for offer in search:
            try:
                return self._told(offer, self._take(offer))
            except (Unhealthy, HookNotStarted) as fault:
                search.refusals.append((offer, fault))
            except (StoreUnavailable, BlobMissing) as error:
                search.note_outage(error)
                if refusal := self._memory.refusal(offer):  # with no second try, the first one stands
                    search.refusals.append((offer, Unhealthy(refusal.reason)))
            except FarmError as error:
                if self._fetcher.online:
                    raise
                # With no store, starting on what is in place matters more than a newer release.
                self._fetcher.warn(f"The files of {offer.origin.title} cannot be put in place: {error}")
                blocked = blocked or error
        if search.unfit and (staying := self._withdrawn()):
            result = self._result(Offer(tuple(model.chosen for model in staying)), staying)
            raise Withdrawn(search.unfit, replace(result, held_back=None))
        raise blocked or search.failure()

    def _can_fall_back(self) -> bool:
        quick = Fetcher(self._job.source, self._job.query, False, self._job.progress)
        return any(
            all(self._destination.find(model, quick) or quick.cached(model) for model in offer.models)
            for offer in self._search.at_hand()
        )

    def _take(self, offer: Offer) -> list[PulledModel]:
        """Fetch, stage, check and swap what the destination lacks of an offer."""
        job, destination, fetcher = self._job, self._destination, self._fetcher
        offer = offer.in_format(job.query.format.name)
        # Plain files may serve another format as they are, which `find` tells.
        formats = ("plain", job.query.format.name)
        had = {(m.name, m.content) for m in self._placed.values() if m.origin.format in formats}
        same = [model for model in offer.models if (model.name, model.content) in had]
        if destination.kind == "cache":  # files that a trim has taken come back as they were, with no hooks
            fetcher.fetch(same)
        kept = {model.name: found for model in same if (found := destination.find(model, fetcher))}
        new = [model for model in offer.models if model.name not in kept]
        replaced = [self._placed[model.name] for model in new if model.name in self._placed]
        if new:
            self._require_due(offer)
            destination.approve(new, replaced)
        if new and fetcher.online:
            self._memory.want(digest for model in offer.models for digest in model.digests)
            free_unneeded()
        fetched = fetcher.fetch(new)
        # A bad engine may take the machine down before it can tell. On a second try, the failure stands.
        if new and not self._memory.refusal(offer):
            self._search.report(None, trying=new)
        with stoppable(job.stop) as stop, destination.reserved(self._memory.scope, stop):
            self._require_not_overtaken(offer)
            try:
                staged = destination.stage(fetched, stopping(stop))
                if staged and job.hooks.health_check:
                    with destination.on_view(staged) as shown:
                        job.hooks.check(shown, [*shown, *kept.values()], stop)
                    staged = destination.stage(fetcher.fetch(new), stopping(stop))
            except Unhealthy as fault:
                self._memory.judge(offer, fault)
                self._want_nothing()
                raise
            taken = {m.chosen.name: replace(m, changed=True) for m in self._swap(offer, staged, replaced)}
            taken |= {name: destination.refresh(model, fetcher) for name, model in kept.items()}
        self._want_nothing()
        return [taken[model.name] for model in offer.models]

    def _swap(
        self, offer: Offer, staged: Sequence[PulledModel], replaced: Sequence[ChosenModel]
    ) -> list[PulledModel]:
        """The record goes first, so that the next pull can finish a swap that a power cut has broken off."""
        owed = {name for name, model in self._memory.placed().items() if model.unannounced}
        owed |= {model.chosen.name for model in staged if self._job.hooks.on_change}
        models = [model.model_copy(update={"unannounced": model.name in owed}) for model in offer.models]
        self._memory.place(models, vital=bool(staged))
        if not staged:
            return []
        try:
            swapped = self._destination.swap(staged, replaced)
        except BaseException:
            self._memory.place(replaced)
            raise
        self._memory.judge(offer, None)
        return swapped

    def _announce(self, result: PullResult) -> None:
        """Run `on_change` for this swap, and for an earlier one whose hook has not succeeded."""
        job, memory = self._job, self._memory

        def owed() -> list[PulledModel]:
            placed = {model.content: model.unannounced for model in memory.placed().values()}
            return [model for model in result.models if placed.get(model.chosen.content, model.changed)]

        if job.hooks.on_change and owed():
            # Another pull may be running the hook for the same swap.
            lock = lock_path(hash_value([memory.scope, job.destination.label]))
            with stoppable(job.stop) as stop, locked(lock, stopping(stop), optional=True):
                if models := owed():
                    job.hooks.announce(models, result.models, stop)
                    memory.amend([each.chosen.model_copy(update={"unannounced": False}) for each in models])

    def _require_due(self, offer: Offer) -> None:
        """Files that were refused stay so until it is time for another try, and they can be had."""
        if refusal := self._memory.refusal(offer):
            urgent = not any(self._search.at_hand())
            due = self._job.recheck or refusal.is_due(self._job.pause, urgent=urgent)
            due = due and offer.content not in self._memory.judged
            if not (due and (self._fetcher.online or all(map(self._fetcher.cached, offer.models)))):
                raise Unhealthy(refusal.reason, refusal.engine)

    def _require_not_overtaken(self, offer: Offer) -> None:
        def state(placed: dict[str, ChosenModel]) -> list[object]:
            models = (placed.get(model.name) for model in offer.models)
            return [model and (model.origin, model.content) for model in models]

        if state(self._placed) != state(self._memory.placed()):
            raise RecordChanged

    def _want_nothing(self) -> None:
        """What an outage cut off is kept for the next pull, and so is what a check could not start on."""
        not_judged = any(isinstance(fault, HookNotStarted) for _, fault in self._search.refusals)
        if self._fetcher.online and not not_judged:
            self._memory.want(())

    def _withdrawn(self) -> list[PulledModel]:
        """The models that are still in place, although the channel has taken them back."""
        gone = {model.content for model in self._search.gone}
        placed = named(self._memory.placed().values(), self._job.patterns)
        marked = (model for model in placed if model.withdrawn or model.content in gone)
        return list(filter(None, (self._destination.find(model, self._fetcher) for model in marked)))

    def _result(self, offer: Offer, models: Sequence[PulledModel]) -> PullResult:
        origin, held = offer.origin, self._search.held_back()
        return PullResult(
            origin.manifest,
            origin.sequence,
            offline=not self._fetcher.online and not self._job.source.pinned,
            models=tuple(map(self._fetcher.counted, models)),
            rejected=offer.rejected,
            # A program that has loaded the second best engine does have the newest release.
            held_back=held
            if held and (held.manifest, held.sequence) != (origin.manifest, origin.sequence)
            else None,
            withdrawn=tuple(model.chosen.name for model in self._withdrawn()),
            channel=origin.channel,
        )

    def _told(self, offer: Offer, models: Sequence[PulledModel]) -> PullResult:
        """The result, with a warning for all that is amiss in it."""
        result, title, warn = self._result(offer, models), offer.origin.title, self._fetcher.warn
        for message in (*offer.doubts, *(c for e in offer.entries for c in cautions(e, self._job.query))):
            warn(message)
        if self._search.outage:
            warn(f"{self._search.outage}\nServing the last good pull, from {title}.")
        if result.held_back:
            again = f"\n{TRY_AGAIN}" if self._search.refusals else ""
            warn(f"{result.held_back.sentence()} Serving {title}.{again}")
        if result.withdrawn:
            warn(result.withdrawal())
        return result
