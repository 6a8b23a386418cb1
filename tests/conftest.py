"""Fixtures for every test. Tests talk to loopback and the model hub, and to nothing else."""

import os
import signal
import uuid

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    # Until a test starts a server, S3 is a closed port on this machine.
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="farm-tests",
    AWS_SECRET_ACCESS_KEY="farm-tests-secret",
    AWS_DEFAULT_REGION="us-east-1",
)
for name in (
    "FARM_STORE",
    "FARM_TRUST",
    "FARM_TOOLCHAINS",
    "AWS_PROFILE",
    "AWS_SESSION_TOKEN",
    "RAY_ADDRESS",
):
    os.environ.pop(name, None)
# A shell's background job ignores Ctrl-C, and so would the drivers that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

from farm.store.store import open_store  # noqa: E402
from farm.system.cuda import visible_gpus  # noqa: E402
from tests.support.s3 import s3_server  # noqa: E402


@pytest.hookimpl(tryfirst=True)  # before -m selects by these markers
def pytest_collection_modifyitems(items):
    has_gpu = bool(visible_gpus())
    for item in items:
        if "s3_endpoint" in item.fixturenames:
            item.add_marker(pytest.mark.s3)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3_url(s3_endpoint, monkeypatch):
    """The address of an empty store on a real S3 server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return f"s3://engines/{uuid.uuid4().hex}"


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "store")


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def any_store(request, tmp_path):
    return open_store(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path / "store")
