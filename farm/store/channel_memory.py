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

    `rolled_back` has the engines that a rollback took out, `rolled_back_weights` their graphs, and
    `former_weights` the graphs that a model has moved on from. Each maps a short hash to that step.
    """

    policy: Policy | None = None
    rolled_back: dict[str, int] = {}
    rolled_back_weights: dict[str, int] = {}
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
        if "rolled_back_weights" not in step.model_fields_set:
            # 0.2 noted such weights only as those that a model moved on from, at the step of a rollback.
            rollbacks = set(step.rolled_back.values())
            fields["rolled_back_weights"] = {
                key: at for key, at in step.former_weights.items() if at in rollbacks
            }
        return ChannelMemory(**fields)

    def step_fields(self) -> dict[str, object]:
        """Empty fields are left out, except those whose absence marks a step of an earlier release."""
        always = ("policy", "rolled_back_weights") if self.rolled_back else ("policy",)
        return {name: value for name, value in self.to_json().items() if value or name in always}

    def rolled_back_at(self, entry: Entry) -> int | None:
        return self.rolled_back.get(release_id(entry)) or self.rolled_back_weights.get(_weights_id(entry))

    def moved_on_at(self, entry: Entry) -> int | None:
        return self.former_weights.get(_weights_id(entry))

    def after(self, old: Manifest, new: Manifest, sequence: int, action: str) -> "ChannelMemory":
        """This memory once a step has gone from `old` to `new`."""

        def noted(known: dict[str, int], more: Iterable[str], held: set[str], most: int) -> dict[str, int]:
            pairs = (pair for pair in (dict.fromkeys(more, sequence) | known).items() if pair[0] not in held)
            return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:most])

        undone = old.engines if action == "rollback" else ()
        current = [entry for entry in new.engines if entry.source and not entry.stale]
        models = {entry.model for entry in current}
        earlier = (e for e in chain(old.engines, new.engines) if e.source and e.model in models)
        engines, weights = set(map(release_id, new.engines)), set(map(_weights_id, current))
        undone_weights = {_weights_id(entry) for entry in undone if entry.source and not entry.stale}
        undone_weights -= set(map(_weights_id, new.engines))
        return ChannelMemory(
            policy=self.policy,
            rolled_back=noted(self.rolled_back, map(release_id, undone), engines, _MOST_ROLLED_BACK),
            rolled_back_weights=noted(self.rolled_back_weights, undone_weights, weights, _MOST_ROLLED_BACK),
            former_weights=noted(
                self.former_weights, map(_weights_id, earlier), weights, _MOST_FORMER_WEIGHTS
            ),
        )


def release_id(entry: Entry) -> str:
    """A short hash of what a device gets: a model's engine and its side files."""
    return hash_value([entry.model, entry.sha256, sorted(file.sha256 for file in entry.files)])[:12]


def _weights_id(entry: Entry) -> str:
    return hash_value([entry.model, entry.source and entry.source.sha256])[:12]
