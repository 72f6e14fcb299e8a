"""A Hugging Face hub on loopback that serves folders, for the real client library to talk to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|resolve)/[^/]+/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repo_id, kind, name = route.groups() if route else (None, None, None)
        folder = self.server.repos.get(repo_id)
        if folder is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if kind is None:
            return self.reply(200, json.dumps({"id": repo_id, "sha": COMMIT}).encode())
        if kind == "tree":
            files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
            listing = [
                {
                    "type": "file",
                    "path": str(path.relative_to(folder)),
                    "size": path.stat().st_size,
                    "oid": "0",
                }
                for path in files
            ]
            return self.reply(200, json.dumps(listing).encode())
        if repo_id in self.server.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        return self.send_file(name, (folder / name).read_bytes())

    do_HEAD = do_GET

    def send_file(self, name, data):
        if self.command == "GET":
            self.server.downloads.append(name)
        self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def mock_hub(repos, home, gated=()):
    """Yields the server. Its `environment` points a process at it, with an empty cache under `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.gated, server.downloads = repos, gated, []
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
