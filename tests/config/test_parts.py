"""How a job file describes a model of several parts."""

from pathlib import Path

import pytest

import farm
from tests.config.test_jobs import job
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries

T5 = """\
models:
  t5:
    precision: fp16
    dims: {n: [1, 2, 4], past: [1, 8, 16]}
    files: [../*.json]
    builder: {optimization_level: 1}
    parts:
      encoder: {onnx: ../e.onnx}
      decoder:
        onnx: ../d.onnx
        precision: fp32
        dims: {past: [0, 4, 8]}
        files: [../own/config.json]
targets:
  t: {runtime: tensorrt-rtx, cc: 8.9}
"""


@pytest.fixture(autouse=True)
def export():
    graphs.relu(Path("e.onnx"))
    graphs.relu(Path("d.onnx"), shape=("n", "past"))
    Path("own").mkdir()
    for name in ("config.json", "own/config.json", "own/encoder"):
        Path(name).write_text(name)


def test_a_part_takes_the_models_keys_and_the_ranges_that_it_has_a_use_for():
    job(T5)
    assert [(each.model, each.precision) for each in farm.models("t5")] == [
        ("t5.encoder", "fp16"),
        ("t5.decoder", "fp32"),
    ]
    assert farm.get_config("t5.decoder").builder.optimization_level == 1
    assert farm.build().ok
    decoder, encoder = entries()
    assert (decoder.profiles[0]["x"].max, encoder.profiles[0]["x"].max) == ((4, 8), (4, 4))
    assert decoder.whole == encoder.whole and encoder.files == encoder.whole.files != decoder.files
    assert farm.logs("t5").model in ("t5.encoder", "t5.decoder")


def test_a_part_takes_what_it_has_a_use_for_from_each_of_the_models_profiles():
    profiles = "profiles: [{dims: {n: 1, past: 2}}, {dims: {n: 4, past: 8}}]"
    job(T5.replace("dims: {n: [1, 2, 4], past: [1, 8, 16]}", profiles).replace("dims: {past: [0, 4, 8]}", ""))
    assert farm.build().ok
    found = [[profile["x"].max for profile in entry.profiles] for entry in entries()]
    assert found == [[(1, 2), (4, 8)], [(1, 4), (4, 4)]]


def test_a_copy_of_a_whole_model_passes_its_changes_on_to_the_parts():
    job(T5)
    job(
        "import farm\nt5 = farm.get_config('t5')\n"
        "farm.register(t5.model_copy(update={'name': 'u', 'precision': 'bf16'}))",
        "z.py",
    )
    listed = [(each.model, each.precision, Path(each.onnx).exists()) for each in farm.models("u")]
    assert listed == [("u.encoder", "bf16", True), ("u.decoder", "fp32", True)]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("{onnx: ../e.onnx}", "{}", 8, '"t5.encoder": the key "onnx" is missing'),
        ("{onnx: ../e.onnx}", "../e.onnx", 8, "expected keys and values"),
        ("{onnx: ../e", "{onxx: ../e", 8, 'Did you mean "onnx"?'),
        ("{onnx: ../e.onnx", "{onnx: ../e.onnx, builder: {workspce: 1}", 8, 'Did you mean "workspace"?'),
        ("{onnx: ../e.onnx", "{onnx: ../e.onnx, targets: t", 8, "Give targets to the model"),
        ("{onnx: ../e.onnx", "{onnx: {fp32: ../e.onnx}", 8, "lists the precision fp16"),
        ("{onnx: ../e.onnx", "{onnx: ../e.onnx, dims: {pst: 1}", 8, 'range for "pst"'),
        ("{onnx: ../e.onnx", "{onnx: ../e.onnx, dims: {past: 1}", 8, 'range for "past"'),
        ("builder: {optimization_level: 1}", "shapes: {xx: 1x4}", 8, 'range for "xx"'),
        ("encoder:", "en/coder:", 8, "cannot be a name"),
        ("encoder:", "Decoder:", 2, "is taken"),
        ("../*.json", "../own/encoder", 2, "is taken"),
        ("../*.json", "*.json", 5, "in quotes"),
        ("precision: fp16", "onnx: ../e.onnx", 2, "none of its parts takes"),
        ("../*.json", "../*.jsn", 2, "matches no file"),
        ("targets:", "  t5.encoder: {onnx: e.onnx}\ntargets:", 14, "already declared at jobs/job.yaml:8"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, line, words):
    job(T5.replace(old, new, 1))
    message = farm_cli("plan", code=2).err
    assert message.startswith(f"jobs/job.yaml:{line}: ") and words in message, message
