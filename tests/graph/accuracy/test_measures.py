"""The measures under `evaluate`."""

import numpy as np
import pytest

from farm.errors import BadInput
from farm.graph.accuracy.boxes import matched_boxes
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.evaluation import Evaluator
from farm.records import Evaluation


def judged(measure, got, want, labels=None, **fields):
    asked = Evaluation(baseline="", limits={measure: 0.9}, labels=None if labels is None else "label")
    extras = {} if labels is None else {"label": np.array(labels)}
    batch = Case(
        "here",
        0,
        {"x": np.zeros(len(want))},
        {"y": np.array(want)},
        extras=extras,
        **{"rows": len(want)} | fields,
    )
    return Evaluator(asked, list, None).judge([(batch, {"y": np.array(got)})])


def score(*arguments, **fields):
    return judged(*arguments, **fields).scores[0].value


@pytest.mark.parametrize(
    "form",
    [
        lambda classes: np.eye(3)[classes],
        np.array,
        lambda classes: np.eye(3)[classes][:, :, None, None] * np.ones((5, 5)),
        lambda classes: np.eye(3)[classes][:, None, None] + np.arange(25).reshape(5, 5, 1),
        lambda classes: np.array(classes) + 1.0,
        lambda classes: np.array(classes)[:, None] * 4.0 - 2,
        lambda classes: np.array(classes) * 0.4 + 0.3,
    ],
    ids=[
        "logits",
        "class numbers",
        "a map of classes",
        "channels last",
        "as floats",
        "one logit",
        "one probability",
    ],
)
def test_top1_is_the_share_of_classes_that_are_kept(form):
    assert score("top1", form([0, 1, 1, 1]), form([0, 1, 0, 1])) == 0.75


def test_with_labels_it_is_the_share_of_the_accuracy():
    assert score("top1", [0, 2, 2, 2], [0, 1, 0, 0], labels=[0, 1, 1, 1]) == 0.5
    with pytest.raises(BadInput, match="gets no label right"):
        score("top1", [0], [0], labels=[1])
    with pytest.raises(BadInput, match="Save the number of the right class"):
        score("top1", [0], [0], labels=["cat"])


def test_cosine_is_the_mean_over_rows_and_repeats_do_not_count():
    got, want = [[3.0, 0], [0, 0], [0, 0]], [[1.0, 0], [0, 1], [0, 1]]
    assert score("cosine", got, want, rows=2, is_filled_up=True) == 0.5


def test_cosine_looks_past_the_axes_that_pooling_leaves():
    assert score("cosine", np.reshape([3.0, 4], (1, 2, 1, 1)), np.reshape([4.0, 3], (1, 2, 1, 1))) == 0.96


def test_top1_of_scores_without_a_batch():
    assert score("top1", [0.2, 0.3, 0.1], [0.3, 0.2, 0.1], rows=1) == 0


@pytest.mark.parametrize(
    ("measure", "want"), [("top1", [[0.9, 0.1], [0.6, 0.3]]), ("cosine", [[0.9], [0.6]])]
)
def test_a_measure_that_any_answer_would_meet_is_refused(measure, want):
    with pytest.raises(BadInput, match=f"{measure} tells nothing"):
        score(measure, want, want)


def test_one_row_that_is_not_finite_fails_whatever_the_score():
    want = np.eye(100)
    assert (
        "NaN or infinity for here" in judged("top1", np.where(want[0] * want > 0, np.nan, want), want).cause
    )


def candidates(*found):
    """200 rows of corners, score and class, of which all but these are background."""
    corners = np.random.default_rng(0).uniform(0, 500, (200, 2))
    rows = np.column_stack([corners, corners + 50, np.full(200, 0.001), np.zeros(200)])
    rows[: len(found)] = np.reshape(found, (-1, 6))
    return rows


def centred(rows):
    return np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])


def by_class(rows, rest=1e-4):
    return np.maximum(np.eye(5)[rows[:, 5].astype(int)] * rows[:, 4:5], rest)


LAYOUTS = {
    "end to end": lambda r: {"y": r[None]},
    "class before score": lambda r: {"y": r[None, :, [0, 1, 2, 3, 5, 4]]},
    "after NMS": lambda r: {"y": r[r[:, 4] > 0.2]},
    "YOLOv8": lambda r: {"y": np.hstack([centred(r), by_class(r)]).T[None]},
    "with masks": lambda r: {
        "y": np.hstack([centred(r), by_class(r), np.sin(r[:, :4])]).T[None],
        "p": np.ones((1, 4, 8, 8)),
    },
    "YOLOv5": lambda r: {
        "y": np.hstack([centred(r), r[:, 4:5], np.eye(5)[r[:, 5].astype(int)] * 0.99])[None]
    },
    "apart": lambda r: {"labels": np.int64(r[None, :, 5]), "boxes": r[None, :, :4], "scores": r[None, :, 4]},
    "SSD": lambda r: {
        "scores": np.hstack([1 - r[:, 4:5], by_class(r, 0)])[None],
        "boxes": r[None, :, :4] / 640,
    },
    "four classes": lambda r: {"scores": by_class(r)[None, :, :4], "boxes": r[None, :, :4]},
    "two scales": lambda r: {"fine": r[None, 100:], "coarse": r[None, :100]},
    "DETR": lambda r: {
        "logits": np.log(np.hstack([by_class(r), 1 - r[:, 4:5]]))[None],
        "boxes": centred(r)[None] / 640,
    },
}
CAT, DOG = [100, 100, 200, 200, 0.9, 1], [300, 50, 400, 120, 0.26, 2]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_boxes_are_matched_by_class_and_overlap(layout):
    def matched(*found):
        twin = np.add(CAT, [2, 2, 2, 2, -0.1, 0])
        return matched_boxes(layout(candidates(*found)), layout(candidates(CAT, twin, DOG)))

    assert matched(DOG, np.add(CAT, [5, 5, 5, 5, -0.3, 0])) == (4, 4)
    assert matched(CAT, np.add(DOG, [0, 0, 0, 0, -0.02, 0])) == (3, 3)
    assert (
        matched(CAT, np.add(DOG, [0, 0, 0, 0, 0, 1]))
        == matched(np.add(CAT, [60, 0, 60, 0, 0, 0]), DOG)
        == (2, 4)
    )
    assert matched() == (0, 2)


def test_boxes_with_one_logit_each():
    def outputs(rows):
        return {"boxes": rows[None, :, :4], "logits": np.log(rows[None, :, 4:5] / (1 - rows[None, :, 4:5]))}

    assert matched_boxes(outputs(candidates(CAT)), outputs(candidates(CAT, DOG))) == (2, 3)


def test_an_unknown_order_of_columns_is_not_guessed_at():
    rows = candidates(CAT)[:, [5, 4, 0, 1, 2, 3]]
    with pytest.raises(BadInput, match="no boxes with scores"):
        matched_boxes({"y": rows}, {"y": rows})


def test_a_detector_that_finds_nothing_has_no_score():
    nothing = candidates()[None]
    with pytest.raises(BadInput, match="finds no box"):
        score("boxes", nothing, nothing)
    with pytest.raises(BadInput, match=r"no boxes with scores .* \[4, 2\]"):
        score("boxes", np.ones((4, 2)), np.ones((4, 2)))
