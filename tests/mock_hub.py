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
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")
LARGE = (".safetensors", ".gguf")
INDEX = "model.safetensors.index.json"
PAGE_FILES = 10


@dataclass(frozen=True)
class Fault:
    """What goes wrong with one response that carries weights, or with one listing."""

    name: str | None = None
    """The file that it waits for. Without a name it hits whichever weights are asked for next."""
    cut_after_bytes: int | None = None
    stall: bool = False
    """At the cut, keep the connection open until `Hub.release` is set, then send the rest."""
    status: int | None = None
    headers: dict = field(default_factory=dict)
    """Sent with `status`."""
    role: str = "storage"
    """Who answers with `status`: "hub" before the redirect, "storage" after it, or a listing's "info" or
    "tree"."""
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
    """That of main, in every repository that `revisions` does not name."""
    revisions: dict = field(default_factory=dict)
    """Pairs of a commit and its folder, by pairs of a repository and a branch or tag."""
    info: dict = field(default_factory=dict)
    renamed: dict = field(default_factory=dict)
    """Paths to put in the listing, by the files' real names."""
    faults: list = field(default_factory=list)
    release: threading.Event = field(default_factory=threading.Event)
    transfers: list = field(default_factory=list)
    tokens: set = field(default_factory=set)
    """Pairs of "hub" or "storage" and the Authorization header that it got."""
    storage_url: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def downloads(self):
        return [transfer.name for transfer in self.transfers]

    def add_listing(self, repo_id, listing_path, model, folder):
        """Serves the small model in `model` under a real repository's file names and commit.

        The repository is written to `folder`. What the listing lacks, such as generation_config.json, is
        left out.
        """
        listing = json.loads(listing_path.read_text())
        write_as_listed(model, listing["files"], folder)
        self.repos[repo_id] = folder
        self.revisions[repo_id, "main"] = listing["revision"], folder

    def resolve(self, repo_id, revision):
        """Returns the commit and the folder of a branch, a tag or a commit, or None."""
        named = {"main": (self.commit, self.repos[repo_id])}
        named |= {name: found for (repo, name), found in self.revisions.items() if repo == repo_id}
        by_commit = (found for found in named.values() if found[0].startswith(revision))
        return named.get(revision) or next(by_commit, None)

    def take_fault(self, role, name=None):
        with self.lock:
            for fault in self.faults:
                if fault.role == role and fault.name in (None, name):
                    self.faults.remove(fault)
                    return fault
        return Fault()


def write_as_listed(model, names, folder):
    from safetensors.torch import load_file, save_file

    folder.mkdir(parents=True)
    for name in names:
        source = model / name
        (folder / name).write_bytes(source.read_bytes() if source.exists() else b"{}")
    if (model / "chat_template.jinja").exists() and "chat_template.jinja" not in names:
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = (model / "chat_template.jinja").read_text()
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tensors = {key: each for path in model.glob("*.safetensors") for key, each in load_file(path).items()}
    shards = sorted(name for name in names if name.endswith(".safetensors"))
    weight_map = {
        key: shards[place * len(shards) // len(tensors)] for place, key in enumerate(sorted(tensors))
    }
    for shard in shards:
        share = {key: tensors[key] for key in tensors if weight_map[key] == shard}
        save_file(share, folder / shard, {"format": "mlx"})
    if INDEX in names:
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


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
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        repo_id, kind, revision, name = map(unquote, route.groups("") if route else ("",) * 4)
        if repo_id not in hub.repos:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (found := hub.resolve(repo_id, revision or "main")) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        (commit, folder), gated = found, repo_id in hub.gated
        role = {"tree": "tree", "resolve": self.server.role}.get(kind, "info")
        fault = hub.take_fault(role, name) if kind != "resolve" or name.endswith(LARGE) else Fault()
        if fault.status:
            return self.reply(fault.status, headers=fault.headers)
        if role == "info":
            info = {"id": repo_id, "sha": commit, "gated": gated and "manual"} | hub.info
            return self.reply(200, json.dumps(info).encode())
        if role == "tree":
            return self.send_tree(folder, gated)
        if gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if name.endswith(LARGE) and role == "hub":
            return self.reply(302, headers={"Location": hub.storage_url + self.path})
        return self.send_file(name, revision, (folder / name).read_bytes(), fault)

    def send_tree(self, folder, gated):
        hub, address = self.server.hub, urlsplit(self.path)
        names = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
        start = int(parse_qs(address.query).get("cursor", [0])[0])
        end = start + PAGE_FILES
        files = [listed(hub.renamed.get(n, n), (folder / n).read_bytes(), gated) for n in names[start:end]]
        link = f'<http://{self.headers["Host"]}{address.path}?cursor={end}>; rel="next"'
        self.reply(200, json.dumps(files).encode(), {"Link": link} if end < len(names) else {})

    def send_file(self, name, revision, data, fault):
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
            "no_proxy": "127.0.0.1",
        }
        yield hub
