"""`farm init` on the folder of an export: its parts, its side files, and the sizes that its configs state."""

import shlex
from pathlib import Path

import boto3
import pytest
from onnx import TensorProto

import farm
from tests.support import exports, graphs
from tests.support.cli import farm_cli
from tests.support.exports import ints, node, noise, write_json
from tests.support.graphs import FLOAT, save, tensor
from tests.support.hub import REPO, hub_server
from tests.support.jobs import entries

PICTURES = ("batch_size", "num_channels", "height", "width")


@pytest.fixture
def hub(monkeypatch):
    with hub_server() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        yield server


def written(address):
    config = farm.get_config(farm.init(address).stem)
    assert farm.plan().ok
    return config


def folder_of(*names):
    for path in (Path("m", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        graphs.relu(path) if path.suffix == ".onnx" else path.write_text("{}")
    return Path("m")


def inside(addresses):
    return [Path(each).relative_to(Path("m").absolute()).as_posix() for each in addresses]


def test_an_export_becomes_one_model_that_builds_with_its_side_files():
    ran = farm_cli("init", exports.seq2seq(Path("t5")))
    assert not ran.err and "# Left out: decoder_model_merged.onnx" in Path("jobs/t5.yaml").read_text()
    lengths = {"batch_size": (1, 1, 4), "encoder_sequence_length": (1, 48, 48)}
    assert {name: part.dims for name, part in farm.get_config("t5").parts.items()} == {
        "encoder": lengths,
        "decoder": lengths | {"decoder_sequence_length": (1, 48, 48)},
        "decoder_with_past": lengths
        | {"decoder_sequence_length": (1, 1, 1), "past_decoder_sequence_length": (1, 47, 47)},
    }
    assert farm.build(precision="fp32").ok
    shipped = ("config.json", "tokenizer.json", "tokenizer_config.json")
    assert [tuple(file.name for file in entry.files) for entry in entries()] == [shipped] * 3


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (
            "model.onnx model_quantized.onnx model_fp16.onnx model_O2.onnx model_qint8_arm64.onnx",
            "model.onnx",
        ),
        ("onnx/model_q4f16.onnx onnx/model_fp16.onnx onnx/model_bnb4.onnx", "onnx/model_fp16.onnx"),
        ("det.onnx det.int8.onnx det_sim.onnx old/det.onnx", "det.onnx"),
        ("best.onnx last.onnx epoch10.onnx", "best.onnx"),
        ("2/model.onnx 10/model.onnx", "10/model.onnx"),
        ("model.onnx checkpoint-500/model.onnx", "model.onnx"),
        (
            "tiny-int8-encoder.onnx tiny-int8-decoder.onnx",
            {"tiny_encoder": "tiny-int8-encoder.onnx", "tiny_decoder": "tiny-int8-decoder.onnx"},
        ),
        (
            "opt-125m.onnx post_quant_conv.onnx",
            {"opt_125m": "opt-125m.onnx", "post_quant_conv": "post_quant_conv.onnx"},
        ),
        (
            "out/text_model.onnx out/vision_model.onnx out/vision_model_uint8.onnx",
            {"text": "out/text_model.onnx", "vision": "out/vision_model.onnx"},
        ),
        (
            "encoder_model.onnx decoder_model_merged.onnx decoder_model_merged_fp16.onnx",
            {"encoder": "encoder_model.onnx", "decoder": "decoder_model_merged.onnx"},
        ),
        (
            "clip.opt/model.onnx transformer.opt/fp8/model.onnx transformer.opt/bf16/model.onnx",
            {"clip": "clip.opt/model.onnx", "transformer": "transformer.opt/bf16/model.onnx"},
        ),
    ],
)
def test_each_part_gets_the_best_of_its_graphs(names, parts):
    config = written(folder_of(*names.split()))
    found = {name: inside([part.onnx])[0] for name, part in config.parts.items()}
    assert (found or inside([config.onnx])[0]) == parts


def test_no_weights_data_or_secrets_are_shipped():
    wanted = ["config.json", "labels.txt", "modules.json", "spiece.model", "1_Pooling"]
    unwanted = "model.safetensors model.safetensors.index.json onnx/model.onnx_data README.md .config.json "
    unwanted += "token.json train.json checkpoint-5/config.json checkpoint-5/model.bin data/labels.txt"
    folder = folder_of("onnx/model.onnx", "1_Pooling/config.json", *wanted[:-1], *unwanted.split())
    assert inside(written(folder).files) == wanted
    assert "token.json" in Path("jobs/m.yaml").read_text().partition("# Left out")[2]
    assert inside(farm.get_config(farm.init(folder / "onnx", name="n").stem).files) == wanted[:-1]


