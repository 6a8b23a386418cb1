"""From the ranges that people write to the profile that TensorRT gets."""

from pathlib import Path

import pytest

from farm.config.formulas import parse_formula
from farm.config.registry import load_registry
from farm.config.shapes import shape_options
from farm.errors import BadInput
from farm.graph.info import GraphTensor
from farm.planner.profiles import resolve_profiles

DECODER = {"ids": ("batch", "new"), "cache": ("batch", "past"), "mask": ("batch", "total")}
RANGES = "batch: [1, 2, 4], new: [1, 8, 16], past: [0, 32, 64]"
PLUS_ONE = {"cache": (1, "past"), "mask": (1, "past + 1")}


def resolve(inputs, keys, **options):
    Path("job.yaml").write_text(f"models:\n  m:\n    onnx: m.onnx\n    {keys}\n")
    tensors = [GraphTensor(name, "float32", shape) for name, shape in inputs.items()]
    return resolve_profiles(load_registry("job.yaml").models["m"], tensors, shape_options(**options))


def span(inputs, keys, name, **options):
    found = resolve(inputs, keys, **options).profiles[0][name]
    return found.min, found.opt, found.max


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a + 1", 8),
        ("2*a", 14),
        ("a//2", 3),
        ("floor(a/2 - 1/2) + 1", 4),
        ("Max(1, -a + 9)", 2),
        ("a**2", 49),
    ],
)
def test_formulas(text, value):
    assert parse_formula(text).sizes({"a": (7, 7, 7)}) == (value,) * 3


@pytest.mark.parametrize(
    "text", ["open('x', 'w')", "a.b", "9**9**9 + a", "a if a else 1", "1.5*a", "8", "", "(" * 199, "a\0", "?"]
)
def test_anything_else_is_no_formula(text):
    assert parse_formula(text) is None


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, ((1, 1), (2, 40), (4, 80))),
        ({"dims": ["past=0,100,200"], "batch_size": 8}, ((1, 1), (8, 108), (8, 216))),
        ({"static_shape": True}, ((1, 40), (2, 40), (4, 40))),
        ({"dims": ["total=past + 2*new"]}, ((1, 2), (2, 48), (4, 96))),
    ],
)
def test_a_formula_in_the_job_file_follows_the_options(options, mask):
    assert span(DECODER, f"dims: {{{RANGES}, total: new + past}}", "mask", **options) == mask


@pytest.mark.parametrize(
    "keys",
    [
        "dims: {past: [0, 8, 16]}",
        "dims: {past: [0, 8, 16], past + 1: [1, 9, 17]}",
        "shapes: {cache: [1x0, 1x8, 1x16]}",
        "shapes: {cache: [1x0, 1x8, 1x16], mask: [1x1, 1x9, 1x17]}",
    ],
)
def test_a_name_that_is_a_formula_follows(keys):
    assert span(PLUS_ONE, keys, "mask") == ((1, 1), (1, 9), (1, 17))
    assert span(PLUS_ONE, keys, "mask", dims=["past=2,3,4"]) == ((1, 3), (1, 4), (1, 5))


@pytest.mark.parametrize("name", ["batch", "n"])
def test_a_multiple_of_the_batch(name):
    inputs = {"both": (f"2*{name}", 4)}
    assert span(inputs, f"dims: {{{name}: [1, 2, 4]}}", "both", batch_size=8) == ((2, 4), (16, 4), (16, 4))
    assert span(inputs, "", "both", batch_size=3) == ((6, 4),) * 3
    assert span(inputs, f"dims: {{2*{name}: [2, 4, 6]}}", "both") == ((2, 4), (4, 4), (6, 4))


@pytest.mark.parametrize("name", ["2*batch", "2*n"])
def test_a_range_for_the_multiple_alone_takes_the_batch_size_itself(name):
    inputs, wanted = {"x": (name, 4)}, ((2, 4), (4, 4), (32, 4))
    assert span(inputs, f"dims: {{{name}: [2, 8, 32]}}", "x", batch_size=4) == wanted
    assert span(inputs, "shapes: {x: [2x4, 8x4, 32x4]}", "x", batch_size=4) == wanted
    assert span(inputs, "", "x", batch_size=4, dims=[f"{name}=2,8,32"]) == wanted


@pytest.mark.parametrize("name", ["seq/2", "seq - 2"])
def test_a_range_stands_where_the_name_gives_no_size(name):
    inputs, wanted = {"x": ("seq",), "y": (name,)}, ((1,), (32,), (64,))
    assert span(inputs, f"dims: {{seq: [1, 64, 128], {name}: [1, 32, 64]}}", "y") == wanted
    assert span(inputs, "shapes: {x: [[1], [64], [128]], y: [[1], [32], [64]]}", "y") == wanted
    with pytest.raises(BadInput, match="Give it sizes of its own"):
        resolve(inputs, "dims: {seq: [1, 64, 128]}")


def test_a_hyphenated_name_is_a_word():
    assert span({"x": ("batch-size",)}, "dims: {batch-size: [1, 2, 4]}", "x", batch_size=3)[1] == (3,)


