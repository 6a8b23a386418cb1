"""Links that are slow but alive. Time passes here only when a test says so."""

import io
import itertools
import socket
import threading
from types import SimpleNamespace

import pytest

from farm.errors import StoreUnavailable
from farm.store.backends import base
from farm.store.backends.http import HttpBackend
from farm.store.store import open_store
from farm.util.hashing import CHUNK
from tests.deploy.test_delta import NEW, OLD, pull, release
from tests.support.deploy import web_server


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_every_byte_shows_on_a_link_that_was_fast(kind, monkeypatch):
    fast, slow, seen = 4 * CHUNK, 3, threading.Semaphore(0)
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=itertools.count().__next__))

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(CHUNK)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (fast + slow) + bytes(fast))
            for _ in range(slow):
                seen.acquire()
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, sizes = f"http://127.0.0.1:{listener.getsockname()[1]}", []
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        threading.Thread(target=serve, daemon=True).start()
        for chunk in open_store("s3://engines" if kind == "s3" else url).backend.stream("blob"):
            sizes.append(len(chunk))
            if sum(sizes) >= fast:
                seen.release()
    assert sizes[-slow:] == [1] * slow and sum(sizes) == fast + slow


def test_a_fast_link_gives_large_chunks(monkeypatch):
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=lambda: 0))
    assert [len(chunk) for chunk in base.read_chunks(io.BytesIO(OLD).read1)] == [CHUNK, CHUNK]
    records = io.BytesIO(OLD)  # TLS gives 16 KiB at a time
    chunks = list(base.read_chunks(lambda most: records.read(min(most, 16 << 10)), CHUNK + 5))
    assert b"".join(chunks) == OLD[: CHUNK + 5] and len(chunks) == 5


def test_what_has_arrived_is_taken_in_one_read():
    near, far = socket.socketpair()
    with near, far:
        response = SimpleNamespace(
            read=near.recv, read1=lambda most: near.recv(1), fileno=near.fileno, isclosed=bool
        )
        far.sendall(bytes(80_000))
        assert [len(base.buffered_read1(response, "https://store")(CHUNK)) for _ in range(2)] == [40_000, 1]


def test_a_body_that_ends_early_is_an_outage_on_s3(tmp_path, monkeypatch):
    (tmp_path / "engines").mkdir()
    (tmp_path / "engines" / "blob").write_bytes(b"12345678")
    with web_server(tmp_path) as web:
        monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
        web.rule = lambda path, offset: "cut"
        chunks = []
        with pytest.raises(StoreUnavailable):
            chunks.extend(open_store("s3://engines").backend.stream("blob"))
    assert b"".join(chunks) == b"1234"


@pytest.mark.parametrize("index", ["slow", "hangs"])
def test_the_index_never_keeps_a_device_from_updating(store, index, monkeypatch):
    read = HttpBackend.read

    def read_whole(self, key, known=None):
        assert entry.chunks.sha256 not in key, "one read of the whole index shows no progress"
        return read(self, key, known)

    with web_server(store.url) as web:
        release(store, OLD)
        pull(store=web.url)
        entry = release(store, NEW)
        web.rule = lambda path, offset: "hang" if index == "hangs" and entry.chunks.sha256 in path else None
        monkeypatch.setattr(HttpBackend, "read", read_whole)
        [new] = pull(store=web.url, deadline=2).pulled
    assert new.path.read_bytes() == NEW and bool(new.reused_bytes) == (index == "slow")
