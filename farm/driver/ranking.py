"""Which of several timed engines to publish."""

from collections.abc import Iterable, Mapping
from statistics import geometric_mean

from farm.records import EngineTiming

# Two loads of one engine differ by about this share, however steady the rounds of each.
LEAST_NOISE = 0.02


def noise_of(timings: Iterable[EngineTiming]) -> float:
    return max([LEAST_NOISE, *(timing.spread for timing in timings)])


def ranked(timings: Mapping[str, EngineTiming], incumbent: str | None, noise: float) -> list[str]:
    """The names, best first. One goes before the incumbent or an earlier name only by more than the noise."""
    scores = {name: geometric_mean(timing.latency_ms) for name, timing in timings.items()}
    left, order = sorted(scores, key=lambda name: name != incumbent), []
    while left:
        fastest = min(scores[name] for name in left)
        order.append(next(name for name in left if scores[name] <= fastest * (1 + noise)))
        left.remove(order[-1])
    return order
