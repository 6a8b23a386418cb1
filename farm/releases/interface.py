"""What the callers of a model would notice of a new engine: its inputs and outputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from farm.records import DeclaredTensor, Entry, Manifest, Tensor
from farm.util.text import one_line

_AnyTensor = Tensor | DeclaredTensor


class Predecessors:
    """The engines that devices have now, found by the engine that they would get next."""

    def __init__(self, old: Manifest, new: Manifest) -> None:
        self._staying = {(entry.slot, entry.sha256) for entry in new.engines}
        self._entries: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in old.engines:
            self._entries[entry.model, entry.variant].append(entry)

    def of(self, entry: Entry) -> Entry | None:
        """The one in its slot or else, as after a change of precision or target, the nearest to it."""

        def shares_gpus(other: Entry) -> bool:
            ours, theirs = entry.built_for, other.built_for
            return ours.runtime == theirs.runtime and not set(ours.cc).isdisjoint(theirs.cc)

        def nearness(other: Entry) -> tuple[bool, ...]:
            same = (other.precision == entry.precision, other.target == entry.target)
            return other.slot == entry.slot, shares_gpus(other), self.is_replaced(other), *same

        others = self._entries[entry.model, entry.variant]
        near = (other for other in others if other.target == entry.target or shares_gpus(other))
        return max(near, key=nearness, default=None)

    def is_replaced(self, old: Entry) -> bool:
        return (old.slot, old.sha256) not in self._staying


def has_interface(entry: Entry) -> bool:
    """False for an import with no graph."""
    return bool(entry.outputs or entry.graph_outputs)


def tensor_names(entry: Entry) -> tuple[set[str], ...]:
    """Those of its inputs, and those of its outputs."""
    sides = (entry.inputs or entry.graph_inputs, entry.outputs or entry.graph_outputs)
    return tuple({tensor.name for tensor in side} for side in sides)


def interface_changes(before: Entry, after: Entry) -> tuple[str, ...]:
    """A line for each input and output with another name, type or shape. An import's may be unknown."""
    if not (has_interface(before) and has_interface(after)):
        return ()
    built = bool(before.outputs and after.outputs)
    lines: list[str] = []
    for kind, old, new in (
        ("input", before.inputs or before.graph_inputs, after.inputs or after.graph_inputs),
        ("output", before.outputs or before.graph_outputs, after.outputs or after.graph_outputs),
    ):
        sides = (old, new) if built else (_in_graph_terms(old, new), _in_graph_terms(new, old))
        lines += _changed(kind, *sides)
    return tuple(lines)


def _in_graph_terms(tensors: Sequence[_AnyTensor], others: Sequence[_AnyTensor]) -> list[DeclaredTensor]:
    """Each tensor with its graph's type. What an import's graph leaves open, a built engine may settle."""
    built = {other.name: other for other in others if isinstance(other, Tensor)}
    found = []
    for tensor in tensors:
        dtype, shape = tensor.source_dtype if isinstance(tensor, Tensor) else tensor.dtype, tensor.shape
        if twin := built.get(tensor.name):
            dtype, shape = dtype or twin.source_dtype, twin.shape if shape is None else shape
            if len(shape) == len(twin.shape):
                shape = tuple(
                    theirs if ours == -1 else ours for ours, theirs in zip(shape, twin.shape, strict=True)
                )
        found.append(DeclaredTensor(name=tensor.name, dtype=dtype, shape=shape))
    return found


def _changed(kind: str, before: Sequence[_AnyTensor], after: Sequence[_AnyTensor]) -> Iterator[str]:
    old, new = ({tensor.name: _describe(tensor) for tensor in side} for side in (before, after))
    kept = [(old[name], new[name]) for name in old if name in new]
    gone, come = (
        [old[name] for name in old if name not in new],
        [new[name] for name in new if name not in old],
    )
    for was, now in (*kept, *zip_longest(gone, come)):
        if was != now:
            yield (
                f"{kind} {was} is now {now}"
                if was and now
                else f"{kind} {was or now} is {'gone' if was else 'new'}"
            )


def _describe(tensor: _AnyTensor) -> str:
    shape = "of unknown shape" if tensor.shape is None else list(tensor.shape)
    return f'"{one_line(tensor.name)}" {tensor.dtype or "untyped"} {shape}'


def narrowed_inputs(before: Entry, after: Entry) -> Iterator[str]:
    """A line for each input that no longer takes all the shapes that it did."""
    for name in dict.fromkeys(name for profile in before.profiles for name in profile):
        old, new = ([each[name] for each in entry.profiles if name in each] for entry in (before, after))
        if new and not all(any(now.holds(was.min) and now.holds(was.max) for now in new) for was in old):
            spans = (" or ".join(f"{list(r.min)} to {list(r.max)}" for r in side) for side in (old, new))
            yield '"{}" took {}, and now takes {}'.format(name, *spans)
