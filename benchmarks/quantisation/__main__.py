"""Build ResNet-50 in int8, fp8 and fp16 for CC 8.9, and classify photos that no submit saw.

    python -m benchmarks.quantisation FOLDER

FOLDER has model.onnx from the zoo's export.py, and what photos.py wrote. The graph that TensorRT was given
runs on the CPU with true rounding. It prints a Markdown table, and exits with 1 if int8 misses a goal.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import farm
from benchmarks.zoo.__main__ import print_row
from farm.graph import lazy_weights
from farm.graph.accuracy.compare import row_changes
from farm.graph.accuracy.cpu import CpuGraph
from farm.graph.passes.mixed_precision import named_nodes
from farm.records import RTX

HEADINGS = (
    "precision",
    "engine",
    "of fp16",
    "layers quantised",
    "top class kept: photos",
    "crops",
    "largest error",
    "RMS error",
)
SIZE_GOAL = 0.7


def logits(graph: Path, photos: list[Path]) -> np.ndarray:
    """By photo, view and class. The first view is the whole photo."""
    model, weights = lazy_weights.load(graph)
    cpu = CpuGraph(named_nodes(model), weights, rounding=True)
    return np.stack([next(iter(cpu.run(dict(np.load(photo))).values())) for photo in photos])


def report(root: Path, folder: Path) -> bool:
    jobs, store, photos = folder / "job.yaml", folder / "store", sorted(root.glob("unseen/*.npz"))
    model = {
        "onnx": str(root / "model.onnx"),
        "precision": ["fp16", "int8", "fp8"],
        "calibration": str(root / "calibration"),
        "dims": {"batch": [1, 8, 32]},
    }
    jobs.write_text(
        json.dumps({"models": {"resnet": model}, "targets": {"ada": {"runtime": RTX, "cc": "8.9"}}})
    )
    builds = farm.build(jobs=jobs, store=store).builds
    graphs = {each.precision: each.path for each in farm.analyze(jobs=jobs, store=store, out=folder).analyses}
    expected, met = logits(root / "model.onnx", photos), False
    print_row(HEADINGS)
    print_row("---" for _ in HEADINGS)
    for build in builds:
        if build.error:
            print_row([build.precision, " ".join(build.error.split())])
            continue
        actual, found = logits(graphs[build.precision], photos), build.analysis.quantisation
        kept, share = actual.argmax(-1) == expected.argmax(-1), build.size / builds[0].size
        print_row(
            [
                build.precision,
                f"{build.size / 2**20:.1f} MiB",
                f"{share:.0%}",
                f"{found.layers} of {found.layers + len(found.unquantised)}" if found else "-",
                *(f"{views.sum()} of {views.size}" for views in (kept[:, 0], kept[:, 1:])),
                f"{np.abs(actual - expected).max() / np.abs(expected).max():.1%}",
                f"{row_changes(actual, expected)[1]:.1%}",
            ]
        )
        met |= build.precision == "int8" and kept[:, 0].all() and share < SIZE_GOAL
    return met


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "unseen").is_dir():
        sys.exit(__doc__)
    root = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(dir=root) as folder:
        sys.exit(int(not report(root, Path(folder))))
