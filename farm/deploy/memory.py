"""A pull's view of its destination's record, and of the copy in the cache."""

import errno
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from farm.deploy import upgrade
from farm.deploy.assignment import Assignment
from farm.deploy.hooks import Unhealthy
from farm.deploy.offers import Offer
from farm.deploy.record import Change, ChosenModel, DestinationRecord, RefusedFiles, cache_record, is_older
from farm.errors import BadInput
from farm.records import Step
from farm.store.signing import public_texts
from farm.util.hashing import hash_value

_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class RecordChanged(Exception):
    """The record is no longer the one that this attempt began with."""


class PullMemory:
    """Reads and changes the two records. As a rule, it is no error if one cannot be written.

    `judged` has the offers that this pull has refused. Even `recheck` tries each only once.
    """

    def __init__(self, assignment: Assignment) -> None:
        self._job, self._source, self._kind = assignment, assignment.source, assignment.destination.kind
        self.scope = hash_value([assignment.scope, self._kind])
        self.cache = cache_record(self._source.url, None if self._source.pinned else self._source.channel)
        self._own = assignment.destination.record or self.cache
        self._own_scope = "" if assignment.destination.record else self.scope
        self.judged: set[str] = set()

    def begin(self) -> None:
        """Take in what the options say to remember or forget, and what trt-farm 0.2 knew."""
        source = self._source
        if self._job.forget:
            self._update(lambda was: was.changed(newest=None, signed=0))
            upgrade.forget(source.url, source.channel)
        served = upgrade.served_file([self._job.scope, self._job.destination.label])
        if inherited := list(upgrade.served_models(served, source.url, source.keys)):
            self.amend(inherited, add_to_cache=True)
            with suppress(OSError):
                served.unlink()
        with suppress(OSError):
            lasting = self._own if self._kind == "folder" else self.cache
            lasting.update(lambda was: was.changed(trust=public_texts(source.keys)))

    def placed(self) -> dict[str, ChosenModel]:
        return _of(self._own.read(), self._own_scope)

    def inherited(self) -> dict[str, ChosenModel]:
        """What the last destination of this kind took, for one that is new."""
        return _of(self.cache.read(), self.scope)

    def place(self, models: Sequence[ChosenModel], *, vital: bool = False) -> None:
        """With `vital`, it is an error if the destination's record cannot be written, as on a full disk."""
        try:
            self._own.update(lambda was: was.after_placing(models, self._own_scope))
        except OSError as error:
            if vital and error.errno not in _READ_ONLY:
                raise
        with suppress(OSError):
            self.cache.update(lambda was: was.after_placing(models, self.scope))

    def amend(self, models: Sequence[ChosenModel], *, add_to_cache: bool = False) -> None:
        """Replace the notes on models, where a record still has the same files."""

        def amending(scope: str) -> Change:
            def change(was: DestinationRecord) -> DestinationRecord:
                held = {model.content for model in _of(was, scope).values()}
                adding = add_to_cache and scope == self.scope
                return was.after_placing([each for each in models if adding or each.content in held], scope)

            return change

        for record, scope in {self._own: self._own_scope, self.cache: self.scope}.items():
            with suppress(OSError):
                record.update(amending(scope))

    def want(self, digests: Iterable[str]) -> None:
        """Keep these files in the cache, in place of those that this kind of pull wanted before."""
        key, own = hash_value([self.scope, self._job.patterns]), tuple(digests)

        def change(was: DestinationRecord) -> DestinationRecord:
            return was.changed(
                wanted={pull: each for pull, each in (was.wanted | {key: own}).items() if each}
            )

        with suppress(OSError):
            self.cache.update(change)

    def newest_step(self) -> Step | None:
        steps = [record.newest for record in self._of_channel() if record.newest]
        newest = next((step for step in steps if not any(is_older(step, other) for other in steps)), None)
        return newest or upgrade.last_step(self._source.url, self._source.channel)

    def newest_signed(self) -> int:
        inherited = upgrade.signed_step(self._source.url, self._source.channel)
        return max([inherited, *(record.signed for record in self._of_channel())])

    def saw(self, step: Step, *, signed: bool) -> None:
        """A signed step has to be noted somewhere, or it could be replayed."""
        errors = self._update(
            lambda was: was.after_seeing(self._source.url, self._source.channel, step, signed)
        )
        if signed and len(errors) == (2 if self._kind == "folder" else 1):
            raise BadInput(
                f"--trust has to note the newest step in {self.cache.path}: {errors[0].strerror}.\n"
                "Set FARM_CACHE to a folder that you can write to."
            )

    def refusal(self, offer: Offer) -> RefusedFiles | None:
        return (self.cache.read().refused | self._own.read().refused).get(self._refusal_key(offer))

    def judge(self, offer: Offer, fault: Unhealthy | None) -> None:
        """Note that an offer has failed its check, or for None has passed."""
        tries, refusal = earlier.tries + 1 if (earlier := self.refusal(offer)) else 1, None
        if fault:
            self.judged.add(offer.content)
            refusal = RefusedFiles(reason=str(fault), engine=fault.engine, tries=tries, time=time.time())

        def change(was: DestinationRecord) -> DestinationRecord:
            return was.after_refusing(self._refusal_key(offer), refusal)

        if self._kind == "program":  # what it cannot load may be due to itself, so the next one is not told
            self._own.update(change)
        else:
            self._update(change)

    def _refusal_key(self, offer: Offer) -> str:
        return hash_value([self.scope, self._job.hooks.health_check, offer.content])

    def _of_channel(self) -> list[DestinationRecord]:
        followed = self._source.url, self._source.channel
        return [
            each for each in (self._own.read(), self.cache.read()) if (each.store, each.channel) == followed
        ]

    def _update(self, change: Change) -> list[OSError]:
        errors = []
        for record in {self._own, self.cache}:
            try:
                record.update(change)
            except OSError as error:
                errors.append(error)
        return errors


def _of(record: DestinationRecord, scope: str) -> dict[str, ChosenModel]:
    return {model.name: model for model in record.placed if model.scope == scope}
