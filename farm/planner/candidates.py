"""The builds that tuning tries in the place of a plain one, and the shapes at which it times them."""

from collections.abc import Collection
from dataclasses import replace

from farm.compat.profiles import exact_profile, opt_shapes, tightest_profile
from farm.deploy.tuning_summary import describe_shapes
from farm.graph.info import COSTLY_ACTIVATIONS, NORMS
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


def candidates(build: Build, left_out: Collection[Shapes] = ()) -> dict[str, Build]:
    """The builds by name, the simplest first. All keep the job file's profiles in front.

    They are at most six, and come once more with no exact profile at the shapes that are `left_out`.
    """
    plain = build.recipe
    assert plain is not None
    found = {PLAIN: build}
    for without in ((), left_out) if left_out else ((),):
        for name, recipe in _recipes(build, plain, without).items():
            if all(recipe != each.recipe for each in found.values()):
                if recipe.added == plain.added:
                    name = name.removeprefix(f"{EXACT}, ")
                elif without:
                    # A stored tuning has its inputs in the order of their names.
                    shapes = (describe_shapes(dict(sorted(each.items()))) for each in without)
                    name += f", not at {' or '.join(shapes)}"
                found[name] = replace(build, recipe=recipe, candidate=name)
    return found


def exact_alone(build: Build) -> list[tuple[Shapes, Build]]:
    """For each exact profile that tuning adds, the plain build with only that one."""
    plain = build.recipe
    assert plain is not None
    recipes = ((each, _with_profiles(plain, [exact_profile(each)])) for each in timed_shapes(build))
    return [
        (shapes, replace(build, recipe=recipe, candidate=f"exact at {describe_shapes(shapes)} ({number})"))
        for number, (shapes, recipe) in enumerate(recipes, 1)
        if recipe != plain
    ]


def _recipes(build: Build, plain: Recipe, without: Collection[Shapes]) -> dict[str, Recipe]:
    info, (opt, *others) = build.model.source.info, timed_shapes(build)

    def exact(*shapes: Shapes) -> list[Profile]:
        return [exact_profile(each) for each in shapes if each not in without]

    recipes = {EXACT: _with_profiles(plain, exact(opt, *others))}
    # The builder picks kernels for a profile's opt, and those for a small batch can win on a large one.
    smallest = _at_smallest_batch(build)
    rising = {name: Range(min=smallest[name], opt=smallest[name], max=opt[name]) for name in opt}
    if smallest != opt and all(each.holds(each.max) for each in rising.values()):
        recipe = _with_profiles(plain, [*exact(*others), rising])
        if tightest_profile(recipe.all_profiles, opt) == len(recipe.all_profiles) - 1:
            recipes["low opt"] = recipe
    operators = set() if plain.rewrites.quantised else set(info.operators)
    rewrites, names = plain.rewrites, [EXACT]
    if operators & {"Conv", "MatMul"}:
        rewrites, names = replace(rewrites, faster_forms=True), [*names, "faster forms"]
        recipes[", ".join(names)] = replace(recipes[EXACT], rewrites=rewrites)
    # Each candidate costs an analysis and a build, so the two rewrites that may well lose share one.
    if plain.analysis and operators & NORMS:
        rewrites, names = replace(rewrites, half_norms=True), [*names, "fp16 norms"]
    if "MatMul" in operators and operators & COSTLY_ACTIVATIONS:
        rewrites, names = replace(rewrites, activations_apart=True), [*names, "activations apart"]
    recipes[", ".join(names)] = replace(recipes[EXACT], rewrites=rewrites)
    if plain.platform.runtime != RTX and plain.options.optimization_level is None:
        options = replace(plain.options, optimization_level=_HIGHEST_LEVEL)
        recipes[f"{EXACT}, level {_HIGHEST_LEVEL}"] = replace(recipes[EXACT], options=options)
    return recipes


def _with_profiles(recipe: Recipe, more: list[Profile]) -> Recipe:
    return replace(recipe, added=(*recipe.added, *(each for each in more if each not in recipe.all_profiles)))


def _at_smallest_batch(build: Build) -> Shapes:
    return at_smallest_batch(build.model.config, build.model.source.info.inputs, build.model.shapes)
