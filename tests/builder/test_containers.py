"""A real TensorRT-RTX build in real Podman, with an image made of this machine's own files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

import farm
from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually, processes
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.toolchains import OLD_RTX, rtx_version, set_all, tool

pytestmark = pytest.mark.xdist_group("containers")
IMAGE = "localhost/trt-farm-test"
IN_IMAGE = {"t": {"runtime": "tensorrt-rtx", "cc": 8.9, "version": "1.6", "image": IMAGE}}
CONFIG = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""


def pack(archive):
    """Python, the older TensorRT-RTX, Polygraphy, NumPy and the system libraries that they load."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    site = Path(sysconfig.get_path("purelib"))
    packages = [*tool("old-rtx").iterdir(), *site.glob("numpy*"), *site.glob("polygraphy*")]
    binaries = [
        python,
        *library.glob("lib-dynload/*.so"),
        *(f for each in packages for f in each.rglob("*.so*")),
    ]
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout

    def lean(member):
        return None if Path(member.name).name in ("site-packages", "test", "tests", "__pycache__") else member

    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in set(map(os.path.normpath, [*re.findall(r"\s(/\S+) \(0x", needed), python, library])):
            if not path.startswith(sys.prefix):
                tar.add(path, filter=lean)
        for path in packages:
            tar.add(path, f"packages/{path.name}", filter=lean)
        link = tarfile.TarInfo("opt/bin/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    if not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs podman and runc")
    folder = tmp_path_factory.mktemp("podman")
    (folder / "containers.conf").write_text(CONFIG)
    command = ["podman", "--storage-driver", "vfs", "--root", str(folder / "root")]
    with pytest.MonkeyPatch.context() as patch:
        set_all(
            patch,
            {"CONTAINERS_CONF": str(folder / "containers.conf"), "FARM_CONTAINER_ENGINE": " ".join(command)},
        )
        pack(folder / "image.tar")
        changes = ["--change", "ENV PATH=/opt/bin", "--change", "ENV PYTHONPATH=/packages"]
        subprocess.run([*command, "import", "--quiet", *changes, folder / "image.tar", IMAGE], check=True)
        yield (
            lambda *words: (
                subprocess.run([*command, *words], capture_output=True, text=True, check=True).stdout
            )
        )
    shutil.rmtree(folder, ignore_errors=True)


def test_auto_takes_a_local_toolchain_where_one_fits_and_else_the_image(podman):
    graph = graphs.matmul(Path('odd, "name"/model.onnx'), sidecar="weights.bin")
    models = {"m": model(graph), "bad": model(graphs.unsupported(Path("bad.onnx")), targets=["t"])}
    write_jobs(models, {"t": IN_IMAGE["t"], "here": IN_IMAGE["t"] | {"version": "1"}})
    result = farm.build(use_local_images=True)
    assert statuses(result) == ["built", "built", "failed"]
    assert "the_odd_one" in result.builds[2].error
    assert {entry.target: entry.built_for.version for entry in entries()} == {
        "t": OLD_RTX,
        "here": rtx_version(),
    }
    assert f"in {IMAGE}" in farm_cli("logs", result.builds[0].log).out
    assert podman("ps", "--all", "--quiet") == ""
    assert statuses(farm.build("m", compilation_mode="python", rebuild=True)) == ["unschedulable", "built"]


def test_a_missing_image_fails_the_build(podman):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    assert "--image" in farm_cli("build", "--compilation-mode", "container", code=2).err
    (build,) = farm.build(
        compilation_mode="container", image="localhost/absent", use_local_images=True
    ).builds
    assert build.status == "failed" and "localhost/absent" in build.error


def test_secrets_stay_off_command_lines_and_a_killed_driver_leaves_no_container(podman, tmp_path):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, IN_IMAGE)
    Path("vars").write_text("MY_TOKEN=hunter2-hunter2\n")
    with subprocess.Popen([*FARM, "build", "--use-local-images", "--env-file-path", "vars"]) as driver:
        inside = ("MY_TOKEN", "hunter2-hunter2")
        (builder,) = eventually(lambda: processes("__main__.py serve", variable=inside), "the container")
        builder.suspend()
        assert not processes("hunter2-hunter2", under=driver.pid)
        driver.kill()
    eventually(lambda: podman("ps", "--all", "--quiet") == "", "the container to go")
    eventually(lambda: not list(tmp_path.glob("cache/work/*")), "the working folder to go")
    assert entries() == []
