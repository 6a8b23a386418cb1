"""Reading a channel's history: where a rollback goes, and which step made a release.

A rollback's step records the step that it `restores`, and the `models` concerned if not all. For
those models the steps in between are undone, and later rollbacks pass over them.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from farm.errors import IntegrityError
from farm.records import Manifest, Step
from farm.store.channels import LOOK_BACK, Head, steps_from
from farm.store.step_notes import StepNote
from farm.store.store import Store


@dataclass(frozen=True)
class UndoneSteps:
    """The steps that a rollback undid: those after `restores`, for `models` or for None for all."""

    restores: int
    models: frozenset[str] | None

    @staticmethod
    def of(step: Step) -> "UndoneSteps | None":
        if step.restores is None:
            return None
        return UndoneSteps(step.restores, None if step.models is None else frozenset(step.models))


def earlier_steps(store: Store, head: Head) -> Iterator[tuple[Step, frozenset[str]]]:
    """The steps before `head` that are not wholly undone, each with the models for which it is."""
    passing: list[UndoneSteps] = []
    for step, digest in steps_from(store, head.step, head.digest):
        passing = [undone for undone in passing if undone.restores < step.sequence]
        if any(undone.models is None for undone in passing):
            continue
        passed = frozenset(model for undone in passing for model in undone.models or ())
        if digest != head.digest:
            yield step, passed
        if undone := UndoneSteps.of(step):
            passing.append(
                undone if undone.models is None else UndoneSteps(undone.restores, undone.models - passed)
            )


def release_note(store: Store, head: Head) -> StepNote:
    """The note of the last step that released something: adding checks or a policy does not hide it."""
    with suppress(IntegrityError):
        for step, _ in islice(steps_from(store, head.step, head.digest), LOOK_BACK):
            if step.action not in ("verify", "policy"):
                return StepNote.of(step)
    return StepNote()


def grafted(base: Manifest, donor: Manifest, models: set[str] | None) -> Manifest:
    """`base` with those models as they are in `donor`; for None, `donor` itself."""
    if models is None:
        return donor
    kept = (entry for entry in base.engines if entry.model not in models)
    return base.with_engines([*kept, *(entry for entry in donor.engines if entry.model in models)])
