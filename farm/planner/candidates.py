"""The builds that tuning tries in the place of a plain one, and the shapes at which it times them."""

from dataclasses import replace

from farm.compat.profiles import exact_profile, opt_shapes, tightest_profile
from farm.planner.hot_shapes import at_smallest_batch
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import RTX, Profile, Range, Shapes

PLAIN = "plain"
EXACT = "exact profiles"
_HIGHEST_LEVEL = 5


def timed_shapes(build: Build) -> tuple[Shapes, ...]:
    """Each profile's opt, the first profile's opt at its smallest batch, and the hot shapes."""
    model = build.model
    ranges = model.shapes.profiles
    smallest = _at_smallest_batch(build)
    shapes = [*map(opt_shapes, ranges), smallest, *map(opt_shapes, model.hot)]
    return tuple(each for index, each in enumerate(shapes) if each not in shapes[:index])


def candidates(build: Build) -> dict[str, Build]:
    """At most six builds by name, the simplest first. All keep the job file's profiles in front."""
    plain, info = build.recipe, build.model.source.info
    assert plain is not None
    shapes = timed_shapes(build)
    recipes = {EXACT: _with_profiles(plain, [exact_profile(each) for each in shapes])}
    # The builder picks kernels for a profile's opt, and those for a small batch can win on a large one.
    opt, smallest = shapes[0], _at_smallest_batch(build)
    rising = {name: Range(min=smallest[name], opt=smallest[name], max=opt[name]) for name in opt}
    if smallest != opt and all(each.holds(each.max) for each in rising.values()):
        recipe = _with_profiles(plain, [*map(exact_profile, shapes[1:]), rising])
        if tightest_profile(recipe.all_profiles, opt) == len(recipe.all_profiles) - 1:
            recipes["low opt"] = recipe
    # Each further rewrite comes on top of those before it.
    name, rewrites = EXACT, plain.rewrites
    if info.has_faster_forms and not rewrites.quantised:
        name, rewrites = f"{name}, faster forms", replace(rewrites, faster_forms=True)
        recipes[name] = replace(recipes[EXACT], rewrites=rewrites)
    if plain.analysis and info.has_norms and not rewrites.quantised:
        name, rewrites = f"{name}, fp16 norms", replace(rewrites, half_norms=True)
        recipes[name] = replace(recipes[EXACT], rewrites=rewrites)
    if plain.platform.runtime != RTX and plain.options.optimization_level is None:
        options = replace(plain.options, optimization_level=_HIGHEST_LEVEL)
        recipes[f"{EXACT}, level {_HIGHEST_LEVEL}"] = replace(recipes[EXACT], options=options)
    found = {PLAIN: build}
    for name, recipe in recipes.items():
        if recipe != plain:
            # If the plain build has only exact profiles already, the name leaves them out.
            title = name.removeprefix(f"{EXACT}, ") if recipe.added == plain.added else name
            found[title] = replace(build, recipe=recipe, candidate=title)
    return found


def _with_profiles(recipe: Recipe, more: list[Profile]) -> Recipe:
    return replace(recipe, added=(*recipe.added, *(each for each in more if each not in recipe.all_profiles)))


def _at_smallest_batch(build: Build) -> Shapes:
    return at_smallest_batch(build.model.config, build.model.source.info.inputs, build.model.shapes)
