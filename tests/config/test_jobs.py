"""Job files as people type them, and what they are told when one is wrong."""

from pathlib import Path

import jsonschema
import pytest
import yaml
from onnx import TensorProto
from pydantic import ValidationError

import farm
from farm.config.registry import load_registry
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import model, write_jobs
from tests.support.toolchains import ROOT

CLEAN = """\
models:
  m:
    onnx: ../m.onnx
    precision: [fp16, fp32]
    shapes:
      x: [1, 4]
    builder: {workspace: 1GiB}
targets:
  t: {runtime: tensorrt, gpu: L4, cc: 8.9, version: "10.10.0.31", forward_compatible: true}
  partial: {runtime: tensorrt, gpu: T4, version: "10.10"}
"""


def job(text, name="job.yaml"):
    Path("jobs").mkdir(exist_ok=True)
    Path("jobs", name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff# caf\xe9\n{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("    precision", "\xa0\xa0\xa0\xa0precision"),
        f"---\n{CLEAN}---\n",
        *(
            CLEAN.replace("[fp16, fp32]", each)
            for each in ("[FP16, Float32]", "[half, float]", "float16, fp32")
        ),
        *(CLEAN.replace("8.9", each) for each in ('"8.9"', "89", "sm_89", "[8.9]", '"8,9"')),
        *(CLEAN.replace("L4", each) for each in ("l4", "NVIDIA L4", "nvidia-l4")),
        *(CLEAN.replace('"10.10"', each) for each in ("10.10", "v10.10", "\u201c10.10\u201d", "10.10.x")),
        *(CLEAN.replace("[1, 4]", each) for each in ("1x4", "1 X 4", "(1, 4)", "[1x4]", "[1x4, 1x4, 1x4]")),
        CLEAN.replace("[1, 4]", "{min: 1x4, opt: [1, 4], max: '1,4'}"),
        CLEAN.replace("1GiB", "1024 MiB").replace("true", "Yes").replace("tensorrt,", "TensorRT,"),
        CLEAN.replace("../m.onnx", "..\\m.onnx").replace("    builder", "    files:\n    builder"),
        "x-trt: &trt {runtime: tensorrt, gpu: A10}\n" + CLEAN.replace("runtime: tensorrt", "<<: *trt"),
    ],
    ids=lambda typed: "",
)
def test_a_file_as_typed_reads_like_a_clean_one(typed):
    graphs.relu(Path("m.onnx"))
    job(CLEAN)
    expected = farm.plan(compilation_mode="container", image="none").builds
    job(typed)
    assert farm.plan(compilation_mode="container", image="none").builds == expected
    assert [build.version for build in expected] == ["10.10.0.31", "10.10"] * 2


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("precision", "precison", 4, 'unknown key "precison". Did you mean "precision"?'),
        ("onnx:", "onxx:", 3, 'Did you mean "onnx"?'),
        ("workspace", "workspce", 7, 'Did you mean "workspace"?'),
        ("targets:", "target:", 8, 'Did you mean "targets"?'),
        ("fp16", "fp61", 4, 'unknown precision "fp61"'),
        ("gpu: T4", "gpu: L40X", 10, 'unknown GPU "L40X". Did you mean "L40"?'),
        ("cc: 8.9", "cc: 8.6", 9, "L4 has CC 8.9"),
        ("partial:", "t:", 10, '"t" is given twice, first on line 9'),
        ("1GiB", "lots", 7, "is not a size"),
        ("true", "maybe", 9, "forward_compatible: expected a valid boolean"),
        ("[1, 4]", "[-1, 4]", 6, "must hold real sizes"),
        ("[1, 4]", "{min: [1, 4], max: [2, 4]}", 6, "needs all of min, opt and max"),
        ("[1, 4]", "[1, 5]", 2, "the graph fixes it at 4"),
        ("[1, 4]", "[1, 4, 1]", 2, "which takes 2"),
        ("[1, 4]", "{min: 4x4, opt: 2x4, max: 8x4}", 2, 'min <= opt <= max.\nIts inputs: "x" [n, 4].'),
        ("x: [1, 4]", "y: [1, 4]", 2, 'no such input.\nIts inputs: "x" [n, 4].'),
        (
            "      x: [1, 4]\n",
            "",
            2,
            'no range for dimension "n" of input "x" [n, 4].\nAdd:  dims: {n: [1, 8, 16]}',
        ),
        ("    shapes", "\tshapes", 5, "not tabs"),
        ("  m:", "  ../m:", 2, "cannot be a name"),
        ("../m.onnx", "../absent.onnx", 2, "absent.onnx"),
        ("../m.onnx", "ftp://host/m.onnx", 2, "no address of a graph"),
        ("../m.onnx", "!!python/name:os.system x", 3, "YAML tag"),
        ("fp16,", "fp8,", 2, "not quantised to fp8"),
        ("    builder", "    targets: [partal]\n    builder", 2, 'Did you mean "partial"?'),
        ("    builder", "    files: [absent.txt]\n    builder", 2, "absent.txt cannot be read"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(old, new, line, words):
    graphs.relu(Path("m.onnx"))
    job(CLEAN.replace(old, new))
    message = farm_cli("submit", code=2).err
    assert message.startswith(f"jobs/job.yaml:{line}: ") and words in message
    assert not Path(".farm").exists()


@pytest.mark.parametrize(
    ("make", "keys", "words"),
    [
        (graphs.shape_tensor, {}, ['no values for input "size"', "Add:  values:"]),
        (
            lambda path: graphs.relu(path, shape=(4,), dtype=TensorProto.DOUBLE),
            {},
            ['"x"', "truncate_long_and_double"],
        ),
        (lambda path: graphs.relu(path, shape=(-1, "?")), {}, ["unnamed axis 0", "Add:  shapes: {x:"]),
        (
            lambda path: graphs.relu(path, shape=(4,), dtype=TensorProto.FLOAT16),
            {"precision": "fp32"},
            ["is fp16"],
        ),
        (graphs.scalar, {"profiles": [{}, {}]}, ["several profiles", "fixes every shape"]),
        (
            lambda path: graphs.relu(path, shape=(1,), dtype=TensorProto.INT32),
            {"profiles": [{}, {"values": {"x": [8]}}]},
            ['no values for input "x"'],
        ),
        (graphs.lfs_pointer, {}, ["Git LFS", "git lfs pull"]),
    ],
)
def test_an_awkward_graph_is_refused_before_scheduling(make, keys, words):
    write_jobs({"m": {"onnx": str(make(Path("m.onnx"))), **keys}})
    message = farm_cli("submit", code=2).err
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--models", "mm"], 'Did you mean "m"?'),
        (["--targets", "desktp"], 'Did you mean "desktop"?'),
        (["--targets", "local"], "there is none"),
        (["--dim", "nn=1"], 'Did you mean "n"?'),
        (["--set", "height=1"], "no selected model has a setting"),
        (["--batch-size", "0"], "1 or more"),
        (["--channel", "../x"], "cannot name a channel"),
        (["--jobs", "absent"], "no such job file"),
        (["--store", "gs://x"], "is not a store"),
        (["--wait", "soon"], "not a duration"),
        (["--require-check", "compare"], 'Did you mean "compared"?'),
        (["--address", "nowhere"], "no address of a Ray cluster"),
    ],
)
def test_a_wrong_option_is_explained(options, words, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    ran = farm_cli("plan" if "--address" in options else "submit", *options, "--json", code=2)
    assert words in ran.json["error"] and words in ran.err


def test_only_debug_shows_a_traceback():
    assert "Traceback" in farm_cli("models", "--debug", code=2).err


def test_a_model_in_two_files_is_an_error():
    job(CLEAN, "a.yaml")
    job("import farm\n\nfarm.register(farm.ModelConfig(name='m', onnx='m.onnx'))\n", "b.py")
    assert 'jobs/b.py:3: model "m" is already declared at jobs/a.yaml:2' in farm_cli("models", code=2).err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: " + "[" * 100 + "]" * 100, "nested deeper than the limit"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
            "aliases expanded",
        ),
        ("a: &a [*a]", "names no anchor"),
        ("#" * (17 << 20), "larger than the limit"),
    ],
    ids=["deep", "aliases", "cycle", "large"],
)
def test_limits(text, words):
    job(text)
    assert words in farm_cli("models", code=2).err


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-32"])
def test_an_ambiguous_encoding_is_refused(encoding):
    job(CLEAN.replace("../m.onnx", "\u043c.onnx").encode(encoding))
    assert "save it as UTF-8" in farm_cli("models", code=2).err


