"""The tutorial and the example workflow, run as they are written."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import farm
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually
from tests.support.jobs import model, write_jobs
from tests.support.toolchains import ROOT

WORKFLOW = ROOT / "examples" / "github-workflow.yml"
ENGINE = Path("engines/classifier/model.engine")


def run(line):
    program, *words = shlex.split(line, comments=True)
    if program == "python":
        return subprocess.check_output([sys.executable, *words], text=True)
    code = re.search(r"# exits with (\d)", line)
    ran = farm_cli(*words, code=int(code[1]) if code else 0, process=words[0] == "submit")
    return ran.out + ran.err


def assert_printed(shown, printed):
    rest = (" ".join(line.split()) for line in printed.splitlines())
    for line in filter(lambda line: line.strip(". "), shown.splitlines()):
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        assert any(re.fullmatch(pattern, each) for each in rest), f"{line}\nis not in\n{printed}"


def follow_prod():
    """Wait until the device has the engine that prod prefers, and return its training run."""
    best = min(farm.ls(channel="prod").engines, key=lambda entry: entry.rank)
    eventually(lambda: ENGINE.exists() and hash_file(ENGINE) == best.sha256, "the device to follow prod")
    return best.labels["run"]


def test_the_tutorial():
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    device, served, printed = None, [], ""
    with ExitStack() as stack:
        for kind, text in blocks:
            if kind == "python":
                Path("train.py").write_text(text)
            elif kind == "yaml":
                assert yaml.safe_load(text) == yaml.safe_load(Path("jobs/classifier.yaml").read_text())
            elif kind == "text":
                assert_printed(text, printed)
            elif "--watch" in text:
                device = stack.enter_context(subprocess.Popen([*FARM, *shlex.split(text)[1:]]))
                stack.callback(device.kill)
            else:
                printed = "".join(map(run, text.splitlines()))
            if device and [now := follow_prod()] != served[-1:]:
                served.append(now)
        device.send_signal(signal.SIGINT)
        assert device.wait(60) in (0, 130)
    assert served == ["41", "42", "41", "43"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_is_valid():
    subprocess.run(["actionlint", WORKFLOW], check=True)


def test_the_workflows_credentials_last_as_long_as_its_build():
    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["build"]
    (login,) = (step["with"] for step in job["steps"] if "aws-credentials" in step.get("uses", ""))
    assert login["role-duration-seconds"] >= 60 * job["timeout-minutes"]


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_workflows_scripts_release_and_roll_back(tmp_path):
    """All but the steps that install farm or that GitHub provides, with a folder for the bucket."""
    workflow = yaml.safe_load(WORKFLOW.read_text())
    farm.keygen("release")
    context = {
        "vars.FARM_PACKAGE": "",
        "vars.FARM_STORE": "bucket",
        "secrets.FARM_SIGN_KEY": Path("release").read_text().strip(),
        "inputs.reason": 'Recall "fell"; $(false)',
    }
    runner = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "summary",
        "GITHUB_RUN_ID": "7",
    }

    def run_job(name, commit=""):
        for step in workflow["jobs"][name]["steps"]:
            if "run" in step and step["name"] != "Install":
                variables = {
                    key: re.sub(r"\$\{\{ (\S+) }}", lambda found: context[found[1]], value)
                    for key, value in (workflow["env"] | step.get("env", {})).items()
                }
                environment = os.environ | runner | variables | {"GITHUB_SHA": commit}
                subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, check=True)

    for seed, commit in enumerate(("aaa", "bbb")):
        write_jobs({"m": model(graphs.matmul(Path("m.onnx"), seed), analyze=False)})
        run_job("build", commit)
        context["needs.build.outputs.step"] = Path("output").read_text().rpartition("step=")[2].strip()
        run_job("release")
    assert "commit=aaa -> commit=bbb" in Path("summary").read_text()
    run_job("rollback")
    prod = farm.ls(store="bucket", channel="prod", trust="release.pub")
    assert (prod.engines[0].labels, prod.message) == ({"commit": "aaa"}, context["inputs.reason"])
