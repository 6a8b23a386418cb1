"""Both Dockerfiles, built by Podman with no registry, on an image and wheels made of this environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import farm
from tests.builder.test_containers import CONFIG
from tests.support import graphs
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.toolchains import ROOT, rtx_version, set_all

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("images")]
BASE = "localhost/python"


def with_dependencies(names):
    found, todo = {}, list(names)
    while todo:
        package = distribution(todo.pop())
        if package.name not in found:
            found[package.name] = package
            needs = map(Requirement, package.requires or ())
            todo += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def repack(package, folder):
    """An installed package as a wheel again."""
    tag = re.search(r"Tag: (\S+)", package.read_text("WHEEL").replace("py2-", "py3-"))[1]
    with zipfile.ZipFile(
        folder / f"{re.sub(r'[-.]', '_', package.name)}-{package.version}-{tag}.whl", "w"
    ) as wheel:
        for file in package.files:
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.locate().is_file():
                wheel.write(file.locate(), str(file))


def pack_base(archive, packages):
    """What the python images have: a shell, Python, pip, and the system libraries that wheels count on."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    libraries = [file.locate() for package in packages for file in package.files if ".so" in file.suffixes]
    binaries = ["/bin/sh", python, *library.glob("lib-dynload/*.so"), *libraries]
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout

    def lean(member):
        return (
            None
            if Path(member.name).name in ("site-packages", "test", "__pycache__")
            or member.name.endswith(".a")
            else member
        )

    Path("pip").write_text(
        f"#!{python}\nimport sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"
    )
    Path("pip").chmod(0o755)
    Path("empty").mkdir()
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in set(
            map(os.path.normpath, [*re.findall(r"\s(/\S+) \(0x", needed), "/bin/sh", python, library])
        ):
            if not path.startswith(sys.prefix):
                tar.add(path, filter=lean)
        tar.add(distribution("pip").locate_file("pip"), library / "site-packages" / "pip", filter=lean)
        tar.add("pip", "opt/bin/pip")
        tar.add("empty", "tmp")
        link = tarfile.TarInfo("opt/bin/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)
    return f"/opt/bin:/bin:{sys.base_prefix}/bin"


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    if os.geteuid() or not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs root, podman and runc")
    folder = tmp_path_factory.mktemp("images")
    (folder / "containers.conf").write_text(CONFIG)
    command = ["podman", "--storage-driver", "vfs", "--root", str(folder / "root")]

    def run(*words):
        done = subprocess.run([*command, *words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        set_all(
            patch,
            {"CONTAINERS_CONF": str(folder / "containers.conf"), "FARM_CONTAINER_ENGINE": " ".join(command)},
        )
        own = [need.name for need in map(Requirement, distribution("trt-farm").requires) if not need.marker]
        packages = with_dependencies([*own, "hatchling", "tensorrt-rtx", "polygraphy", "numpy"])
        Path("wheels").mkdir()
        for package in packages:
            repack(package, folder / "wheels")
        settings = {
            "PATH": pack_base("base.tar", packages),
            "HOME": "/root",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        settings |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "PIP_NO_COMPILE": "0"}
        run(
            "import",
            "--quiet",
            *(f"--change=ENV {name}={value}" for name, value in settings.items()),
            "base.tar",
            BASE,
        )
        run.build = [
            "build",
            "--pull=never",
            "--layers=false",
            "--http-proxy=false",
            f"--volume={folder}/wheels:/wheels",
        ]
        run.build += [
            f"--build-arg=PYTHON_IMAGE={BASE}",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
        ]
        yield run
    shutil.rmtree(folder, ignore_errors=True)


def test_one_image_builds_an_engine_and_the_other_has_it_inside(podman, s3_url):
    podman(*podman.build, "--network=none", "--build-arg=TENSORRT=tensorrt-rtx", "--tag=localhost/rtx", ROOT)
    write_jobs(
        {"minilm": model(graphs.relu(Path("m.onnx")), analyze=False)}, {"l4": {"runtime": "rtx", "gpu": "L4"}}
    )
    options = {"compilation_mode": "container", "image": "localhost/rtx", "use_local_images": True}
    assert statuses(farm.build(store=s3_url, channel="prod", **options)) == ["built"]
    (entry,) = entries(s3_url, "prod")
    assert entry.built_for.version == rtx_version()

    keys = [f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    Path("credentials").write_text(
        "\n".join(["[default]", f"endpoint_url = {os.environ['AWS_ENDPOINT_URL']}", *keys])
    )
    arguments = [
        f"--build-arg=SERVER_IMAGE={BASE}",
        f"--build-arg=FARM_STORE={s3_url}",
        f"--build-arg=MANIFEST={farm.ls(store=s3_url, channel='prod').manifest}",
        "--tag=localhost/server",
    ]
    arguments += ["--network=host", f"--secret=id=aws,src={Path('credentials').absolute()}"]
    podman(*podman.build, *arguments, "--file", ROOT / "examples" / "image.Dockerfile", ROOT)
    program = (
        "import hashlib; print(hashlib.sha256(open('/engines/minilm/model.engine', 'rb').read()).hexdigest())"
    )
    assert (
        podman("run", "--rm", "--network=none", "localhost/server", "python3", "-c", program)
        == f"{entry.sha256}\n"
    )
