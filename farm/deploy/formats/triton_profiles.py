"""How Triton's TensorRT back end batches requests and picks a profile for them."""

from farm.compat.profiles import lies_in
from farm.records import Entry, Profile, Range


def max_batch_size(entry: Entry) -> int:
    """The largest batch up to which requests of any shape may be merged, or 0 if none may.

    Triton cuts every output along its first axis, so that must be the batch. It merges requests that agree
    in their other sizes, with no regard to profiles.
    """
    tensors = (*entry.inputs, *entry.outputs)
    if not entry.batch_axis or any(tensor.shape_tensor or tensor.shape[:1] != (-1,) for tensor in tensors):
        return 0
    if not entry.profiles or any(len(_batches(profile)) != 1 for profile in entry.profiles):
        return 0
    lows, highs = zip(*(_unbroken_batches(profile, entry) for profile in entry.profiles), strict=True)
    return int(min(highs)) if min(lows) <= 1 and max(lows) <= min(highs) else 0


def _batches(profile: Profile) -> set[tuple[int, int]]:
    return {(sizes.min[0], sizes.max[0]) for sizes in profile.values()}


def _unbroken_batches(profile: Profile, entry: Entry) -> tuple[int, int]:
    """The least batch that the engine takes at the profile's other sizes, and how far it goes with no gap."""
    wider = (
        other for other in entry.profiles if lies_in(_with_batch(profile, 1, 1), _with_batch(other, 1, 1))
    )
    (low, high), *others = sorted(span for other in wider for span in _batches(other))
    for start, end in others:
        if start <= high + 1:
            high = max(high, end)
    return low, high


def _with_batch(profile: Profile, low: int, high: int) -> Profile:
    return {
        name: Range(min=(low, *sizes.min[1:]), opt=sizes.opt, max=(high, *sizes.max[1:]))
        for name, sizes in profile.items()
    }


def picked_profiles(entry: Entry, batch: int) -> dict[int, Profile]:
    """By index, the profiles that Triton may pick under this `max_batch_size`, cut down to that batch."""
    reached = dict(enumerate(entry.profiles))
    if batch:
        spans = {index: min(_batches(profile)) for index, profile in reached.items()}
        reached = {
            index: _with_batch(reached[index], low, min(high, batch))
            for index, (low, high) in spans.items()
            if low <= batch
        }
    return {
        index: profile
        for index, profile in reached.items()
        # Of two that are as near, Triton takes the first.
        if not any(
            lies_in(profile, rival) and (_lead(profile, rival, batch > 0), other) < (0, index)
            for other, rival in reached.items()
        )
    }


def _lead(profile: Profile, rival: Profile, batched: bool) -> int:
    """At most how much nearer than `rival` Triton finds `profile`, for a request that this takes.

    Its distance is off by one axis (EvaluateTensorRTContext): it compares the first size of `opt` with the
    batch, which is 1 without batching, and each later one with the request's size one axis before.
    """
    lead = 0
    for name, sizes in profile.items():
        spans = list(zip(sizes.min, sizes.max, strict=True))
        compared = [*(spans[:1] if batched else [(1, 1)]), *spans]
        for own, other, span in zip(sizes.opt, rival[name].opt, compared, strict=False):
            lead += max(abs(other - size) - abs(own - size) for size in span)
    return lead
