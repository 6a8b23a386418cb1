"""Starting from the cache, whatever stands between a device and its store."""

import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
from botocore.exceptions import UnauthorizedSSOTokenError

import farm
from farm.deploy.cache import lock_path, locked
from farm.errors import BadInput, StoreUnavailable
from farm.store.layout import channel_key
from farm.store.store import open_store
from farm.util.deadline import Deadline
from tests.support.deploy import DEVICE, web_server
from tests.support.releases import make_entry, publish
from tests.support.s3 import proxy_for

PAGE = b"<html><body>Please log in</body></html>"
pull = partial(farm.pull, "m", device=DEVICE)


@pytest.fixture(params=["http", "s3"])
def site(request, tmp_path, monkeypatch):
    """A store behind a plain web server, which also does for S3's reads. "old" is cached, "new" is not."""
    store = open_store(tmp_path / "www" / "engines")
    with web_server(tmp_path / "www") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.store = "s3://engines" if request.param == "s3" else f"{server.url}/engines"
        publish(store, make_entry(store, b"old"))
        pull(store=server.store)
        server.new = make_entry(store, b"new")
        manifest = publish(store, server.new).step.manifest
        server.keys = {"channel": "channels/", "manifest": manifest, "engine": server.new.sha256}
        yield server


def is_last_good(result):
    return result.stale and result.pulled[0].path.read_bytes() == b"old"


@pytest.mark.parametrize("at", ["channel", "manifest", "engine"])
def test_a_store_that_never_answers_is_given_up_at_the_deadline(site, at, caplog):
    site.rule = lambda path, offset: "hang" if site.keys[at] in path else None
    assert is_last_good(pull(store=site.store, deadline="0.3s")) and "no progress for 0.3 s" in caplog.text
    assert sum(site.keys[at] in path for path, *_ in site.requests) <= 2


def test_another_process_that_hangs_on_the_download_holds_nobody_up(site):
    with locked(lock_path(site.new.sha256)):
        assert is_last_good(pull(store=site.store, deadline=0.3))


def test_with_nothing_to_fall_back_on_a_slow_store_is_waited_for():
    overdue = threading.Event()
    deadline = Deadline(0.01, "late", lambda: bool(overdue.set()))
    assert deadline.call(lambda: overdue.wait() and "answer") == "answer"


@pytest.mark.parametrize("at", ["channel", "manifest", "engine"])
def test_a_web_page_is_an_outage(site, at, caplog):
    site.rule = lambda path, offset: PAGE if site.keys[at] in path else None
    assert is_last_good(pull(store=site.store)) and "gave a web page" in caplog.text


@pytest.mark.parametrize("site", ["s3"], indirect=True)
@pytest.mark.parametrize("status", [403, 404])
def test_a_gateways_error_page_is_no_answer_of_s3(site, status):
    site.rule = lambda path, offset: status
    assert is_last_good(pull(store=site.store))


def test_a_wrong_clock_is_an_outage_and_an_expired_login_is_not(s3_url, s3_endpoint, monkeypatch, caplog):
    store = open_store(s3_url)
    publish(store, make_entry(store, b"old"))
    pull(store=store)
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        if shutil.which("minio"):
            proxy.rule = lambda method, path, headers: headers.update({"X-Amz-Date": "20010101T000000Z"})
        else:  # moto does not look at a request's date
            proxy.rule = lambda *request: (403, "RequestTimeTooSkewed")
        assert is_last_good(pull(store=s3_url)) and "clock" in caplog.text
        proxy.rule = lambda *request: (400, "ExpiredToken")
        with pytest.raises(BadInput, match="expired"):
            pull(store=s3_url)

    def log_out(**_):
        raise UnauthorizedSSOTokenError

    store.backend.client.meta.events.register("before-sign.s3", log_out)
    with pytest.raises(BadInput, match="aws sso login"):
        pull(store=store)


def test_a_page_with_no_cache_behind_it_is_named(store):
    publish(store, make_entry(store))
    Path(store.url, channel_key("latest")).write_bytes(b"\xef\xbb\xbf\n<!DOCTYPE html>")
    with web_server(store.url) as web, pytest.raises(StoreUnavailable, match="gave a web page"):
        pull(store=web.url)
