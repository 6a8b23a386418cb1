"""What every step carries forward from the one before, so that no writer has to read the history."""

from collections.abc import Iterable
from itertools import chain

from farm.records import Entry, Manifest, Policy, Step, Value
from farm.util.hashing import hash_value

# Devices fetch the step on every pull, so it has to stay small.
_MOST_ROLLED_BACK = 1024
_MOST_FORMER_WEIGHTS = 256


class ChannelMemory(Value):
    """A channel's policy, and what the channel has left behind. Its fields are those of a step.

    `rolled_back` has the engines that a rollback took out, and `former_weights` the graphs that a
    model has moved on from. Both map a short hash to the step at which that happened.
    """

    policy: Policy | None = None
    rolled_back: dict[str, int] = {}
    former_weights: dict[str, int] = {}

    @staticmethod
    def of(step: Step) -> "ChannelMemory | None":
        """None for a step of trt-farm 0.1. Later releases always write `policy`, if only as null."""
        if "policy" not in step.model_fields_set:
            return None
        fields = {name: getattr(step, name) for name in ChannelMemory.model_fields}
        # This is where 0.2 put a policy that a step of 0.1 had left out.
        if lost := (step.model_extra or {}).get("lost_policy"):
            fields["policy"] = lost["policy"]
        return ChannelMemory(**fields)

    def step_fields(self) -> dict[str, object]:
        return {name: value for name, value in self.to_json().items() if value or name == "policy"}

    def rolled_back_at(self, entry: Entry) -> int | None:
        return self.rolled_back.get(release_id(entry))

    def moved_on_at(self, entry: Entry) -> int | None:
        return self.former_weights.get(_weights_id(entry)) if entry.source else None

    def after(self, old: Manifest, new: Manifest, sequence: int, action: str) -> "ChannelMemory":
        """This memory once a step has gone from `old` to `new`."""
        undone = map(release_id, old.engines) if action == "rollback" else ()
        current = [entry for entry in new.engines if entry.source and not entry.stale]
        models = {entry.model for entry in current}
        earlier = (e for e in chain(old.engines, new.engines) if e.source and e.model in models)
        held, weights = set(map(release_id, new.engines)), set(map(_weights_id, current))
        rolled_back = _noted(self.rolled_back, undone, held, sequence, _MOST_ROLLED_BACK)
        former = _noted(
            self.former_weights, map(_weights_id, earlier), weights, sequence, _MOST_FORMER_WEIGHTS
        )
        return self.model_copy(update={"rolled_back": rolled_back, "former_weights": former})


def release_id(entry: Entry) -> str:
    """A short hash of what a device gets: a model's engine and its side files."""
    return hash_value([entry.model, entry.sha256, sorted(file.sha256 for file in entry.files)])[:12]


def _weights_id(entry: Entry) -> str:
    return hash_value([entry.model, entry.source and entry.source.sha256])[:12]


def _noted(
    known: dict[str, int], more: Iterable[str], held: set[str], sequence: int, most: int
) -> dict[str, int]:
    """The newest of `known` and `more`, without what the channel holds."""
    noted = (pair for pair in (dict.fromkeys(more, sequence) | known).items() if pair[0] not in held)
    return dict(sorted(noted, key=lambda pair: (-pair[1], pair[0]))[:most])
