"""A Hugging Face hub on loopback that serves folders, for the real client library to talk to.

As on the real one, weights are listed with their SHA-256 and other files with Git's SHA-1, and a request
for weights is redirected to a second server.
"""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|resolve)/([^/]+)/?(.*))?")
LARGE = (".safetensors", ".gguf")


@dataclass(frozen=True)
class Fault:
    """What goes wrong with one response that carries weights."""

    cut_after_bytes: int | None = None
    stall: bool = False
    """At the cut, keep the connection open until `Hub.release` is set, then send the rest."""
    status: int | None = None
    ignore_range: bool = False
    corrupt: bool = False
    html: bool = False


@dataclass(frozen=True)
class Transfer:
    name: str
    revision: str
    start: int


@dataclass
class Hub:
    repos: dict
    gated: tuple
    environment: dict = field(default_factory=dict)
    """Points a process at the hub, with an empty cache."""
    commit: str = "c" * 40
    info: dict = field(default_factory=dict)
    renamed: dict = field(default_factory=dict)
    """Paths to put in the listing, by the files' real names."""
    faults: list = field(default_factory=list)
    release: threading.Event = field(default_factory=threading.Event)
    transfers: list = field(default_factory=list)
    tokens: set = field(default_factory=set)
    """Pairs of "hub" or "storage" and the Authorization header that it got."""
    storage_url: str = ""

    @property
    def downloads(self):
        return [transfer.name for transfer in self.transfers]


def listed(name, data, masked):
    entry = {"type": "file", "path": name, "size": len(data)}
    if not name.endswith(LARGE):
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    digest = "*" * 64 if masked else hashlib.sha256(data).hexdigest()
    return entry | {"oid": "0" * 40, "lfs": {"oid": digest, "size": len(data), "pointerSize": 134}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.tokens.add((self.server.role, self.headers["Authorization"]))
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repo_id, kind, revision, name = route.groups() if route else (None,) * 4
        folder = hub.repos.get(repo_id)
        if folder is None:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        gated = repo_id in hub.gated
        if kind is None:
            info = {"id": repo_id, "sha": hub.commit, "gated": gated and "manual"} | hub.info
            return self.reply(200, json.dumps(info).encode())
        if kind == "tree":
            names = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
            files = [
                listed(hub.renamed.get(each, each), (folder / each).read_bytes(), gated) for each in names
            ]
            return self.reply(200, json.dumps(files).encode())
        if gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if name.endswith(LARGE) and self.server.role == "hub":
            return self.reply(302, headers={"Location": hub.storage_url + self.path})
        fault = hub.faults.pop(0) if hub.faults and name.endswith(LARGE) else Fault()
        return self.send_file(name, revision, (folder / name).read_bytes(), fault)

    def send_file(self, name, revision, data, fault):
        if fault.status:
            return self.reply(fault.status)
        if fault.html:
            return self.reply(200, b"<html>Sign in</html>", {"Content-Type": "text/html"})
        status, start, headers = 200, 0, {}
        if not fault.ignore_range and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            status, start, end = 206, int(asked[1]), int(asked[2])
            headers = {"Content-Range": f"bytes {start}-{end}/{len(data)}"}
            data = data[start : end + 1]
        self.server.hub.transfers.append(Transfer(name, revision, start))
        if fault.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.reply(status, data[: fault.cut_after_bytes], headers | {"Content-Length": len(data)})
        if fault.stall and self.server.hub.release.wait(60):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[fault.cut_after_bytes :])

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(hub, role):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, server.role = hub, role
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            hub.release.set()
            server.shutdown()


@contextlib.contextmanager
def mock_hub(repos, home, gated=()):
    """`home` also stands in for the user's home folder, so that their own models stay out of the test."""
    hub = Hub(repos, gated)
    with serving(hub, "hub") as url, serving(hub, "storage") as hub.storage_url:
        hub.environment = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_mock",
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "ollama"),
        }
        yield hub
