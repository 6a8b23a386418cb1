import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from farm.errors import BadInput
from farm.graph.accuracy.samples import read_samples
from farm.graph.inspect import inspect_graph
from farm.records import Range
from tests.graph.accuracy.support import cases_of
from tests.support import graphs
from tests.support.networks import FLOAT, INT64, Network, bert_like, ints

NAMES = ("input_ids", "attention_mask", "token_type_ids")
PROFILE = dict.fromkeys(NAMES, Range(min=(1, 1), opt=(4, 16), max=(8, 64)))


def fixed(*shape):
    return Range(min=shape, opt=shape, max=shape)


@pytest.fixture
def bert(tmp_path):
    return bert_like(tmp_path / "bert.onnx", layers=1)


def tokens(shape=(2, 5), **changes):
    ids = np.arange(np.prod(shape)).reshape(shape)
    arrays = {"input_ids": ids, "attention_mask": np.ones(shape, bool), "token_type_ids": ids % 2} | changes
    return {name: array for name, array in arrays.items() if array is not None}


def npz(path, arrays):
    np.savez(path, **arrays)
    return path


def test_seeded_inputs_are_valid_and_repeatable(bert):
    cases = cases_of(bert, PROFILE)
    assert [(case.name, case.inputs["input_ids"].shape) for case in cases] == [
        ("min", (1, 1)),
        ("opt", (4, 16)),
        ("max", (8, 64)),
    ]
    ids, mask, types = (cases[-1].inputs[name] for name in NAMES)
    assert ids.dtype == mask.dtype == np.int64
    assert ids.min() >= 0 and 900 < ids.max() < 1000
    assert set(types.flat) == set(mask.flat) == {0, 1}
    assert mask[0].all() and mask[:, 0].all() and (np.diff(mask) <= 0).all()
    assert (cases_of(bert, PROFILE)[-1].inputs["input_ids"] == ids).all()
    assert (cases_of(bert, PROFILE, seed=1)[-1].inputs["input_ids"] != ids).any()


def test_equal_points_give_one_case_and_every_profile_has_its_opt(tmp_path):
    graphs.relu(path := tmp_path / "m.onnx")
    cases = cases_of(path, {"x": fixed(2, 4)}, {"x": Range(min=(2, 4), opt=(2, 4), max=(3, 4))})
    assert [(case.name, case.profile) for case in cases] == [("opt", 0), ("opt", 1), ("max", 1)]


def test_shape_tensors_hold_the_profile_and_scalars_have_no_dimension(tmp_path):
    graphs.shape_tensor(path := tmp_path / "m.onnx")
    cases = cases_of(path, {"x": fixed(1, 1), "size": Range(min=(1, 2), opt=(3, 4), max=(5, 6))})
    assert [case.inputs["size"].tolist() for case in cases] == [[1, 2], [3, 4], [5, 6]]
    graphs.scalar(path)
    k = cases_of(path, {"x": fixed(2, 4), "k": fixed()})[0].inputs["k"]
    assert (type(k), k.shape, k.dtype) == (np.ndarray, (), np.float32)


def test_inputs_suit_the_operators_that_read_them(tmp_path):
    net = Network()
    flat = net.Reshape(net.Cast("ids", to=INT64), ints(-1))
    net.Gather(net.random(500, 2), flat, out="a")
    net.Gather(net.Identity(net.random(2, 7)), flat, axis=1, out="b")
    net.Gather(net.random(10, 2), net.Add("offsets", ints(9)), out="c")
    net.Log("x", out="d")
    inputs = {"ids": (TensorProto.INT32, [200]), "offsets": (INT64, [200]), "x": (FLOAT, [200])}
    path = net.save(tmp_path / "m.onnx", inputs, dict.fromkeys("abcd", (FLOAT, None)))
    made = cases_of(path, dict.fromkeys(inputs, fixed(200)))[0].inputs
    assert set(made["ids"]) == set(range(7))
    assert not made["offsets"].any()
    assert made["x"].min() > 0


def test_the_users_samples_come_first_and_fill_every_shape(bert, tmp_path):
    hidden = np.ones((2, 5, 64), np.float32)
    left_padded = np.array([[0, 0, 1, 1, 1]] * 2)
    file = npz(tmp_path / "s.npz", tokens(attention_mask=left_padded, hidden=hidden))
    samples, *rest = cases_of(bert, dict.fromkeys(NAMES, fixed(1, 1)), PROFILE, inputs=file)
    assert (samples.name, samples.profile) == ("samples", 1)
    assert (samples.expected["hidden"] == hidden).all()
    assert (rest[-1].inputs["input_ids"] == np.tile(samples.inputs["input_ids"], (4, 13))[:, :64]).all()
    assert all(case.expected is None and case.inputs["attention_mask"].any(axis=1).all() for case in rest)
    assert (samples.inputs["attention_mask"] == left_padded).all()


def test_more_rows_than_a_batch_are_run_in_batches(bert, tmp_path):
    given = tokens((17, 5), hidden=np.arange(17.0)[:, None, None] * np.ones((5, 64)))
    profile = dict.fromkeys(NAMES, Range(min=(2, 1), opt=(4, 16), max=(8, 64)))
    cases = read_samples(inspect_graph(bert), [profile], npz(tmp_path / "s.npz", given))
    assert [(case.rows, len(case.inputs["input_ids"])) for case in cases] == [(8, 8), (8, 8), (1, 2)]
    for case in cases:
        assert (case.inputs["input_ids"][:, 0] == 5 * case.expected["hidden"][:, 0, 0]).all()


