"""Build pretrained models in int8 and fp16 for CC 8.9 with no settings, and try them on unseen inputs.

    python -m benchmarks.quantisation FOLDER [NAME...]

FOLDER has what the zoo's export.py and data.py wrote. The graph that TensorRT was given runs on the CPU with
true rounding. It prints a Markdown table, and exits with 1 if a goal is missed.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import farm
from benchmarks.zoo.__main__ import print_row
from farm.graph import lazy_weights
from farm.graph.accuracy.boxes import matched_boxes
from farm.graph.accuracy.compare import rms_share
from farm.graph.accuracy.cpu import CpuGraph
from farm.graph.accuracy.data_files import DataFile
from farm.graph.inspect import read_summary
from farm.graph.passes.mixed_precision import named_nodes
from farm.records import RTX

HEADINGS = ("model", "of fp16's size", "layers quantised", "answers kept", "RMS error", "goal")
DIMS = {
    "resnet-50": {"batch": [1, 8, 32]},
    "distilbert": {"batch": [1, 8, 32], "sequence": [1, 32, 64]},
    "faces": {"batch": [1, 1, 4], "height": 320, "width": 320},
}
# Each is of the size, the share of layers and the share of answers.
GOALS = {
    "resnet-50": lambda size, layers, kept: size < 0.7,
    "distilbert": lambda size, layers, kept: layers >= 1 / 3 and kept >= 0.985,
    "faces": lambda size, layers, kept: kept >= 0.9,
}


def outputs(graph: Path, folder: Path) -> np.ndarray:
    model, weights = lazy_weights.load(graph)
    cpu, info = CpuGraph(named_nodes(model), weights, rounding=True), read_summary(graph, str(graph)).info
    batches = (
        batch for file in sorted(folder.glob("*.npz")) for batch in DataFile(info, file).batches(1, 16)
    )
    return np.concatenate([next(iter(cpu.run(batch.inputs).values())) for batch in batches])


def report(root: Path, folder: Path) -> bool:
    name, jobs, store = root.name, folder / "job.yaml", folder / "store"
    model = {"onnx": str(root / "model.onnx"), "calibration": str(root / "calibration"), "dims": DIMS[name]}
    models = {name: model | {"precision": ["int8", "fp16"]}}
    jobs.write_text(json.dumps({"models": models, "targets": {"ada": {"runtime": RTX, "cc": "8.9"}}}))
    int8, fp16 = farm.build(jobs=jobs, store=store).builds
    if error := int8.error or fp16.error:
        print_row([name, " ".join(error.split())])
        return False
    (analysed,) = farm.analyze(jobs=jobs, store=store, precision="int8", out=folder).analyses
    actual, expected = (outputs(graph, root / "unseen") for graph in (analysed.path, root / "model.onnx"))
    if name == "faces":
        kept, count = matched_boxes({"y": actual}, {"y": expected})
    else:
        kept, count = (actual.argmax(-1) == expected.argmax(-1)).sum(), len(expected)
    found, size = int8.analysis.quantisation, int8.size / fp16.size
    layers = found.layers + len(found.unquantised)
    met = GOALS[name](size, found.layers / layers, kept / count)
    cells = [f"{size:.0%}", f"{found.layers} of {layers}", f"{kept} of {count} ({kept / count:.1%})"]
    print_row([name, *cells, f"{rms_share(actual, expected):.1%}", "met" if met else "missed"])
    return met


def main(root: Path, names: list[str]) -> int:
    print_row(HEADINGS)
    print_row("---" for _ in HEADINGS)
    met = True
    for name in names:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            met &= report(root / name, Path(folder))
    return int(not met)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1], "faces").is_dir() or not DIMS.keys() >= {*sys.argv[2:]}:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:] or list(DIMS)))
