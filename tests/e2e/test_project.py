"""The project as a newcomer meets it: the wheel, the base install, and what the README and the docs say."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import farm
from farm.cli.main import COMMANDS
from farm.cluster.connection import RUNTIME_ENV
from farm.config.registry import load_registry
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, write_jobs
from tests.support.toolchains import ROOT, rtx_version

README = (ROOT / "README.md").read_text()
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def needed(requirements, extras, found):
    """The installed distributions that these requirements bring in."""
    for each in map(Requirement, requirements or ()):
        wanted = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and each.name.lower() not in found:
            found[each.name.lower()] = distribution = metadata.distribution(each.name)
            needed(distribution.requires, each.extras, found)
    return found


def install(folder, *extras):
    """An environment with the wheel and only what it declares, linked from this one to need no network."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    venv.create(folder / "venv", symlinks=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(site)
    (wheel,) = metadata.distributions(path=[str(site)])
    assert [point.value for point in wheel.entry_points] == ["farm.cli.main:main"]
    for distribution in needed(wheel.requires, extras, {}).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))

    def run(*arguments, code=0):
        command = [folder / "venv" / "bin" / "python", "-m", "farm", *arguments]
        environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == code and "Unexpected" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def write_device(path):
    """The example device, with the TensorRT-RTX that is installed here."""
    device = json.loads((ROOT / "examples" / "rtx-4090.json").read_text())
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(device | {"runtimes": {"tensorrt-rtx": rtx_version()}}))


def test_a_deploy_host_needs_only_the_base_install(tmp_path, s3_url):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build(store=s3_url)
    write_device(Path("device.json"))
    run = install(tmp_path / "base")
    assert not list(tmp_path.glob("base/venv/lib/*/site-packages/numpy"))
    assert "desktop" in run("ls", "--store", s3_url)
    assert "desktop" in run("coverage", "device.json", "--store", s3_url)
    run("pull", "m", "--device", "device.json", "--store", s3_url, "--out", "out")
    assert hash_file(Path("out/m/model.engine")) == entries(s3_url)[0].sha256
    assert "GPU" in run("device", code=2)
    assert "trt-farm[build]" in run("submit", code=2)
    assert "Deploy" in run("--help")


def test_the_readmes_commands_from_an_installed_wheel(tmp_path):
    run = install(tmp_path / "full", "build", "rtx")
    run("init")
    assert Path("jobs/minilm.yaml").read_text() == (ROOT / "jobs" / "minilm.yaml").read_text()
    recipe = subprocess.check_output(
        ["make", "--dry-run", "--no-print-directory", "run"], cwd=ROOT, text=True
    )
    printed = run(*recipe.splitlines()[-1].split()[1:])
    headings = re.search(r"MODEL .*", README)[0].split()
    assert headings in [line.split() for line in printed.splitlines()] and "2 built." in printed
    half, full = entries()
    assert 0.45 < half.size / full.size < 0.55
    assert len(full.source.revision) == 40 and full.built_for.cc == ("8.6", "8.9", "12.0")
    shutil.copytree(ROOT / "jobs" / "datacenter", "jobs/datacenter")
    write_device(Path("examples/rtx-4090.json"))
    for line in re.search(r"```sh\n(.*?)```", README, re.DOTALL)[1].splitlines():
        run(*shlex.split(line, comments=True)[1:])
    assert hash_file(Path("engines/minilm/model.engine")) == half.sha256
    assert "minilm" in Path("report.html").read_text()


def test_every_command_has_help_and_every_export_exists():
    for name in (name for names in COMMANDS.values() for name in names):
        assert {"--json", "--debug"} <= set(farm_cli(name, "--help").out.split())
    assert all(callable(getattr(farm, name)) for name in farm.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_job_files_load(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace("'", "") for heading in headings], (
                anchor
            )
    for kind, code in re.findall(r"```(yaml|python)\n(.*?)```", text, re.DOTALL):
        if code.startswith("models:") or "farm.register(" in code:
            file = Path("job.yaml" if kind == "yaml" else "job.py")
            file.write_text(code)
            assert load_registry(file).models


def test_the_manual_has_every_variable_that_a_user_can_set():
    source = "".join(path.read_text() for path in (ROOT / "farm").rglob("*.py"))
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("reference.md", "updates.md"))
    # The one that is left passes between two of the farm's own processes.
    assert set(re.findall(r'"(FARM_\w+)"', source)) - set(re.findall(r"FARM_\w+", manual)) == {RUNTIME_ENV}
