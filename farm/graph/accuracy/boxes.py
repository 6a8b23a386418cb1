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
    found = [
        each
        for layout in _layouts(expected)
        for ours, theirs in zip(layout.read(actual), layout.read(expected), strict=True)
        for each in (*ours.found_in(theirs), *theirs.found_in(ours))
    ]
    return sum(found), len(found)


def box_outputs(expected: _Arrays) -> set[str]:
    """Those that are read, and any count of their rows."""
    counts = {name for name, array in expected.items() if array.dtype.kind in "iu" and array.ndim < 3}
    return counts | {name for layout in _layouts(expected) for name in layout.names}


def _layouts(expected: _Arrays) -> list["_Layout"]:
    """Boxes with the outputs that have a row for each; or else each joined output, as one for each scale."""
    shapes = {name: array.shape for name, array in expected.items() if 1 <= array.ndim <= 3}
    tables = [name for name, shape in shapes.items() if len(shape) > 1]
    apart = [
        [boxes, *(n for n, s in shapes.items() if n != boxes and s[: len(rows)] == rows)]
        for boxes in tables
        if shapes[boxes][-1] == 4 and (rows := shapes[boxes][:-1])
    ]
    # The scores of four classes have the shape of boxes, and are the ones between 0 and 1.
    apart.sort(key=lambda names: bool(is_share(expected[names[0]])))
    apart = [names for n, names in enumerate(apart) if names[1:] and set(names) not in map(set, apart[:n])]
    layouts = [_Layout(expected, names) for names in apart or [[name] for name in tables]]
    if known := [layout for layout in layouts if layout.is_known]:
        return known
    listed = ", ".join(f'"{name}" {list(array.shape)}' for name, array in expected.items())
    raise BadInput(
        f"evaluate: no boxes with scores are to be seen in {listed}.\n"
        "Measure them with:  function: FILE.py:NAME"
    )


class _Layout:
    """Which columns of these outputs hold what. It is read from the reference, and applied to both sides."""

    def __init__(self, expected: _Arrays, names: list[str]) -> None:
        self.names = names
        shape = expected[names[0]].shape
        self._is_batched = len(shape) == 3
        self._channels_first = not names[1:] and self._is_batched and 4 < shape[1] < shape[2] and shape[2] > 7
        table = self._table(expected)
        flat = table.reshape(table.shape[0] * table.shape[1], table.shape[2])
        self.is_known = flat.shape[1] > 4
        if not self.is_known:
            return
        self._has_corners = bool((flat[:, 2:4] >= flat[:, :2]).mean() > 0.99) if flat.size else True
        whole, shares = np.asarray(is_whole(flat).all(axis=0)), is_share(flat, axis=0)
        # A class number stands before or after the one score.
        self._label = next(
            (c for c in (5, 4) if whole[c : c + 1].any() and shares[9 - c : 10 - c].any()), None
        )
        end = next((c for c in range(4, len(shares)) if not shares[c]), len(shares))
        self._are_logits = self._label is None and end == 4
        self.is_known = len(names) > 1 or not self._are_logits
        self._scores = slice(4, None if self._are_logits else end)
        if self._label is not None:
            self._scores = slice(9 - self._label, 10 - self._label)
        scores = flat[:, self._scores]
        usual = np.median(scores, axis=0) if scores.size else np.zeros(1)
        # Most rows hold no object. For a softmax that is a class too: SSD's first, and DETR's last.
        wins = np.bincount(scores.argmax(axis=1), minlength=1) / max(len(scores), 1)
        # The logits for a sigmoid are mostly far below 0.
        is_softmax = usual.max() > -1 if self._are_logits else np.allclose(scores.sum(axis=1), 1, atol=1e-4)
        self._background = int(wins.argmax()) if is_softmax and len(usual) > 1 and wins.max() > 0.5 else None
        # YOLOv5's class scores assume an object, which has a score of its own.
        self._has_objectness = usual[0] < 0.01 and scores.size and np.median(scores.max(axis=1)) > 0.1

    def read(self, outputs: _Arrays) -> Iterator[_Detections]:
        for table in self._table(outputs):
            boxes, scores = table[:, :4], table[:, self._scores]
            if not self._has_corners:
                boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
            if self._background is not None:
                if self._are_logits:
                    scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
                scores = np.delete(scores, self._background, axis=1)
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
        arrays = [outputs[name] if self._is_batched else outputs[name][None] for name in self.names]
        table = np.concatenate(
            [each if each.ndim == 3 else each[..., None] for each in arrays], -1, dtype=float
        )
        return table.swapaxes(1, 2) if self._channels_first else table