@pytest.mark.parametrize(
    ("signal", "length", "sizes", "wanted"),
    [
        ([1, 800], "length", (1, 800), 800),
        (["batch", 80, "frames"], "valid", (2, 80, 30), 30),
        (["batch", "frames", 80], "speech_lens", (2, 30, 80), 30),
    ],
)
def test_a_length_is_that_of_its_signal(tmp_path, signal, length, sizes, wanted):
    net = Network()
    net.Less(ints(0), net.Div(length, ints(4)), out="y")
    path = net.save(
        tmp_path / "m.onnx", {"x": (FLOAT, signal), length: (INT64, signal[:1])}, {"y": (FLOAT, None)}
    )
    (case,) = cases_of(path, {"x": fixed(*sizes), length: fixed(sizes[0])})
    assert case.inputs[length].tolist() == [wanted] * sizes[0]


@pytest.mark.parametrize("shape", [(800,), (800, 1), (1, 800)])
@pytest.mark.parametrize("name", ["n", "length"])
def test_a_length_is_found_behind_arithmetic_and_as_an_index(tmp_path, shape, name):
    net = Network()
    if name == "n":
        net.Less(0.0, net.Floor(net.Div(net.Cast(name, to=FLOAT), 4.0)), out="y")
    else:
        net.Gather("x", net.Sub(name, ints(1)), out="y")
    path = net.save(tmp_path / "m.onnx", {"x": (FLOAT, shape), name: (INT64, [1])}, {"y": (FLOAT, None)})
    assert cases_of(path, {"x": fixed(*shape), name: fixed(1)})[0].inputs[name] == 800


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "peak"),
    [
        (FLOAT, (1, 3, 64, 64), 2, None),
        (TensorProto.UINT8, (1, 64, 64, 3), 1, 255),
        (FLOAT, (1, 16000), 1, None),
        (TensorProto.INT16, (1, 16000), 1, 30000),
    ],
)
def test_pictures_are_smooth_and_sound_has_tones(tmp_path, dtype, shape, axis, peak):
    net = Network()
    net.Identity("x", out="y")
    path = net.save(tmp_path / "m.onnx", {"x": (dtype, shape)}, {"y": (dtype, shape)})
    x = cases_of(path, {"x": fixed(*shape)})[0].inputs["x"].astype(float)
    start = np.moveaxis(x, axis, 0)[:2000]
    assert np.corrcoef(start[1:].ravel(), start[:-1].ravel())[0, 1] > 0.8
    assert x.max() >= peak if peak else x.max() < 8


def test_expected_outputs_may_have_a_file_of_their_own(bert, tmp_path):
    inputs, outputs = (
        npz(tmp_path / "i.npz", tokens()),
        npz(tmp_path / "o.npz", {"hidden": np.ones((2, 5, 64))}),
    )
    assert cases_of(bert, PROFILE, inputs=inputs)[0].expected is None
    case = cases_of(bert, PROFILE, inputs=inputs, outputs=outputs)[0]
    assert list(case.expected) == ["hidden"] and case.inputs["attention_mask"].dtype == np.int64
    with pytest.raises(BadInput, match='no array for output "hidden"'):
        cases_of(bert, PROFILE, inputs=inputs, outputs=npz(tmp_path / "e.npz", {}))


@pytest.mark.parametrize("saved", [np.float64, ml_dtypes.bfloat16])
def test_bf16_samples(tmp_path, saved):
    graphs.relu(path := tmp_path / "m.onnx", dtype=TensorProto.BFLOAT16)
    file = npz(tmp_path / "s.npz", {"x": np.full((1, 4), 0.1).astype(saved)})
    x = cases_of(path, {"x": fixed(1, 4)}, inputs=file)[0].inputs["x"]
    assert x.dtype == ml_dtypes.bfloat16 and float(x[0, 0]) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (tokens(token_type_ids=None), 'no array for input "token_type_ids"'),
        (tokens(input_id=ints(1)), 'Did you mean "input_ids"'),
        (tokens(input_ids=ints(1)), r"the input is \[batch, sequence\]"),
        (tokens((2, 65)), r"shape \[2, 65\], outside \[1, 1\] to \[8, 64\]"),
        (tokens(input_ids=np.full((2, 5), 0.5)), "int64 cannot hold"),
        (tokens(input_ids=np.full((2, 5), 2**63, np.uint64)), "int64 cannot hold"),
        (tokens(input_ids=np.full((2, 5), "word")), "Save it as int64"),
        (tokens(input_ids=np.full((2, 5), None)), "Python objects"),
        (tokens(hidden=np.ones((2, 5, 3))), "dimension 2 of the output is 64"),
        (tokens(hidden=np.full((2, 5, 64), np.nan)), "holds NaN"),
    ],
)
def test_unusable_samples_are_refused(bert, tmp_path, arrays, message):
    with pytest.raises(BadInput, match=message):
        read_samples(inspect_graph(bert), [PROFILE], npz(tmp_path / "s.npz", arrays), None)


def test_files_that_are_not_npz_are_refused(bert, tmp_path):
    np.save(tmp_path / "one.npy", ints(1))
    for name, message in (
        ("one.npy", "not an .npz"),
        ("bert.onnx", "not an .npz"),
        ("gone", "cannot be read"),
    ):
        with pytest.raises(BadInput, match=message):
            read_samples(inspect_graph(bert), [PROFILE], tmp_path / name, None)
