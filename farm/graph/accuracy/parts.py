"""The parts of an output that joins unlike values, as a detector's head does with boxes and scores.

They are found from the values alone, so it does not matter which operators joined them.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Channels are of two kinds if the smallest of one is this many times the largest of the other.
_GAP = 4
# With fewer values, a channel may be small by chance.
_LEAST_VALUES, _LEAST_TO_TELL_SCORES = 4, 64
# A few faint channels among many, as after a Relu, are no part of their own.
_LEAST_SHARE = 1 / 16
# A sigmoid may come out a little beyond 0 or 1.
_SLACK = 1e-6


class Channels(NamedTuple):
    """One part of an output: some channels along an axis or, with no `indices`, all of it."""

    axis: int = 0
    indices: NDArray[Any] | None = None

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self.indices is None else np.take(array, self.indices, self.axis)

    def __str__(self) -> str:
        """Words that follow an output's name, like ` in channels 4 to 83 of axis 1`."""
        if self.indices is None:
            return ""
        runs = [[n for _, n in run] for _, run in groupby(enumerate(self.indices), lambda p: p[1] - p[0])]
        listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:3])
        more = ", ..." * (len(runs) > 3)
        return f" in channel{'s' * (len(self.indices) > 1)} {listed}{more} of axis {self.axis}"


def parts_of(reference: NDArray[Any]) -> list[Channels]:
    """The kinds of channel along the shortest axis that has several. `reference` is finite."""
    for axis in sorted(range(1, reference.ndim), key=lambda axis: reference.shape[axis]):
        if reference.shape[axis] > 1 and reference.size >= _LEAST_VALUES * reference.shape[axis]:
            channels = np.moveaxis(reference, axis, 0).reshape(reference.shape[axis], -1)
            if len(kinds := [kind for kind in _kinds(channels) if kind.size]) > 1:
                return [Channels(axis, np.sort(kind)) for kind in kinds]
    return [Channels()]


def class_axis(array: NDArray[Any]) -> int:
    """The last. In a map of classes over a picture it is 1 or the last, whichever is less like a side."""
    if array.ndim < 4 or not array.size:
        return -1
    first, last = (abs(np.log(array.shape[axis] / array.shape[2])) for axis in (1, -1))
    return 1 if first >= last else -1


def is_share(values: NDArray[Any], axis: int | None = None) -> Any:
    """Whether the values lie between 0 and 1, as scores do."""
    return (values.min(axis, initial=0) >= -_SLACK) & (values.max(axis, initial=0) <= 1 + _SLACK)


def is_whole(values: NDArray[Any]) -> NDArray[Any]:
    """Which values may be class numbers or indices. Large floats are whole for want of digits."""
    return np.asarray((values == np.round(values)) & (np.abs(values) < 1 << 20))


def _kinds(channels: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Scores stay together, since the score of a class that is absent has no scale of its own."""
    scales, shares = np.abs(channels).max(axis=1), is_share(channels, axis=1)
    scores = np.flatnonzero(shares & (scales > 0))
    dense = channels.shape[1] >= _LEAST_TO_TELL_SCORES and scores.size and np.median(channels[scores]) > 0
    left = np.flatnonzero(scales > 0)
    if dense and not shares.all():
        yield scores
        left = np.setdiff1d(left, scores)
    left = left[np.argsort(-scales[left])]
    gaps = np.flatnonzero(scales[left[:-1]] >= _GAP * scales[left[1:]]) + 1
    cuts = [0]
    for gap in gaps:
        if not shares[left[cuts[-1] :]].all() and len(left) - gap >= _LEAST_SHARE * len(scales):
            cuts.append(int(gap))
    first, *others = np.split(left, cuts[1:])
    yield np.concatenate([first, np.flatnonzero(scales == 0)])
    yield from others
