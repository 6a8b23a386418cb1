"""Devices, entries and a web server for tests of pulling."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from farm.records import COMPARE_VERSION, Check, Entry, Manifest, Part, Range, SideFile, Tensor, WholeModel
from farm.store.channels import Move, move_channel
from farm.store.leases import writing
from farm.store.signing import Keys, load_keys, write_key_pair
from farm.util.hashing import hash_bytes
from tests.support.releases import make_entry

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICE = EXAMPLES / "rtx-4090.json"
CLASSIC_L4 = {"runtime": "tensorrt", "version": "10.16.1.11", "cuda": 13, "cc": ("8.9",), "gpu": "L4"}
L4 = {"gpu": "NVIDIA L4", "driver": "580.65", "cuda": 13, "runtimes": {"tensorrt": "10.16.1.11"}}


def classic(target="l4", *, fields=None, **built_for):
    """An entry with no blob behind it. Keywords override where it loads: an L4 with TensorRT 10.16."""
    values = {"model": "m", "precision": "fp16", "target": target, "size": 1} | (fields or {})
    return Entry(**values, sha256=hash_bytes(repr(values).encode()), built_for=CLASSIC_L4 | built_for)


def tensor(name, *shape, dtype="float32", **fields):
    return Tensor(name=name, dtype=dtype, source_dtype="float64", shape=shape, **fields)


def ranged(name, *axes):
    """A profile of one input. Each axis is (min, opt, max), (min, max) with the opt at max, or (size,)."""
    low, opt, high = zip(*((axis[0], axis[len(axis) // 2], axis[-1]) for axis in axes), strict=True)
    return {name: Range(min=low, opt=opt, max=high)}


def check(level="compared", cc="8.9", version="1.7.1.116", **fields):
    return Check(key="k", cc=cc, gpu="some GPU", version=version, level=level, rule=COMPARE_VERSION, **fields)


def side_file(store, name, data=b"cat\ndog\n", **fields):
    return SideFile(**store.put_bytes(data).to_json(), name=name, **fields)


def two_parts(store, data, **fields):
    """The entries of "t5", whose engines and tokenizer begin with `data`."""
    files = (side_file(store, "tokenizer.json", data),)
    whole = WholeModel(name="t5", part_names=("encoder", "decoder"), files=files, digest=hash_bytes(data))
    return [
        make_entry(store, data + m.encode(), model=m, whole=whole, files=files, **fields)
        for m in whole.models
    ]


def indexed(store, entry, data):
    """The entry with a chunk index, as a build publishes it."""
    Path("indexed").write_bytes(data)
    return entry.model_copy(update={"chunks": store.put_index(Path("indexed"))})


def signing_keys(monkeypatch):
    """Keys to publish with, which pulls trust from now on."""
    write_key_pair(Path("key"))
    monkeypatch.setenv("FARM_TRUST", "key.pub")
    return load_keys("key")


def in_parts(entry, data, size):
    """The entry as if the store cut its blobs into parts of `size`."""
    pieces = [(offset, data[offset : offset + size]) for offset in range(0, len(data), size)]
    parts = tuple(Part(offset=offset, size=len(piece), sha256=hash_bytes(piece)) for offset, piece in pieces)
    return entry.model_copy(update={"parts": parts})


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, self.server.root / urlsplit(self.path).path.lstrip("/")
        server.clients.add(self.client_address)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        start = int(span[1]) if span else 0
        server.requests.append((self.path, start, dict(self.headers)))
        verdict = server.rule(self.path, start) or (None if path.is_file() else 404)
        self.close_connection |= verdict in ("hang", "cut", "drip")
        if isinstance(verdict, int):
            return self.send_error(verdict)
        if isinstance(verdict, tuple):
            return self.answer(*verdict)
        if verdict == "hang":
            return server.closing.wait()
        data = verdict if isinstance(verdict, bytes) else path.read_bytes()
        if self.headers.get("If-None-Match") == (etag := f'"{hash_bytes(data)}"'):
            return self.answer(304, {})
        body = data[start : int(span[2]) + 1 if span and span[2] else None]
        self.send_response(206 if span else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body)))
        self.send_header(
            "Content-Type", "text/html" if body.startswith(b"<html") else "application/octet-stream"
        )
        self.end_headers()
        if verdict == "drip":
            for byte in body:
                if server.closing.wait(0.05):
                    return None
                self.wfile.write(bytes([byte]))
        elif self.command == "GET":
            self.wfile.write(body[: (len(body) + 1) // 2] if verdict == "cut" else body)

    do_HEAD = do_CONNECT = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


@contextmanager
def web_server(root, tls=None):
    """Serve a folder, also when asked as a proxy. `clients` has an item for each connection.

    `rule(path, offset)` may return a status, (status, headers, body), other bytes, "hang", "cut" (half), or
    "drip" (a byte at a time).
    """
    with _Server(("127.0.0.1", 0), _Files) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.root, server.requests, server.ranges = Path(root), [], True
        server.closing, server.clients = threading.Event(), set()
        server.rule = lambda path, offset: None
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def parts(store, version, names=("encoder", "decoder"), model="t5", data=None, **fields):
    """The entries of a model with a tokenizer, in which each engine reads like "encoder 1" unless given."""
    files = (side_file(store, "tokenizer/vocab.txt", f"vocab {version}".encode()),)
    whole = WholeModel(name=model, part_names=names, files=files, digest=hash_bytes(str(version).encode()))
    return [
        make_entry(
            store,
            (data or {}).get(name, f"{name} {version}".encode()),
            model=f"{model}.{name}",
            whole=whole,
            files=(*files, side_file(store, "own.txt", f"{name}'s {version}".encode())),
            **fields,
        )
        for name in names
    ]


def release_only(store, *entries, action="submit", keys=None):
    """Make a release of these entries and no others."""
    with writing(store) as lease:
        move = Move("latest", action, lambda _: Manifest().with_engines(entries))
        return move_channel(lease, move, keys or Keys())
