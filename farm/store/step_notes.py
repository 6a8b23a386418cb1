"""What a person writes on a step: labels, a message, and the gates that they waive."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

from farm.errors import BadInput
from farm.records import Step, Value
from farm.util.text import split_list, suggest

Cause = Literal[
    "stale",
    "failed",
    "lost-target",
    "unmeasured",
    "unchecked",
    "synthetic",
    "unevaluated",
    "interface",
    "rolled-back",
    "slower",
    "unhealthy",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Labels = Mapping[str, str | int | float] | Sequence[str] | str | None
Causes = Sequence[str] | str | None

MOST_LABELS = 32
_LONGEST_VALUE = 256
LONGEST_MESSAGE = 4000


class StepNote(Value):
    """The labels and the message of one step."""

    labels: dict[str, str] = {}
    message: str = ""

    @staticmethod
    def of(step: Step) -> "StepNote":
        return StepNote(labels=step.labels, message=step.message)

    @staticmethod
    def parse(labels: Labels, message: str | None) -> "StepNote":
        """From `--label` and `--message`."""
        return StepNote(labels=_clean_labels(labels), message=_clean_message(message or ""))

    def describe(self) -> str:
        """On one line, like `run=42 "Retrained on March"`."""
        quoted = f'"{" ".join(self.message.split())}"' if self.message else ""
        return f"{describe_labels(self.labels)} {quoted}".strip()


def describe_labels(labels: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def clean_causes(allow: Causes) -> frozenset[str]:
    """From `--allow`."""
    causes = frozenset(cause.lower().replace("_", "-") for cause in split_list(allow))
    for cause in sorted(causes.difference(CAUSES)):
        raise BadInput(f'--allow "{cause}" is not a gate. {suggest(cause, CAUSES)}')
    return causes


def _pairs(labels: Labels) -> Iterable[tuple[str, str]]:
    if isinstance(labels, Mapping):
        return ((str(key), str(value)) for key, value in labels.items())
    return (text.partition("=")[::2] for text in ([labels] if isinstance(labels, str) else labels or ()))


def _clean_labels(labels: Labels) -> dict[str, str]:
    cleaned: dict[str, str] = {}
    for key, value in ((key.strip(), value.strip()) for key, value in _pairs(labels)):
        if not re.fullmatch(r"\w[\w./-]{0,62}", key):
            raise BadInput(
                f'--label: "{key}" cannot be a key. Write KEY=VALUE, with up to 63 letters, digits, '
                '".", "_", "/" and "-" in the key.'
            )
        if not value:
            raise BadInput(f'--label "{key}" has no value. Write it like {key}=42.')
        if len(value) > _LONGEST_VALUE or not value.isprintable():
            raise BadInput(
                f'--label "{key}": a value is one line of up to {_LONGEST_VALUE} printable characters. '
                "Put longer text into --message."
            )
        if cleaned.setdefault(key, value) != value:
            raise BadInput(f'--label "{key}" is given as "{cleaned[key]}" and as "{value}". Keep one.')
    if len(cleaned) > MOST_LABELS:
        raise BadInput(f"--label is given {len(cleaned)} times. Give at most {MOST_LABELS}.")
    return cleaned


def _clean_message(message: str) -> str:
    if len(message) > LONGEST_MESSAGE:
        raise BadInput(f"--message has {len(message)} characters. Shorten it to {LONGEST_MESSAGE}.")
    return message.strip().encode(errors="replace").decode()
