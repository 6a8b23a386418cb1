"""From `hot` in a job file to exact profiles, and a profile's shapes at its smallest batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from farm.compat.profiles import exact_profile, opt_shapes, tightest_profile
from farm.config.models import ModelConfig, ProfileConfig
from farm.errors import BadInput
from farm.graph.info import GraphTensor, names_batch
from farm.planner.dependent_dims import DependentDims, dimension_names, ranges_in
from farm.planner.profiles import ResolvedProfiles, is_named
from farm.records import Profile, Shapes
from farm.util.text import suggest

HotShape = Mapping[str, tuple[int, ...]]


def hot_profiles(
    model: ModelConfig, inputs: Sequence[GraphTensor], resolved: ResolvedProfiles, *, is_variant: bool
) -> tuple[Profile, ...]:
    """An exact profile for each hot shape. Sizes that it omits are the opt of the first profile that fits.

    A variant has other ranges than the job file, so it skips the hot shapes that lie outside them.
    """
    asked = model.profiles or (model,)
    found: list[Profile] = []
    for hot in model.hot:
        try:
            tried = [
                _HotShapes(inputs, resolved, config, profile).shapes(hot)
                for config, profile in zip(asked, resolved.profiles, strict=True)
            ]
            shapes = next((s for s in tried if tightest_profile(resolved.profiles, s) is not None), None)
            if shapes is None and not is_variant:
                raise BadInput(_outside(tried[0], resolved.profiles[0]))
        except BadInput as error:
            written = ", ".join(f"{name}: {s[0] if len(s) == 1 else list(s)}" for name, s in hot.items())
            raise BadInput(f"{model.subject}: the hot shape {{{written}}} {error}") from None
        if shapes is not None and exact_profile(shapes) not in (*resolved.profiles, *found):
            found.append(exact_profile(shapes))
    return tuple(found)


def at_smallest_batch(
    model: ModelConfig, inputs: Sequence[GraphTensor], resolved: ResolvedProfiles
) -> Shapes:
    """The first range's opt with its smallest batch; the opt itself if no such shape is known to be valid."""
    profile = resolved.profiles[0]
    with suppress(BadInput):
        hot_shapes = _HotShapes(inputs, resolved, (model.profiles or (model,))[0], profile)
        shapes = hot_shapes.shapes(hot_shapes.smallest_batch())
        if tightest_profile([profile], shapes) is not None:
            return shapes
    return opt_shapes(profile)


def _outside(shapes: Shapes, profile: Profile) -> str:
    name, allowed = next((name, each) for name, each in profile.items() if not each.holds(shapes[name]))
    return (
        f'gives input "{name}" {list(shapes[name])}, outside its range of {list(allowed.min)} to '
        f"{list(allowed.max)}.\nWiden the range, or change the hot shape."
    )


class _HotShapes:
    """Completes hot shapes within one profile. The caller puts the hot shape before an error's text."""

    def __init__(
        self,
        inputs: Sequence[GraphTensor],
        resolved: ResolvedProfiles,
        asked: ProfileConfig,
        profile: Profile,
    ) -> None:
        self._profile, self._opt = profile, opt_shapes(profile)
        self._data = [t.name for t in inputs if t.name not in resolved.valued and self._opt[t.name]]
        self._names = dimension_names(inputs, asked.dims)
        self._loose = resolved.unname_dims
        self._axes = {
            (tensor.name, axis): size
            for tensor in inputs
            for axis, size in enumerate(tensor.shape or ())
            if isinstance(size, str) and tensor.name not in resolved.valued
        }
        self._ranges = ranges_in(asked.dims)
        for (name, axis), dimension in self._axes.items():
            if dimension not in self._loose:
                allowed = profile[name]
                self._ranges[dimension] = allowed.min[axis], allowed.opt[axis], allowed.max[axis]
        self._dependent = DependentDims(inputs, asked.dims)
        # This only settles what a name like "past + 1" means. The ranges were found to agree before.
        if asked.dims or asked.shapes:
            self._dependent.reconcile(self._ranges)

    def smallest_batch(self) -> HotShape:
        """The batch is the dimension with "batch" in its name, or else the first axis 0 that has a range."""
        free = [name for name in self._ranges if is_named(name) and not self._dependent.operands(name)]
        ranges = {name: self._profile[name] for name in self._data}
        leading = {name: (r.min[0], r.max[0]) for name, r in ranges.items() if r.min[0] != r.max[0]}
        if named := [name for name in free if names_batch(name) and name in self._names]:
            hot = {name: (max(self._ranges[name][0], 1),) for name in named}
            unnamed = [name for name in leading if not is_named(self._axes.get((name, 0)))]
            spans = {self._ranges[name][::2] for name in named}
        else:
            hot, unnamed, spans = {}, list(leading), set(list(leading.values())[:1])
        alike = (name for name in unnamed if leading[name] in spans)
        return {**hot, **{name: (max(leading[name][0], 1), *self._opt[name][1:]) for name in alike}}

    def shapes(self, hot: HotShape) -> Shapes:
        whole = {name: sizes for name, sizes in hot.items() if len(sizes) == len(self._opt.get(name, ()))}
        dims = self._dimensions(hot, whole)
        return {
            name: whole.get(name)
            or tuple(dims.get(self._axes.get((name, axis), ""), size) for axis, size in enumerate(opt))
            for name, opt in self._opt.items()
        }

    def _dimensions(self, hot: HotShape, whole: HotShape) -> dict[str, int]:
        """The sizes that `hot` gives by name or within an input's shape, and those that follow from them."""
        dims = {name: sizes[0] for name, sizes in hot.items() if name in self._names and len(sizes) == 1}
        for name in (name for name in hot if name not in dims and name not in whole):
            raise BadInput(self._why_invalid(name))

        def settle(dimension: str, size: int) -> None:
            if dims.setdefault(dimension, size) != size:
                raise BadInput(
                    f'gives dimension "{dimension}" the sizes {dims[dimension]} and {size}.\n'
                    "Give it one, or leave out what follows from the rest."
                )

        for (name, axis), dimension in self._axes.items():
            if name in whole and is_named(dimension) and dimension not in self._loose:
                settle(dimension, whole[name][axis])
        unmoved = (name for name in self._ranges if dims.keys().isdisjoint(self._dependent.operands(name)))
        sizes = {name: self._ranges[name][1] for name in unmoved} | dims
        points = {name: (size, size, size) for name, size in sizes.items()}
        self._dependent.detach(self._loose)
        for dimension, derived in self._dependent.derive(points).items():
            settle(dimension, derived[1])
        return dims

    def _why_invalid(self, name: str) -> str:
        if name in self._opt:
            return f'needs a whole shape for input "{name}", like {list(self._opt[name])}.'
        if name in self._names:
            return f'needs one size for dimension "{name}".'
        known = [*self._names, *self._opt]
        return f'names "{name}", but the graph has no such dimension or input. {suggest(name, known)}'
