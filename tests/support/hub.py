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
    takes one of `faults`: a status and its headers, or None to hang up. `digits` is the length of Git's ids.

    With `xet`, it is also the Xet storage of its files. Each of the next requests for their bytes takes one
    of `xet_faults`: a status to answer with a web page. A mirror's `xet` is "without tokens".
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.commits = {}, {}
        self.requests, self.downloads, self.faults = [], [], []
        self.token = self.status = None
        self.lfs, self.busy, self.digits = True, 0, 40
        self.xet, self.xet_faults = False, []
        self.spoil = lambda data: data

    def commit(self, folder, revision="main"):
        """Make a folder's files the content of a revision, and return the commit."""
        commit = f"{len(self.commits) + 1:0{self.digits}x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.revisions |= {revision: commit, commit: commit}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub = self.server
        if self.path.startswith("/xet/"):
            return self.serve_xet()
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
        git_hash = hashlib.sha1 if hub.digits == 40 else hashlib.sha256
        tag = (hashlib.sha256(data) if hub.lfs else git_hash(b"blob %d\0%b" % (len(data), data))).hexdigest()
        headers = {"X-Repo-Commit": commit, "X-Linked-ETag" if hub.lfs else "ETag": f'"{tag}"'}
        if hub.xet:
            headers |= {
                "X-Xet-Hash": tag,
                "X-Xet-Refresh-Route": f"{hub.endpoint}/xet/xet-read-token/{commit}",
            }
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

    def serve_xet(self):
        """As huggingface.co/docs/xet describes it. A file is one uncompressed chunk, named by its SHA-256."""
        hub, route = self.server, self.path.removeprefix("/xet/").partition("?")[0]
        kind, _, tag = route.rpartition("/")
        if kind == "xet-read-token" and hub.xet != "without tokens":
            access = {"X-Xet-Access-Token": "xet_secret", "X-Xet-Token-Expiration": 1 << 32}
            return self.answer(200, access | {"X-Xet-Cas-Url": f"{hub.endpoint}/xet"})
        if kind not in ("v1/reconstructions", "chunks"):
            return self.answer(404)
        files = (data for commit in hub.commits.values() for data in commit.values())
        data = next(data for data in files if hashlib.sha256(data).hexdigest() == tag)
        status, body = 206, (b"\0" + len(data).to_bytes(3, "little")) * 2 + data
        if kind != "chunks":
            if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
                return self.answer(416)
            chunk = {"range": {"start": 0, "end": 1}}
            link = f"{hub.endpoint}/xet/chunks/{tag}?signature=xet_secret"
            plan = {
                "offset_into_first_range": 0,
                "terms": [chunk | {"hash": tag, "unpacked_length": len(data)}],
                "fetch_info": {tag: [chunk | {"url": link, "url_range": {"start": 0, "end": len(body) - 1}}]},
            }
            status, body = 200, json.dumps(plan).encode()
        elif hub.xet_faults:
            status, body = hub.xet_faults.pop(0), b"<html>Blocked</html>"
        self.answer(status, size=len(body))
        return self.wfile.write(body)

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
