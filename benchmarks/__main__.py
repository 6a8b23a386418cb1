"""`python -m benchmarks [NAME...]`: a Markdown table of ratios. What cannot run here is left out."""

import os
import shutil
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from farm.builder.toolchain import find_gpus
from farm.system.host import host_cpus

NEEDS = {
    "builds": None,
    "cached": None,
    "pull": None if shutil.which("minio") else "minio on the PATH",
    "delta": None if shutil.which("minio") else "minio on the PATH",
    "fleet": None if shutil.which("minio") else "minio on the PATH",
    "simulation": None,
    "scaling": None if host_cpus() >= 16 else "16 cores",
    "runtime": None if find_gpus() else "a GPU",
    "engines": None
    if find_gpus() and all(map(find_spec, ("torch", "timm", "transformers")))
    else "a GPU, torch, timm and transformers",
}

for name in sys.argv[1:]:
    if name not in NEEDS:
        sys.exit(f"There is no benchmark {name}. There are: {', '.join(NEEDS)}.")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# As in an installed package, each module is compiled once, and not by every process that imports it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
print(
    "| work | farm | against | its figure | ratio | goal |\n| --- | --- | --- | --- | --- | --- |", flush=True
)
for name in sys.argv[1:] or NEEDS:
    if NEEDS[name]:
        print(f"{name} needs {NEEDS[name]}.", file=sys.stderr)
        continue
    with tempfile.TemporaryDirectory() as folder:
        for row in import_module(f"benchmarks.{name}").run(Path(folder)):
            unit = row.get("unit", "s")
            ours, baseline = row[f"ours_{unit}"], row[f"baseline_{unit}"]
            ratio = baseline / ours
            cells = [row["work"], f"{ours:.4g} {unit}", row["baseline"], f"{baseline:.4g} {unit}"]
            goal = row.get("goal")
            verdict = f"{goal:.3g}x, {'met' if ratio >= goal else 'missed'}" if goal else ""
            cells += [f"{ratio:.2f}x", verdict]
            print(f"| {' | '.join(cells)} |", flush=True)