@pytest.mark.parametrize("total", ["[1, 40, 80]", "past + new"])
def test_a_mask_that_is_called_past_plus_one_may_cover_several_new_tokens(total):
    inputs, keys = DECODER | {"mask": ("batch", "past + 1")}, f"dims: {{{RANGES}, past + 1: {total}}}"
    assert span(inputs, keys, "mask", dims=["new=1,2,3"]) == ((1, 1), (2, 34), (4, 67))


@pytest.mark.parametrize(
    ("inputs", "keys", "words"),
    [
        (PLUS_ONE, "dims: {past: [1, 8, 16], past + 1: [1, 8, 16]}", r"follows past to \[2, 9, 17\]"),
        (PLUS_ONE, "shapes: {cache: 1x8, mask: 1x8}", r'"past \+ 1" the range \[8, 8, 8\]'),
        ({"mask": ("past + 1",)}, "", r"Add:  dims: \{past: "),
        (DECODER, f"dims: {{{RANGES}, total: new + pats}}", 'no dimension "pats". Did you mean "past"'),
        (DECODER, f"dims: {{{RANGES}, total: new +}}", "job.yaml:4: .* nor a formula"),
        (DECODER, f"dims: {{{RANGES}, total: past - 1}}", 'with past = 0, "past - 1" is -1'),
        (DECODER, f"dims: {{{RANGES}, total: new / 2}}", "is 1/2, which is no size"),
        (DECODER, f"dims: {{{RANGES}, total: new // past}}", "divides by zero"),
        (DECODER, f"dims: {{{RANGES}, total: 64 - past}}", "min <= opt <= max"),
        (DECODER, "dims: {batch: 1, new: 1, past: total - 1, total: past + 1}", "go in a circle"),
        (DECODER, "dims: {batch: 1, new: 1, total: past + 1}", 'no range for dimension "past"'),
        ({"x": ("n", 4)}, "shapes: {x: 'y:1x4'}", 'under input "x", and names another'),
    ],
)
def test_mistakes(inputs, keys, words):
    with pytest.raises(BadInput, match=words):
        resolve(inputs, keys)


def test_the_command_line_cannot_contradict_a_name():
    with pytest.raises(BadInput, match="follows past"):
        resolve(PLUS_ONE, "dims: {past: [0, 8, 16]}", dims=["past + 1=1,2,3"])


def test_one_name_with_a_range_for_each_input_is_cleared():
    found = resolve({"a": ("n",), "b": ("n",)}, "shapes: {a: [[1], [2], [3]], b: [5]}")
    assert (found.unname_dims, found.profiles[0]["a"].max, found.profiles[0]["b"].max) == (("n",), (3,), (5,))


def test_a_fixed_batch_is_reported_or_opened():
    inputs = {"x": (1, 4)}
    assert "shapes: {x: {min: [1, 4]" in resolve(inputs, "", static_batch=False).warning
    opened = resolve(inputs, "shapes: {x: [1x4, 2x4, 8x4]}", static_batch=False, batch_size=4)
    assert (opened.open_batch, opened.fixed, opened.warning) == (("x",), (), None)
    assert opened.profiles[0]["x"].opt == (4, 4)


@pytest.mark.parametrize(
    "shapes",
    [
        "x:1x3,y:0:2",
        "x:1x3,'y:0':2",
        "[x:1x3, 'y:0:2']",
        "{x:1x3, y:0:2}",
        "{x: x:1x3, 'y:0': 'y:0:2'}",
        "{x: {min: x:1x3, opt: x:1x3, max: 1x3}, 'y:0': 2}",
        "{min: 'x:1x3,y:0:2', opt: 'x:1x3,y:0:2', max: 'x:1x3, y:0:2'}",
        "{minShapes: 'x:1x3,y:0:2', optShapes: 'x:1x3,y:0:2', maxShapes: 'x:1x3,y:0:2'}",
    ],
)
def test_shapes_as_trtexec_writes_them(shapes):
    profile = resolve({"x": (None, 3), "y:0": (None,)}, f"shapes: {shapes}").profiles[0]
    assert (profile["x"].min, profile["x"].max, profile["y:0"].opt) == ((1, 3), (1, 3), (2,))


@pytest.mark.parametrize("name", ["p2o.DynamicDimension.{}", "unk__{}", "s{}"])
@pytest.mark.parametrize("is_stated", [True, False])
def test_the_batch_options_move_every_name_that_an_exporter_gave_the_batch(name, is_stated):
    inputs = {f"x{index}": (name.format(index), 2) for index in range(3)} | {"boxes": (name.format(3), 4)}
    dims = {name.format(index): [1, 8, 32] for index in range(3 * is_stated)} | {name.format(3): [1, 50, 99]}
    (profile,) = resolve(inputs, f"dims: {dims}", batch_size=4).profiles
    assert [each.opt[0] for each in profile.values()] == [4, 4, 4, 50]


def test_a_dimension_with_a_real_name_is_not_the_batch_for_having_its_range():
    inputs, keys = {"a": ("queries", 2), "b": ("texts", 2)}, "dims: {queries: [1, 8, 32], texts: [1, 8, 32]}"
    assert [each.opt[0] for each in resolve(inputs, keys, batch_size=4).profiles[0].values()] == [4, 8]
