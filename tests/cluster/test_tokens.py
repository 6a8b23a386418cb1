"""Every cluster that we start has a token. `make test-py310` runs this on Ray 2.60, whose default is none."""

import re
from pathlib import Path

import pytest
import yaml

from farm.cluster.connection import joining_environment
from farm.cluster.jobs import JobServer
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.cluster import ray_cluster
from tests.support.deploy import web_server
from tests.support.jobs import model, statuses, write_jobs
from tests.support.toolchains import ROOT, set_all


def test_no_page_file_or_message_starts_ray_without_a_token():
    patterns = ["*.md", "cluster.yaml", "Dockerfile", "docs/*.md", "examples/*.*", "farm/**/*.py"]
    texts = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    before = [found for text in texts for found in re.findall(r"(\S*) ?ray start\s+--", text)]
    assert {word.lstrip("`") for word in before} == {"RAY_AUTH_MODE=token"}
    opening = [line for text in texts for line in text.splitlines() if "--dashboard-host" in line]
    assert opening and all("RAY_AUTH_MODE=token" in line or "{START_HEAD}" in line for line in opening)


def test_the_launcher_takes_the_cluster_file_and_sends_the_token():
    import ray

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    schema = yaml.safe_load(
        (Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text().expandtabs()
    )
    assert config.keys() <= schema["properties"].keys()
    assert config["file_mounts"]["~/.ray/auth_token"] == "~/.ray/auth_token"


@pytest.mark.parametrize(("asked", "mode"), [("", "token"), ("tokens", "token"), ("Disabled", "disabled")])
def test_only_disabled_turns_the_token_off(monkeypatch, asked, mode):
    monkeypatch.setenv("RAY_AUTH_MODE", asked)
    assert joining_environment()["RAY_AUTH_MODE"] == mode


@pytest.fixture
def job(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), analyze=False)})


@pytest.mark.slow
def test_a_node_uses_its_token_unasked_and_is_told_when_it_has_none(job, monkeypatch):
    with ray_cluster() as cluster:
        cluster.add("head", num_cpus=1)
        set_all(monkeypatch, cluster.settings | {"HOME": str(cluster.folder)})
        submit = ["submit", "--address", cluster.address, "--json"]
        assert statuses(farm_cli(*submit, process=True).json) == ["built"]
        monkeypatch.delenv("RAY_AUTH_TOKEN_PATH")
        assert "Put the cluster's token into" in farm_cli(*submit, "--rebuild", code=1, process=True).err


@pytest.mark.slow
def test_a_dashboard_with_no_token_gets_nothing_until_the_user_says_so(job, monkeypatch):
    pytest.importorskip("aiohttp_cors", reason="the dashboard needs ray[default]")
    with ray_cluster(auth_mode="disabled") as cluster:
        cluster.add("head", num_cpus=1, include_dashboard=True, dashboard_port=0)
        monkeypatch.setenv("HOME", str(cluster.folder))
        submit = ["submit", "--address", cluster.dashboard, "--json"]
        for more in ([], ["--detach"]):
            assert "RAY_AUTH_MODE=token ray start --head" in farm_cli(*submit, *more, code=2).err
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        farm_cli(*submit, "--detach")
        assert statuses(farm_cli("status", "--json").json) == ["built"]


def test_the_token_goes_to_the_dashboard_and_not_to_a_proxy(monkeypatch):
    Path("api").mkdir()
    Path("api/version").write_text('{"ray_version": "2.61.0"}')
    Path("api/authentication_mode").write_text('{"authentication_mode": "token"}')
    with web_server(Path.cwd()) as dashboard, web_server(Path.cwd()) as proxy:
        set_all(monkeypatch, {"RAY_AUTH_TOKEN": "x", "http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""})
        JobServer(dashboard.url)
    assert dashboard.requests and not proxy.requests