@pytest.mark.parametrize("digits", [40, 64])
def test_a_snapshot_in_the_hubs_cache_is_named_after_its_repository(digits):
    root = f"models--org--bert-tiny/snapshots/{'a' * digits}"
    folder = folder_of(*(f"{root}/{name}" for name in ("model.onnx", "tokenizer/vocab.json", "config.yaml")))
    config = written(folder / root)
    assert (config.name, inside(config.files)) == ("bert-tiny", [f"{root}/tokenizer"])
    assert "# Left out: config.yaml" in Path("jobs/bert-tiny.yaml").read_text()


def test_a_pipeline_has_a_folder_for_each_part_and_one_size_of_latents():
    folder = write_json(Path("m"), model_index={})
    text = tensor("input_ids", TensorProto.INT64, ["batch", "sequence"])
    embedded = tensor("y", FLOAT, ["batch", "sequence", 8])
    nodes = [node("Gather", "table input_ids", "y")]
    save(folder / "text_encoder_2/model.onnx", nodes, [text], [embedded], {"table": noise(9, 8)})
    write_json(folder / "tokenizer_2", tokenizer_config={"model_max_length": 77}, vocab={})
    vae = {"sample_size": 256, "latent_channels": 4, "block_out_channels": [8, 8, 8, 8]}
    for part, name, config in (
        ("unet", "sample", {"sample_size": 64}),
        ("vae_encoder", "sample", vae),
        ("vae_decoder", "latent_sample", vae),
    ):
        inputs = [tensor(name, FLOAT, ["batch", 4, "h", "w"])]
        inputs += [tensor("encoder_hidden_states", FLOAT, ["batch", "tokens", 8])] * (part == "unet")
        save(folder / part / "model.onnx", [node("Relu", name, "y")], inputs, [tensor("y", FLOAT, None)])
        write_json(folder / part, config=config)
    config = written(folder)
    assert inside(config.files) == ["model_index.json", "tokenizer_2"]
    assert inside(config.parts["unet"].files) == ["unet/config.json"]
    most = {name: [sizes[2] for sizes in part.dims.values()] for name, part in config.parts.items()}
    assert most == {
        "text_encoder_2": [4, 77],
        "unet": [4, 64, 64, 77],
        "vae_decoder": [4, 64, 64],
        "vae_encoder": [4, 512, 512],
    }


