"""`config.pbtxt` and the user's settings in it, held against Triton's own schema."""

from pathlib import Path

import pytest
from google.protobuf import text_format

import farm
from farm.deploy.formats import pbtxt
from farm.deploy.formats.triton_config import named_files, triton_config
from farm.records import DeclaredTensor
from tests.support.deploy import classic, ranged, tensor

PATH = Path("config.pbtxt")
SETTINGS = """
# Two on each GPU: see the load test.
instance_group [ { count: 2, kind: KIND_GPU gpus: [0, 1] }, < name: 'spare' count: 1 > ];
dynamic_batching: { preferred_batch_size: [ 4, 16 ]  # measured
  max_queue_delay_microseconds: 100 }
parameters { key: "a#b" value: { string_value: "é \\"}" 'more' } }
optimization { cuda { graphs: true } }
version_policy: { latest { num_versions: 1 } }
response_cache { enable: true }
model_warmup [{ name: "w" batch_size: 8
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [8] input_data_file: "x.bin" } } }]
"""


def engine(*batches, name="x", **fields):
    profiles = tuple(ranged(name, batch, (1, 8)) for batch in batches)
    tensors = {"inputs": (tensor(name, -1, -1),), "outputs": (tensor("y", -1, 10),)}
    return classic(fields=tensors | {"profiles": profiles, "batch_axis": True} | fields)


def imported(*shape):
    inputs = (DeclaredTensor(name="x", dtype="float32", shape=shape),) if shape else ()
    return classic(fields={"imported": True, "graph_inputs": inputs})


@pytest.fixture
def write(schema):
    """Writes the config for each engine in turn. A second pull of one must change nothing."""
    served = [None]

    def written(entry):
        PATH.write_bytes(triton_config(entry, PATH, served[-1]))
        served.append(entry)
        assert triton_config(entry, PATH, entry) == PATH.read_bytes()
        return text_format.Parse(PATH.read_text(), schema.ModelConfig())

    return written


def edit(old, new):
    assert old in PATH.read_text()
    PATH.write_text(PATH.read_text().replace(old, new))


def append(text):
    PATH.write_text(PATH.read_text() + text)


def test_the_text_format_is_read_and_written_as_protobuf_does(schema):
    expected = text_format.Parse(SETTINGS, schema.ModelConfig())
    for text in (
        SETTINGS,
        text_format.MessageToString(expected, as_one_line=True),
        SETTINGS.replace("\n", "\r\n"),
    ):
        message = pbtxt.parse(text)
        assert text_format.Parse(pbtxt.render(message), schema.ModelConfig()) == expected
        assert pbtxt.strings(message, "parameters", "value", "string_value") == ['é "}more']


def test_settings_outlast_a_new_engine(write, schema):
    write(engine((1, 16)))
    edit('name: "y"', 'name: "y" label_filename: "labels.txt"')
    append(SETTINGS)
    edited = PATH.read_bytes()
    write(engine((1, 16)))
    assert PATH.read_bytes() == edited

    found, wanted = write(engine((1, 4), (5, 32))), text_format.Parse(SETTINGS, schema.ModelConfig())
    assert (found.max_batch_size, found.output[0].label_filename) == (32, "labels.txt")
    assert [(g.count, g.gpus, g.profile) for g in found.instance_group] == [
        (2, [0, 1], ["0", "1"]),
        (1, [], ["0", "1"]),
    ]
    for name in ("dynamic_batching", "optimization", "version_policy", "response_cache", "model_warmup"):
        assert getattr(found, name) == getattr(wanted, name)
    assert {key: value.string_value for key, value in found.parameters.items()} == {
        "a#b": 'é "}more',
        "execution_context_allocation_strategy": "ON_PROFILE_CHANGE",
    }
    assert "# Two on each GPU: see the load test.\n" in PATH.read_text() and "# measured" in PATH.read_text()
    assert named_files(PATH) == {"labels.txt", "warmup/x.bin"}
    assert [group.profile for group in write(engine((1, 16))).instance_group] == [[], []]


def test_settings_that_an_engine_cannot_take_wait_for_one_that_can(write):
    PATH.write_text(SETTINGS)
    for entry, sizes, warmups in [
        (engine((1, 4)), [4], 0),
        (engine((1, 16), batch_axis=False), [], 0),
        (engine((1, 16), name="other"), [4, 16], 0),
        (engine((1, 16)), [4, 16], 1),
    ]:
        found = write(entry)
        assert (found.dynamic_batching.preferred_batch_size, len(found.model_warmup)) == (sizes, warmups)
        assert found.dynamic_batching.max_queue_delay_microseconds == 100
        assert named_files(PATH) == {"warmup/x.bin"}


def test_the_user_may_lower_the_batch_but_not_raise_it(write):
    assert [write(engine((1, most))).max_batch_size for most in (4, 32)] == [4, 32]
    edit("max_batch_size: 32", "max_batch_size: 64")
    assert write(engine((1, 32))).max_batch_size == 32
    edit("max_batch_size: 32", "max_batch_size: 8")
    assert [write(engine((1, most))).max_batch_size for most in (32, 4, 8, 64)] == [8, 4, 8, 8]
    edit("max_batch_size: 8", "max_batch_size: 0")
    found = write(engine((1, 32)))
    assert (found.max_batch_size, found.input[0].dims) == (0, [-1, -1])


def test_no_setting_keeps_triton_on_another_file(write):
    PATH.write_text(
        'name: "old" backend: "onnxruntime" default_model_filename: "old.plan"\n'
        'version_policy { specific { versions: [1] } } cc_model_filenames { key: "8.9" value: "l4.plan" }'
    )
    assert {field.name for field, _ in write(engine((1, 4))).ListFields()} == {
        "name",
        "platform",
        "max_batch_size",
        "input",
        "output",
    }


def test_an_input_that_triton_supplies_is_not_listed(write):
    PATH.write_text('sequence_batching { control_input { name: "start" } }')
    found = write(classic(fields={"inputs": (tensor("x", 1, 4), tensor("start", 1, 1))}))
    assert [each.name for each in found.input] == ["x"]


def test_an_import_has_nothing_of_the_engine_before_it(write):
    write(engine((1, 4), (5, 32)))
    found = write(imported(-1, 4))
    assert (found.max_batch_size, found.input[0].dims, found.input[0].data_type) == (0, [-1, 4], 0)
    assert not found.output and not found.instance_group[0].profile
    found = write(imported())
    assert found.max_batch_size == 1 and not found.input
    assert write(engine((1, 8))).max_batch_size == 8


def test_the_user_may_describe_an_import_that_has_no_graph(write):
    write(imported())
    edit("max_batch_size: 1", 'max_batch_size: 8 input { name: "x" dims: 4 } instance_group { profile: "1" }')
    found = write(imported())
    assert (found.max_batch_size, found.input[0].dims, found.instance_group[0].profile) == (8, [4], ["1"])


@pytest.mark.parametrize(
    "text",
    ["dynamic_batching {\n", "}", 'a: "open', "a: [1, {}]", "a: [1", "a {>", "a = 1", "\0", "a {" * 2000],
    ids=range(9),
)
def test_a_broken_config_is_named_with_its_line(text):
    PATH.write_text(f"# mine\n\n{text}")
    with pytest.raises(farm.BadInput, match=r"config\.pbtxt:3: did not expect"):
        triton_config(engine((1, 4)), PATH, None)
