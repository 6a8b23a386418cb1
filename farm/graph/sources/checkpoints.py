"""The command that turns a checkpoint into ONNX graphs."""

import re
import shlex

from farm.config.addresses import HUB_REPOSITORY, name_for
from farm.errors import BadInput
from farm.graph.sources.export_folder import ExportFolder

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")
_INSTALL = "pip install 'optimum-onnx[onnxruntime]==0.1.0'"
# Optimum learns a model's task from the hub. For a folder it has to be told, and the class's name tells.
_TASKS = {
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForCTC": "automatic-speech-recognition",
    "Model": "feature-extraction",
}


def no_graph(folder: ExportFolder) -> BadInput:
    """The error for a folder that has no graph. It reads no weights."""
    if not any(name.endswith(WEIGHTS) for name in folder.names):
        return BadInput(f"{folder.root}: has no .onnx file.\nName a graph, or the folder of an export.")
    cause = f"{folder.root}: has a checkpoint, but no ONNX graph."
    if not {"config.json", "model_index.json"} & {*folder.names} or folder.root.startswith("s3://"):
        return BadInput(f"{cause}\nExport it first, with torch.onnx.export or:  optimum-cli export onnx")
    name, commands, hub = name_for(f"{folder.root}/model.onnx"), [], HUB_REPOSITORY.match(folder.root)
    revision, inside = (hub and hub["revision"]) or "main", HUB_REPOSITORY.sub("", folder.root)
    if hub and revision == "main" and not inside:
        model = [hub["repo"]]
    else:
        model = [name + inside if hub else folder.root, "--task", _task(folder)]
        if hub:  # The exporter takes no revision and no subfolder.
            commands.append(["hf", "download", hub["repo"], "--revision", revision, "--local-dir", name])
    commands.append(["optimum-cli", "export", "onnx", "--model", *model, f"{name}-onnx"])
    lines = "".join(f"\n  {line}" for line in (_INSTALL, *map(shlex.join, commands)))
    return BadInput(
        f"{cause}\nExport it, in a virtual environment of its own:{lines}\n"
        f"Then:  farm init {name}-onnx --name {name}"
    )


def _task(folder: ExportFolder) -> str:
    if "model_index.json" in folder.names:
        return "text-to-image"
    classes = str(folder.read("config.json").get("architectures"))
    return next((task for ending, task in _TASKS.items() if re.search(rf"{ending}\b", classes)), "TASK")
