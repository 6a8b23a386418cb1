"""Which of an engine's optimisation profiles runs a call."""

import math
from collections.abc import Mapping, Sequence

from farm.records import Profile, Range, Shapes


def exact_profile(shapes: Shapes) -> Profile:
    return {name: Range(min=sizes, opt=sizes, max=sizes) for name, sizes in shapes.items()}


def opt_shapes(profile: Profile) -> Shapes:
    return {name: allowed.opt for name, allowed in profile.items()}


def is_exact_profile(profile: Profile) -> bool:
    return all(allowed.min == allowed.max for allowed in profile.values())


def tightest_profile(profiles: Sequence[Profile], shapes: Mapping[str, Sequence[int]]) -> int | None:
    """The index of the profile for these shapes, or None if none holds them.

    A profile that lies inside another is preferred. Of those that remain, the nearest opt wins.
    """
    fitting = {
        index: profile
        for index, profile in enumerate(profiles)
        if all(allowed.holds(shapes[name]) for name, allowed in profile.items())
    }
    tight = [
        index
        for index, profile in fitting.items()
        if not any(lies_in(other, profile) and not lies_in(profile, other) for other in fitting.values())
    ]
    return min(tight, key=lambda index: _distance(fitting[index], shapes), default=None)


def lies_in(inner: Profile, outer: Profile) -> bool:
    return all(n in outer and outer[n].holds(r.min) and outer[n].holds(r.max) for n, r in inner.items())


def _distance(profile: Profile, shapes: Mapping[str, Sequence[int]]) -> float:
    pairs = (pair for name, each in profile.items() for pair in zip(each.opt, shapes[name], strict=True))
    return sum(abs(math.log((abs(a) + 1) / (abs(b) + 1))) for a, b in pairs)