def test_a_long_chain_of_merges_is_not_deep():
    links = "".join(f"  m{n + 1}: &m{n + 1} {{<<: *m{n}, dims: {{n: {n + 1}}}}}\n" for n in range(100))
    job("models:\n  m0: &m0 {onnx: m.onnx, precision: fp16}\n" + links)
    last = farm.get_config("m100")
    assert (last.precision, last.dims) == (("fp16",), {"n": (100, 100, 100)})


def test_a_python_job_file_registers_and_looks_up():
    job(CLEAN, "a.yaml")
    job(
        "import farm\n"
        "base = farm.get_config('m', 'half')\n"
        "farm.register(base.model_copy(update={'name': 'copy'}))\n",
        "b.py",
    )
    config = farm.get_config("copy")
    assert (config.precision, config.onnx) == (("fp16",), str(Path("m.onnx").absolute()))
    with pytest.raises(ValidationError):
        config.onnx = "other"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("farm.ModelConfig(name='m', onnx='m', dim={})", 'Did you mean "dims"?'),
        ("farm.TargetConfig(name='t', version=10.10)", "as text"),
        ("farm.register(farm.TargetConfig(name='t').model_copy(update={'gpus': 'L4'}))", 'mean "gpu"?'),
        ("farm.register(farm.TargetConfig().model_copy(update={'name': '../t'}))", "cannot be a name"),
    ],
)
def test_a_mistake_in_a_python_job_file_has_its_line(code, words):
    job(f"import farm\n{code}\n", "job.py")
    message = farm_cli("models", code=2).err
    assert message.startswith("jobs/job.py:2: ") and words in message


