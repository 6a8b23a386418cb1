"""Reading a channel's history: where a rollback goes, and which step made a release.

A rollback's step records the step that it `restores`, and the `models` concerned if not all. For
those models the steps in between are undone, and later rollbacks pass over them.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from farm.errors import IntegrityError
from farm.records import Entry, Manifest, Step
from farm.store.channels import LOOK_BACK, Head, steps_from
from farm.store.step_notes import StepNote
from farm.store.store import Store


def earlier_steps(store: Store, head: Head) -> Iterator[tuple[Step, frozenset[str]]]:
    """The steps before `head` that are not wholly undone, each with the models for which it is."""
    # The step to which rollbacks took the whole channel back, and those to which they took single models.
    restored, restored_models = head.step.sequence, dict[str, int]()
    for step, digest in steps_from(store, head):
        if step.sequence > restored:
            continue
        undone = frozenset(model for model, sequence in restored_models.items() if step.sequence > sequence)
        if digest != head.digest:
            yield step, undone
        if step.restores is not None and step.models is None:
            restored = step.restores
        elif step.restores is not None:
            restored_models |= dict.fromkeys(set(step.models or ()) - undone, step.restores)


def release_note(store: Store, head: Head) -> StepNote:
    """The note of the last step that released something: checks, a policy or a rollout do not hide it."""
    with suppress(IntegrityError):
        for step, _ in islice(steps_from(store, head), LOOK_BACK):
            if step.action not in ("verify", "policy") and not step.rollout:
                return StepNote.of(step)
    return StepNote()


def withdrawal(before: Iterable[Entry], sound: Iterable[Entry]) -> dict[str, object]:
    """The field of a step that tells devices which engines were found wrong, on any GPU."""

    def offers(entries: Iterable[Entry]) -> set[tuple[object, ...]]:
        return {(e.sha256[:12], e.slot, e.built_for.cc, e.built_for.forward_compatible) for e in entries}

    wrong = sorted({str(offer[0]) for offer in offers(before) - offers(sound)})
    return {"withdrawn": wrong} if wrong else {}


def grafted(base: Manifest, donor: Manifest, models: set[str] | None) -> Manifest:
    """`base` with those models as they are in `donor`; for None, `donor` itself."""
    if models is None:
        return donor
    kept = (entry for entry in base.engines if entry.model not in models)
    return base.with_engines([*kept, *(entry for entry in donor.engines if entry.model in models)])