@pytest.mark.parametrize(
    ("preprocessor", "height", "width"),
    [
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, (128, 800, 1333), None),
        ({"size": 800, "max_size": 1333, "size_divisor": 32}, (128, 800, 1344), None),
        ({"size": {"height": 96, "width": 48}}, (96, 96, 96), (48, 48, 48)),
        ({"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224}, (224, 224, 224), None),
        ({"size": {"shortest_edge": 224}, "crop_pct": 0.875}, (224, 224, 224), None),
        ({"size": {"shortest_edge": 100}}, (100, 100, 200), None),
        ({"size": {"height": "tall", "width": -1}, "crop_size": [], "max_size": True}, (32, 224, 640), None),
    ],
)
@pytest.mark.parametrize("named", ["m", "m/model.onnx"])
def test_pictures_have_the_sizes_that_the_preprocessor_gives(preprocessor, height, width, named):
    graphs.relu(Path("m/model.onnx"), shape=PICTURES)
    write_json(Path("m"), preprocessor_config=preprocessor, config={"num_channels": 1})
    config = written(named)
    assert [config.dims[name] for name in PICTURES[1:]] == [(1, 1, 1), height, width or height]
    assert bool(config.files) == (named == "m")


@pytest.mark.parametrize(
    ("config", "most"),
    [({"max_position_embeddings": 514}, 512), ({"text_config": {"max_position_embeddings": 77}}, 77)],
)
def test_a_text_is_as_long_as_the_model_allows(config, most):
    graphs.relu(Path("m/model.onnx"), shape=("batch", "sequence"), dtype=TensorProto.INT32)
    assert written(write_json(Path("m"), config=config)).dims["sequence"][::2] == (1, most)


def test_a_cache_starts_empty_and_shares_the_positions_with_the_new_tokens():
    exports.decoder(Path("m/model.onnx"))
    dims = written(write_json(Path("m"), config={"n_positions": 1024})).dims
    assert (dims["past_sequence"], dims["sequence"]) == ((0, 128, 768), (1, 128, 256))


def test_a_decoder_takes_the_length_that_its_encoder_gives():
    """With the names of older exports of Whisper, in which one name means two lengths."""
    nodes = [node("MaxPool", "input_features", "half", kernel_shape=[2], strides=[2])]
    nodes += [node("Transpose", "half", "y", perm=[0, 2, 1])]
    features = tensor("input_features", FLOAT, ["batch", "feature_size", "encoder_sequence_length"])
    save("m/encoder_model.onnx", nodes, [features], [tensor("y", FLOAT, None)])
    hidden = tensor("encoder_hidden_states", FLOAT, ["batch", "encoder_sequence_length / 2", 80])
    save("m/decoder_model.onnx", [node("Relu", hidden.name, "y")], [hidden], [tensor("y", FLOAT, None)])
    parts = written(
        write_json(Path("m"), preprocessor_config={"feature_size": 80, "nb_max_frames": 3000})
    ).parts
    assert [sizes[0] for sizes in parts["encoder"].dims.values()] == [1, 80, 3000]
    assert parts["decoder"].dims["encoder_sequence_length / 2"] == (1500, 1500, 1500)


def test_it_says_when_a_graph_does_not_run_at_the_sizes_of_its_configs():
    ends = [tensor("x", FLOAT, [1, 3, "height", "width"])], [tensor("y", FLOAT, None)]
    save("m/model.onnx", [node("Reshape", "x flat", "y")], *ends, {"flat": ints(3 * 224 * 224)})
    said = farm_cli("init", write_json(Path("m"), config={"image_size": 100})).err
    assert "not those of the configs" in said and farm.get_config("m").dims["height"] == (224, 224, 224)


def test_odd_names_stay_text():
    folder = Path("a [1] #: '$(x)\"\u2028\xa0b")
    for name in ("\u56fe.onnx", "\u6587 #\n.onnx"):
        graphs.relu(folder / name)
    config = written(write_json(folder, **{"vocab [1]": {}}))
    assert len(config.parts) == 2 and config.files == (str(folder.absolute() / "vocab [1].json"),)


def test_a_repository_is_read_without_its_other_graphs_or_its_checkpoint(hub):
    hub.commit(folder_of("onnx/model.onnx", "onnx/model_int8.onnx", "config.json", "vocab.txt", "model.bin"))
    for name, address in enumerate((f"hf://{REPO}", f"hf://{REPO}/onnx/", f"https://huggingface.co/{REPO}")):
        config = farm.get_config(farm.init(address, name=str(name)).stem)
        assert config.onnx == f"hf://{REPO}/onnx/model.onnx"
        assert config.files == (f"hf://{REPO}/config.json", f"hf://{REPO}/vocab.txt")
    assert sorted(hub.downloads) == ["config.json", "onnx/model.onnx"]
    assert written(f"hf://{REPO}@main").name == "repo"
    page = farm.init(f"https://huggingface.co/{REPO}/tree/main/onnx", name="page")
    assert farm.get_config(page.stem).onnx == f"hf://{REPO}@main/onnx/model.onnx"
    assert "does not exist" in farm_cli("init", "hf://org/other", code=2).err
    assert "absent: has no .onnx file" in farm_cli("init", f"hf://{REPO}/absent/", code=2).err


def test_a_folder_on_s3_is_read_like_one_here_and_its_checkpoint_is_not_fetched(s3_url):
    bucket, prefix = s3_url.removeprefix("s3://").split("/")
    for path in folder_of("encoder.onnx", "decoder.onnx", "config.json", "model.safetensors").iterdir():
        boto3.client("s3").upload_file(str(path), bucket, f"{prefix}/t5/{path.name}")
    config = written(f"{s3_url}/t5")
    assert (list(config.parts), config.files) == (["decoder", "encoder"], (f"{s3_url}/t5/config.json",))
    said = farm_cli("init", f"{s3_url}/t5/model.safetensors", code=2).err
    assert "has a checkpoint" in said and "download" not in said


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
def test_a_checkpoint_on_the_hub_gets_its_export_command_and_no_download(hub, path):
    hub.commit(folder_of("config.json", "model.safetensors"))
    said = farm_cli("init", f"hf://{REPO}{path}", code=2).err
    assert f"optimum-cli export onnx --model {REPO} repo-onnx\n" in said and "farm init repo-onnx" in said
    assert not hub.downloads and not Path("jobs").exists()
    hub.commit(Path("m"), "v2")
    assert f"hf download {REPO} --revision v2" in farm_cli("init", f"hf://{REPO}@v2{path}", code=2).err


def test_a_checkpoint_in_a_folder_gets_its_task():
    folder = write_json(Path("it's $(mine)"), config={"architectures": ["T5ForConditionalGeneration"]})
    (folder / "model.safetensors").touch()
    (line,) = (each for each in farm_cli("init", folder, code=2).err.splitlines() if "--model" in each)
    assert shlex.split(line)[4:7] == [str(folder.absolute()), "--task", "text2text-generation-with-past"]


@pytest.mark.parametrize(
    ("names", "said"),
    [("notes.txt", "has no .onnx file"), ("best.pt", "torch.onnx.export"), ("a/b/c.onnx", "m/a/b")],
)
def test_a_folder_that_is_no_export_is_refused(names, said):
    assert said in farm_cli("init", folder_of(names), code=2).err


def test_a_broken_config_is_named_unless_the_graph_was_named_alone():
    (folder_of("model.onnx") / "config.json").write_text("{")
    assert "config.json: is not a JSON object" in farm_cli("init", "m", code=2).err
    assert written("m/model.onnx").dims