def test_every_example_loads_and_fits_the_schema():
    schema = farm_cli("schema").json
    for path in (ROOT / "jobs").rglob("*.yaml"):
        assert load_registry(path.parent).models
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    jsonschema.validate(yaml.safe_load(CLEAN), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("precision", "precison")), schema)


def test_models_and_inspect():
    graphs.int64(Path("m.onnx"))
    job(CLEAN)
    first = farm_cli("models", "--json", "--batch-size", "3").json["models"][0]
    assert (first["model"], first["precision"], first["shapes"]["x"]["opt"]) == ("m", "fp16", [3, 4])
    found = farm_cli("inspect", "m.onnx", "--json").json
    assert (found["precision"], found["size"]) == ("fp32", Path("m.onnx").stat().st_size)
    ids = {"name": "ids", "dtype": "int64", "shape": ["n"], "shape_tensor": False, "numbered": []}
    assert found["inputs"] == [ids]
    assert "twice" in farm_cli("inspect", "m.onnx").out


def test_a_changed_copy_of_a_config_is_read_like_any_other():
    job(CLEAN, "a.yaml")
    changes = {"name": "copy", "precision": "half", "dims": {"n": 4}}
    job(f"import farm\nfarm.register(farm.get_config('m').model_copy(update={changes}))\n", "b.py")
    config = farm.get_config("copy")
    assert (config.precision, config.dims) == (("fp16",), {"n": (4, 4, 4)})
    assert config.shapes == farm.get_config("m").shapes


@pytest.mark.parametrize(
    ("options", "batch", "length"),
    [
        ({"batch_size": 4, "static_batch": True}, [4, 4, 4], [1, 128, 256]),
        ({"batch_size": 64, "static_shape": True}, [1, 64, 64], [128, 128, 128]),
    ],
)
def test_models_lists_dimensions_under_the_options(options, batch, length):
    farm.init()
    assert farm.models(**options)[0].dims == {"batch_size": batch, "sequence_length": length}


def test_without_a_job_file_the_advice_is_to_write_one():
    graphs.shape_tensor(Path("m.onnx"))
    assert "farm init" in farm_cli("plan", "--models", "m.onnx", code=2).err


@pytest.mark.parametrize(
    ("text", "said"), [("", "is empty"), ("\ufeff\r\n", "is empty"), ("```yaml\nmodels:\n```", "Markdown")]
)
def test_a_file_that_was_badly_copied_is_refused(text, said):
    Path("targets.yaml").write_text(text, encoding="utf-8")
    assert said in farm_cli("models", "--jobs", "targets.yaml", code=2).err


def test_a_path_that_the_locale_cannot_spell_is_named(monkeypatch):
    Path("job.yaml").write_text("models: {m: {onnx: caf\xe9.onnx}}", encoding="utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    said = farm_cli("models", "--jobs", "job.yaml", code=2, process=True).err
    assert "job.yaml:1" in said and "LC_ALL=C.UTF-8" in said
