"""A detector's outputs as boxes with scores and classes, and how many two runs have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.accuracy.parts import is_share, is_whole

_Arrays = Mapping[str, NDArray[Any]]
# A box counts from the first score on, and its match from the second: a score at the limit decides nothing.
_CONFIDENT, _STILL_THERE = 0.25, 0.2
_OVERLAP = 0.5


@dataclass(frozen=True)
class _Detections:
    """One picture's boxes as two corners, the best first."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    classes: NDArray[Any]

    def overlaps(self, box: NDArray[Any], kind: float) -> NDArray[Any]:
        """Which are of that class and have that box's place, by intersection over union."""
        sides = np.minimum(self.boxes[:, 2:], box[2:]) - np.maximum(self.boxes[:, :2], box[:2])
        shared = np.clip(sides, 0, None).prod(axis=1)
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod()
        return np.asarray((self.classes == kind) & (shared >= _OVERLAP * (areas - shared)) & (areas >= 0))

    def found_in(self, other: "_Detections") -> Iterator[bool]:
        """For each confident box that non-maximum suppression leaves, whether `other` has it."""
        left = self.scores >= _CONFIDENT
        for index in np.flatnonzero(left):
            if left[index]:
                left &= ~self.overlaps(self.boxes[index], self.classes[index])
                yield bool(other.overlaps(self.boxes[index], self.classes[index]).any())


def matched_boxes(actual: _Arrays, expected: _Arrays) -> tuple[float, float]:
    """How many boxes of either side the other has too, and how many there are."""
    layout = _Layout(expected)
    found = [
        each
        for ours, theirs in zip(layout.read(actual), layout.read(expected), strict=True)
        for each in (*ours.found_in(theirs), *theirs.found_in(ours))
    ]
    return sum(found), len(found)


class _Layout:
    """Which columns hold what. It is read from the reference, and then applied to both sides."""

    def __init__(self, expected: _Arrays) -> None:
        arrays = {name: array for name, array in expected.items() if 1 <= array.ndim <= 3}
        boxes = next(
            (n for n, a in arrays.items() if a.ndim > 1 and a.shape[-1] == 4 and len(arrays) > 1), None
        )
        if boxes:
            rows = arrays[boxes].shape[:-1]
            self._names = [
                boxes,
                *(n for n, a in arrays.items() if n != boxes and a.shape[: len(rows)] == rows),
            ]
        else:
            self._names = [name for name, array in arrays.items() if array.ndim > 1][:1]
        if not self._names:
            raise _unknown(expected)
        shape = arrays[self._names[0]].shape
        self._is_batched = len(shape) == 3
        self._channels_first = not boxes and self._is_batched and 4 < shape[1] < shape[2] and shape[2] > 7
        table = self._table(expected)
        if table.shape[-1] < 5:
            raise _unknown(expected)
        flat = table.reshape(-1, table.shape[-1])
        self._has_corners = bool((flat[:, 2:4] >= flat[:, :2]).mean() > 0.99) if flat.size else True
        whole, shares = np.asarray(is_whole(flat).all(axis=0)), is_share(flat, axis=0)
        # A class number stands before or after the one score.
        self._label = next(
            (c for c in (5, 4) if whole[c : c + 1].any() and shares[9 - c : 10 - c].any()), None
        )
        end = next((c for c in range(4, len(shares)) if not shares[c]), len(shares))
        self._are_logits = self._label is None and end == 4
        self._scores = slice(4, None if self._are_logits else end)
        if self._label is not None:
            self._scores = slice(9 - self._label, 10 - self._label)
        scores = flat[:, self._scores]
        # DETR's last class is "no object". YOLOv5's class scores assume an object, which has its own.
        self._has_background = (
            self._are_logits and np.mean(scores.argmax(axis=1) == scores.shape[1] - 1) > 0.5
        )
        typical = np.median(np.stack([scores[:, 0], scores.max(axis=1)]), axis=1) if scores.size else (0, 0)
        self._has_objectness = not self._are_logits and typical[0] < 0.01 and typical[1] > 0.1

    def read(self, outputs: _Arrays) -> Iterator[_Detections]:
        for table in self._table(outputs):
            boxes, scores = table[:, :4], table[:, self._scores]
            if not self._has_corners:
                boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
            if self._has_background:
                scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))[:, :-1]
            elif self._are_logits:
                scores = np.exp(-np.logaddexp(0, -scores))
            elif self._has_objectness:
                scores = scores[:, :1] * scores[:, 1:]
            classes = scores.argmax(axis=1) if self._label is None else table[:, self._label]
            best = scores.max(axis=1)
            order = np.argsort(-best, kind="stable")[: np.count_nonzero(best >= _STILL_THERE)]
            yield _Detections(boxes[order], best[order], classes[order])

    def _table(self, outputs: _Arrays) -> NDArray[Any]:
        """By picture, box and column."""
        arrays = [outputs[name] if self._is_batched else outputs[name][None] for name in self._names]
        table = np.concatenate(
            [each if each.ndim == 3 else each[..., None] for each in arrays], -1, dtype=float
        )
        return table.swapaxes(1, 2) if self._channels_first else table


def _unknown(outputs: _Arrays) -> BadInput:
    shapes = ", ".join(f'"{name}" {list(array.shape)}' for name, array in outputs.items())
    return BadInput(
        f"evaluate: no boxes with scores are to be seen in {shapes}.\n"
        "Measure them with:  function: FILE.py:NAME"
    )
