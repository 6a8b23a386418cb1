"""The zoo's own code, on a small graph: `make zoo` downloads too much for a test."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.graph.accuracy.support import special_token


def test_the_table_tells_how_an_engine_does_on_inputs_that_no_submit_saw(tmp_path):
    for name, token in (("found", 1), ("missed", 2500)):
        graph = special_token(tmp_path / name / "model.onnx", token)
        np.savez(graph.with_name("real.npz"), ids=np.array([[410, 77, 3021, 9, token, 0, 0, 0]]))
    command = [sys.executable, "-m", "benchmarks.zoo", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    rows = {line.split()[1]: line for line in done.stdout.splitlines() if line.startswith("|")}
    assert "| passes | 5 of 5 |" in rows["found"] and "has NaN" in rows["missed"]
    assert done.returncode == 1
