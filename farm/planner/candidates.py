"""The builds that tuning tries in the place of a plain one, and the shapes at which it times them."""

from dataclasses import replace

from farm.compat.profiles import exact_profile, opt_shapes, tightest_profile
from farm.graph.consistent_shapes import consistent_shapes
from farm.graph.info import GraphInfo
from farm.planner.plan import Build
from farm.planner.profiles import names_batch
from farm.planner.recipe import Recipe
from farm.records import RTX, Profile, Range, Shapes

PLAIN = "plain"
EXACT = "exact profiles"
_HIGHEST_LEVEL = 5


def timed_shapes(build: Build) -> tuple[Shapes, ...]:
    """Each range's opt, the first one's at its smallest batch, and the hot shapes."""
    model = build.model
    ranges = model.shapes.profiles
    smallest = _at_smallest_batch(model.source.info, ranges[0])
    shapes = [*map(opt_shapes, ranges), smallest, *map(opt_shapes, model.hot)]
    return tuple(each for index, each in enumerate(shapes) if each not in shapes[:index])


def candidates(build: Build) -> dict[str, Build]:
    """At most six different builds by name, the simplest first. All keep the job file's profiles in front."""
    plain, info = build.recipe, build.model.source.info
    assert plain is not None
    shapes = timed_shapes(build)
    recipes = {EXACT: _with_profiles(plain, [exact_profile(each) for each in shapes])}
    # The builder picks kernels for a profile's opt, and those for a small batch can win on a large one.
    opt, smallest = shapes[0], _at_smallest_batch(info, plain.profiles[0])
    rising = {name: Range(min=smallest[name], opt=smallest[name], max=opt[name]) for name in opt}
    if smallest != opt and all(each.holds(each.max) for each in rising.values()):
        recipe = _with_profiles(plain, [*map(exact_profile, shapes[1:]), rising])
        if tightest_profile(recipe.all_profiles, opt) == len(recipe.all_profiles) - 1:
            recipes["low opt"] = recipe
    if plain.analysis and info.has_norms and not plain.rewrites.quantised:
        rewrites = replace(plain.rewrites, half_norms=True)
        recipes |= {f"{name}, fp16 norms": replace(each, rewrites=rewrites) for name, each in recipes.items()}
    if plain.platform.runtime != RTX and plain.options.optimization_level is None:
        options = replace(plain.options, optimization_level=_HIGHEST_LEVEL)
        recipes[f"{EXACT}, level {_HIGHEST_LEVEL}"] = replace(recipes[EXACT], options=options)
    found = {PLAIN: build}
    for name, recipe in recipes.items():
        if recipe != plain:
            # Where every shape is exact already, the name tells only what is new.
            title = name.removeprefix(f"{EXACT}, ") if recipe.added == plain.added else name
            found[title] = replace(build, recipe=recipe, candidate=title)
    return found


def _with_profiles(recipe: Recipe, more: list[Profile]) -> Recipe:
    return replace(recipe, added=(*recipe.added, *(each for each in more if each not in recipe.all_profiles)))


def _at_smallest_batch(info: GraphInfo, profile: Profile) -> Shapes:
    """The batch is what the graph calls so, or else the first leading axis that has a range."""
    named, leading = [], []
    for tensor in (tensor for tensor in info.inputs if not tensor.shape_tensor):
        allowed = profile[tensor.name]
        for axis, sizes in enumerate(zip(allowed.min, allowed.opt, allowed.max, strict=True)):
            if tensor.shape and names_batch(str(tensor.shape[axis])):
                named.append(sizes)
            elif axis == 0 and sizes[0] != sizes[2]:
                leading.append(sizes)
    batches = named or leading[:1]
    return consistent_shapes(profile, lambda *sizes: max(sizes[0], 1) if sizes in batches else sizes[1])
