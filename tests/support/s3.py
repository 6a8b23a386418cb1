"""A real S3 server on loopback, and a proxy in front of it that can misbehave."""

import base64
import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder):
    """Yield the endpoint of MinIO, or of moto where there is none, with the bucket `engines`."""
    port = free_port()
    if shutil.which("minio"):
        command = ["minio", "server", str(folder / "data"), "--address", f"127.0.0.1:{port}", "--quiet"]
        command += ["--certs-dir", str(folder / "certs")]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_KMS_SECRET_KEY": f"tests:{base64.b64encode(os.urandom(32)).decode()}",
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    endpoint = f"http://127.0.0.1:{port}"
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        client = boto3.client("s3", endpoint_url=endpoint, config=Config(retries={"total_max_attempts": 1}))
        for _ in range(600):
            try:
                client.create_bucket(Bucket="engines")
                break
            except (BotoCoreError, ClientError):
                time.sleep(0.1)
        else:
            raise RuntimeError((folder / "log").read_text())
        yield endpoint
    finally:
        server.kill()
        server.wait()


class Proxy(ThreadingHTTPServer):
    """Passes requests on and lists them. `rule(method, path, headers)` may edit the headers, and
    may return a status or (status, S3's error code) to answer with instead, or "lose" to pass the
    request on and lose the answer."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream = upstream.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.answered_bytes = [], []
        self.rule = lambda method, path, headers: None

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = dict(self.headers)
        self.server.requests.append((self.command, self.path))
        verdict = self.server.rule(self.command, self.path, headers)
        if isinstance(verdict, int):
            return self.answer(verdict, [("Content-Length", "0")], b"")
        if isinstance(verdict, tuple):
            error = b"" if self.command == "HEAD" else f"<Error><Code>{verdict[1]}</Code></Error>".encode()
            return self.answer(verdict[0], [("Content-Length", str(len(error)))], error)
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, headers)
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        if verdict == "lose":
            return self.answer(503, [("Content-Length", "0")], b"")
        kept = [(k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
        if reply.getheader("Content-Length") is None:
            kept.append(("Content-Length", str(len(data))))
        return self.answer(reply.status, kept, data)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def answer(self, status, headers, data):
        self.server.answered_bytes.append(len(data))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextmanager
def proxy_for(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
