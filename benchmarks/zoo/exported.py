"""Take pretrained models from Optimum's exporter to a device's folder, with no edit on the way.

    python -m benchmarks.zoo.exported FOLDER [NAME...] [--exporter PATH]

Each goes through `optimum-cli export onnx`, `farm init`, submit, promote and pull. An export that is
already in FOLDER is used again. It prints a Markdown table, and exits with 1 if any step fails.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from farm.util.text import format_size

SEQ2SEQ = ("encoder", "decoder", "decoder_with_past")
# Each checkpoint, its parts, and a side file without which no program could use it.
MODELS = {
    "t5-small": ("google-t5/t5-small", SEQ2SEQ, "tokenizer.json"),
    "whisper-tiny": ("openai/whisper-tiny", SEQ2SEQ, "preprocessor_config.json"),
    "detr-resnet-50": ("facebook/detr-resnet-50", (), "preprocessor_config.json"),
    "bert-base-NER": ("dslim/bert-base-NER", (), "tokenizer.json"),
    "SmolLM2-135M-Instruct": ("HuggingFaceTB/SmolLM2-135M-Instruct", (), "tokenizer.json"),
}


class Failed(Exception):
    pass


def run(*command, cwd=None) -> None:
    done = subprocess.run(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode:
        raise Failed(f"{' '.join(map(str, command))}\n{done.stdout}")


def export(exporter: str, checkpoint: str, folder: Path) -> None:
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    run(exporter, "export", "onnx", "--model", checkpoint, draft)
    draft.rename(folder)


def release(folder: Path, project: Path) -> list[str]:
    """The commands of docs/exporting.md, and the cells that tell of their result."""
    name, seconds = folder.name, []
    store = ("--store", project / "store")
    for command in (
        ("init", folder),
        ("submit", "--models", "all", *store),
        ("promote", "latest", "prod", *store),
        ("pull", name, "--channel", "prod", "--target", "desktop", "--out", "engines", *store),
    ):
        start = time.monotonic()
        run(sys.executable, "-m", "farm", *command, cwd=project)
        seconds.append(f"{time.monotonic() - start:.0f} s")
    pulled, (_, parts, side_file) = project / "engines" / name, MODELS[name]
    engines = [pulled / part / "model.engine" for part in parts or [""]]
    if lacking := [str(path) for path in (*engines, pulled / side_file) if not path.is_file()]:
        raise Failed(f"The pull did not write {', '.join(lacking)}")
    if (pulled / side_file).read_bytes() != (folder / side_file).read_bytes():
        raise Failed(f"The pull gave another {side_file} than the export has")
    return [str(len(engines)), format_size(sum(path.stat().st_size for path in engines)), *seconds[:2]]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.zoo.exported", description=__doc__.splitlines()[0]
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--exporter", default="optimum-cli", metavar="PATH")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Choose from: {', '.join(MODELS)}")
    print("| model | engines pulled | their size | init | submit |\n| --- | --- | --- | --- | --- |")
    failed = False
    for name in arguments.names or MODELS:
        folder = arguments.folder.absolute() / name
        try:
            if not folder.exists():
                export(arguments.exporter, MODELS[name][0], folder)
            with tempfile.TemporaryDirectory(dir=folder.parent) as project:
                cells = release(folder, Path(project))
        except Failed as error:
            print(error, file=sys.stderr)
            cells, failed = ["failed", "-", "-", "-"], True
        print(f"| {' | '.join((name, *cells))} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
