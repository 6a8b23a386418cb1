import pytest
from pydantic import ValidationError

from farm.compat.profiles import opt_shapes
from farm.config.models import ModelConfig, ShapeOptions
from farm.errors import BadInput
from farm.graph.info import GraphTensor
from farm.planner.hot_shapes import at_smallest_batch, hot_profiles
from farm.planner.profiles import resolve_profiles

TEXT = {"ids": ("batch", "length"), "mask": ("batch", "length")}
DIMS = {"batch": [1, 8, 32], "length": [1, 128, 256]}


def hot(written, inputs=TEXT, options=None, **keys):
    config = ModelConfig(name="m", onnx="m.onnx", hot=written, **(keys or {"dims": DIMS}))
    tensors = [GraphTensor(name, "int64", shape) for name, shape in inputs.items()]
    resolved = resolve_profiles(config, tensors, options or ShapeOptions())
    found = hot_profiles(config, tensors, resolved, is_variant=options is not None)
    assert all(each.min == each.max for profile in found for each in profile.values())
    return [tuple(opt_shapes(profile).values()) for profile in found]


@pytest.mark.parametrize(
    "written",
    [
        [{"batch": 1, "length": 128}],
        {"batch": "1"},
        [{"ids": [1, 128]}],
        [{"mask": "1x128"}, {"batch": 1}],
        ["ids:1x128,mask:1x128"],
    ],
)
def test_every_spelling_gives_one_profile_with_the_rest_at_opt(written):
    assert hot(written) == [((1, 128), (1, 128))]


@pytest.mark.parametrize(
    ("mask", "more"), [("total", {"total": "past + new"}), ("past + 1", {"past + 1": [1, 24, 128]})]
)
def test_dependent_dimensions_follow(mask, more):
    inputs = {"ids": (1, "new"), "cache": (1, "past"), "mask": (1, mask)}
    dims = {"new": [1, 8, 64], "past": [0, 16, 64]} | more
    assert hot([{"new": 2, "past": 40}], inputs, dims=dims) == [((1, 2), (1, 40), (1, 42))]


def test_unnamed_axes_and_shape_tensors_go_by_input():
    keys = {"shapes": {"x": [[1, 4], [2, 4], [8, 4]]}, "values": {"size": [[1, 1], [4, 4], [9, 9]]}}
    assert hot([{"x": [3, 4], "size": [5, 6]}], {"x": (None, 4), "size": (2,)}, **keys) == [((3, 4), (5, 6))]


def test_the_range_that_holds_it_fills_it_in():
    profiles = [{"dims": {"batch": [1, 2, 4], "length": 64}}, {"dims": {"batch": [8, 8, 32], "length": 16}}]
    assert hot([{"batch": 16}], profiles=profiles) == [((16, 16), (16, 16))]


def test_a_variant_goes_without_what_lies_outside_it_or_is_exact_already():
    static = ShapeOptions(batch_size=4, static_batch=True, static_shape=True)
    assert hot([{"batch": 1}, {"batch": 4}], options=static) == []


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"batch": 64}, r'hot shape \{batch: 64\} gives input "ids" \[64, 128\], outside its range'),
        ({"bach": 1}, 'no such dimension or input. Did you mean "batch"'),
        ({"batch": [1, 2, 4]}, 'needs one size for dimension "batch"'),
        ({"ids": 1}, r'needs a whole shape for input "ids", like \[8, 128\]'),
        ({"ids": [1, 64], "length": 32}, 'gives dimension "length" the sizes 32 and 64'),
    ],
)
def test_a_wrong_hot_shape_is_refused(shape, message):
    with pytest.raises(BadInput, match=message):
        hot([shape])


@pytest.mark.parametrize("written", [[1, 128], [[1, 128]], True, [{}]])
def test_bare_sizes_get_an_example(written):
    with pytest.raises(ValidationError, match="by dimension or input"):
        hot(written)


@pytest.mark.parametrize(
    ("inputs", "keys", "expected"),
    [
        (TEXT, {"dims": {"batch": [1, 8, 8], "length": [1, 64, 64]}}, [(1, 64), (1, 64)]),
        (TEXT, {"dims": {"batch": [2, 8, 32], "length": [2, 8, 32]}}, [(2, 8), (2, 8)]),
        (
            {"x": ("t", "batch"), "both": ("2*batch",)},
            {"dims": {"batch": [1, 4, 8], "t": [1, 6, 9]}},
            [(6, 1), (2,)],
        ),
        ({"x": ("n", 3), "y": (3, "n")}, {"dims": {"n": [1, 4, 8]}}, [(1, 3), (3, 1)]),
        ({"x": (None, 3)}, {"shapes": {"x": [[0, 3], [4, 3], [8, 3]]}}, [(1, 3)]),
        ({"x": (2, "n"), "scalar": ()}, {"dims": {"n": [1, 4, 8]}}, [(2, 4), ()]),
    ],
)
def test_the_smallest_batch_moves_only_what_follows_the_batch(inputs, keys, expected):
    config = ModelConfig(name="m", onnx="m.onnx", **keys)
    tensors = [GraphTensor(name, "float32", shape) for name, shape in inputs.items()]
    resolved = resolve_profiles(config, tensors, ShapeOptions())
    assert list(at_smallest_batch(config, tensors, resolved).values()) == expected
