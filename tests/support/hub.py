"""A stand-in for the model hub on loopback, with the hub's own headers and redirects."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "org/repo"


class Hub(ThreadingHTTPServer):
    """Serves `REPO`. Setting `token` gates it, `status` fails every request, and `spoil` edits downloads.

    With `lfs`, files are tagged with their SHA-256 and served after a redirect, as large files are.
    `busy` is the number of downloads to turn away with "too many requests". Each of the next requests
    takes one of `faults`: a status and its headers, or None to hang up.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.commits = {}, {}
        self.requests, self.downloads, self.faults = [], [], []
        self.token = self.status = None
        self.lfs, self.busy = True, 0
        self.spoil = lambda data: data

    def commit(self, folder, revision="main"):
        """Make a folder's files the content of a revision, and return the commit."""
        commit = f"{len(self.commits) + 1:040x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.revisions |= {revision: commit, commit: commit}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub = self.server
        if listing := re.fullmatch(r"/api/models(/[^/]+/[^/?]+)(?:/revision/([^?]+))?(\?.*)?", self.path):
            self.path = f"{listing[1]}/list/{listing[2] or 'main'}/"
        if self.path.count("/") < 5:
            return self.answer(404)
        hub.requests.append(self.path)
        _, org, repo, route, revision, name = map(unquote, self.path.split("/", 5))
        if hub.faults:
            fault = hub.faults.pop(0)
            return fault and self.answer(*fault)
        if hub.status:
            return self.answer(hub.status)
        if f"{org}/{repo}" != REPO:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        given = self.headers.get("Authorization")
        if hub.token and given != f"Bearer {hub.token}":
            return self.answer(403 if given else 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": given})
        if (commit := hub.revisions.get(revision)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "list":
            files = [{"rfilename": name} for name in hub.commits[commit]]
            data = json.dumps({"id": REPO, "sha": commit, "siblings": files}).encode()
            self.answer(200, size=len(data))
            return self.wfile.write(data)
        if (data := hub.commits[commit].get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        tag = (hashlib.sha256 if hub.lfs else hashlib.sha1)(data).hexdigest()
        headers = {"X-Repo-Commit": commit, "X-Linked-ETag" if hub.lfs else "ETag": f'"{tag}"'}
        if hub.lfs and route == "resolve" and self.command == "GET":
            return self.answer(302, headers | {"Location": self.path.replace("/resolve/", "/cdn/", 1)})
        if self.command == "HEAD":
            return self.answer(200, headers, len(data))
        if hub.busy:
            hub.busy -= 1
            return self.answer(429)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        headers |= {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self.answer(206 if start else 200, headers, len(data) - start)
        hub.downloads.append(f"{name} from {start}" if start else name)
        self.wfile.write(hub.spoil(data[start:]))

    do_GET = do_HEAD = serve

    def answer(self, status, headers=None, size=0):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": size}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def hub_server():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
