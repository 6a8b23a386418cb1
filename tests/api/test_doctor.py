"""farm doctor: each fault is named, with its remedy."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import farm
from tests.support.cli import farm_cli
from tests.support.s3 import free_port, proxy_for
from tests.support.toolchains import rtx_version


class Whoami(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer hf_good" else 401)
        self.end_headers()
        self.wfile.write(b'{"name": "ada"}')

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)


@pytest.fixture
def quick(monkeypatch):
    """Looking for toolchains and GPUs starts processes."""
    monkeypatch.setattr("farm.api.doctor.find_toolchains", lambda: ([], {}))
    monkeypatch.setattr("farm.api.doctor.find_gpus", list)


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Whoami) as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        yield proxy


def last_word(topic, *args, code):
    """The last finding on a topic, as one line."""
    findings = farm_cli("doctor", "--json", *args, code=code).json["findings"]
    return "{state}: {detail} => {remedy}".format(**[f for f in findings if f["topic"] == topic][-1])


def test_a_sound_machine_has_no_problem(hub):
    diagnosis = farm.doctor(api_key="hf_good")
    details = {finding.topic: finding.detail for finding in diagnosis.findings}
    assert diagnosis.ok
    assert details.keys() >= {"toolchains", "GPUs", "cluster", "store", "hub token"}
    assert any(rtx_version() in finding.detail for finding in diagnosis.findings)
    assert (details["store"], details["hub token"]) == ("conditional writes are honoured", "valid, for ada")
    assert all(finding.remedy for finding in diagnosis.findings if finding.state != "ok")


def test_a_broken_toolchain_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("FARM_TOOLCHAINS", str(tmp_path / "gone"))
    found = last_word("toolchains", code=1)
    assert found.startswith(f"problem: {tmp_path / 'gone'}")
    assert found.endswith("take it out of FARM_TOOLCHAINS.")


def test_a_mistyped_folder_is_named_and_not_made(quick, tmp_path):
    assert "typo/store does not exist" in farm_cli("doctor", "--store", "typo/store").out
    assert not (tmp_path / "typo").exists()


def test_a_store_that_cannot_be_reached(quick, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    found = last_word("store", "--store", "s3://engines/farm", code=1)
    assert found.startswith("problem: s3://engines/farm cannot be reached")
    assert "=> Check --store" in found


@pytest.mark.parametrize(
    ("refused", "status", "code", "state", "remedy"),
    [
        ("PUT", 403, 0, "note", "That is enough to pull"),
        ("GET", 403, 1, "problem", "Check --store, the credentials"),
        ("PUT", 503, 1, "problem", "Check --store"),
    ],
)
def test_missing_rights_are_told_from_a_failing_server(
    quick, proxy, s3_url, refused, status, code, state, remedy
):
    proxy.rule = lambda method, path, headers: status if method == refused else None
    found = last_word("store", "--store", s3_url, code=code)
    assert found.startswith(state)
    assert f"=> {remedy}" in found


def test_a_server_that_ignores_conditional_writes(quick, proxy, s3_url):
    assert last_word("store", "--store", s3_url, code=0).startswith("ok: conditional writes are honoured")
    proxy.rule = lambda method, path, headers: 200 if {"If-Match", "If-None-Match"} & {*headers} else None
    found = last_word("store", "--store", s3_url, code=1)
    assert found.startswith("problem: conditional writes are ignored")
    assert found.endswith("--single-writer.")


def test_a_refused_token_is_never_shown(quick, hub):
    ran = farm_cli("doctor", "--api-key", "hf_revoked", code=1)
    assert "the hub refuses it" in ran.out
    assert "hf auth login" in ran.out
    assert "hf_revoked" not in ran.out + ran.err


def test_a_hub_that_does_not_answer_is_not_blamed_on_the_token(quick):
    found = last_word("hub token", "--api-key", "hf_good", code=0)
    assert found == "note: the hub could not be asked about it => Check the network."


def test_a_cluster_that_does_not_answer(quick):
    address = f"127.0.0.1:{free_port()}"
    found = last_word("cluster", "--address", address, code=1)
    assert found.startswith(f"problem: No Ray cluster answers at {address}")
    assert "that the head node is up" in found
