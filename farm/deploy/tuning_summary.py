"""A tuning and the times of hot shapes, in words."""

from farm.records import Shapes, Trial, Tuning


def describe_shapes(shapes: Shapes) -> str:
    """Like `1x128`, with a shape that several inputs share given once."""
    return ", ".join(dict.fromkeys("x".join(map(str, sizes)) for sizes in shapes.values() if sizes))


def describe_tuning(tuning: Tuning) -> str:
    trials = {trial.name: trial for trial in tuning.candidates}
    plain, chosen = tuning.candidates[0], trials[tuning.chosen]
    head = f'"{chosen.name}" is the best of {len(trials)} on {tuning.gpu}'
    if chosen is plain or not plain.latency_ms:
        return head
    gains = (
        f"{before / after:.2f}x at {describe_shapes(shapes)}"
        for shapes, before, after in zip(tuning.shapes, plain.latency_ms, chosen.latency_ms, strict=True)
    )
    return f"{head}; against the plain engine, {' and '.join(gains)}"


def describe_trial(trial: Trial, tuning: Tuning) -> str:
    times = [
        f"{median:.3g} ms at {describe_shapes(shapes)}"
        for shapes, median in zip(tuning.shapes, trial.latency_ms, strict=False)
    ]
    return f"{trial.name}: {'; '.join(filter(None, [*times, trial.note]))}"
