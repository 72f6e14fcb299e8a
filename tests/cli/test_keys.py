"""API keys: how a server gets them, and to whom a client sends one."""

import contextlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import pytest

from mlxserve.cli import keys, main, serve
from mlxserve.cli.bench.client import Endpoint, Stream
from mlxserve.cli.chat.app import run_chat
from mlxserve.cli.serve import serve_lineup
from mlxserve.core.errors import UserError
from mlxserve.server.access import is_this_machine

RANDOM_KEY = "Zm9v/YmFyMTIzNA=="


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch, tmp_path):
    for name in [*keys.KEY_VARIABLES, *(name for name in os.environ if name.lower().endswith("_proxy"))]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line up to the start of its server. Returns the keys and models, or else the error."""
    started = []

    def start(lineup, with_chat):
        started.append((lineup.flags.api_key, [choice.model for choice in lineup.models]))
        return 0

    def run(line):
        monkeypatch.setattr("sys.argv", ["mlxserve", *line.split()])
        with pytest.raises(SystemExit):
            main.main()
        return started.pop() if started else capsys.readouterr().err

    monkeypatch.setattr(serve, "serve_lineup", start)
    monkeypatch.setattr(main.gc, "freeze", lambda: None)
    return run


@pytest.mark.parametrize(
    ("line", "given", "models"),
    [
        ("serve m --api-key a --api-key b", ["a", "b"], ["m"]),
        ("serve m --api-key a b --port 1", ["a", "b"], ["m"]),
        (f"serve m --api-key=a {RANDOM_KEY}", ["a", RANDOM_KEY], ["m"]),
        ("run --api-key a --api-key b", ["a", "b"], []),
        ("run --api-key a KoboldAI/LLaMA2Tiefighter", ["a"], ["KoboldAI/LLaMA2Tiefighter"]),
        ("serve --api-key a b qwen3:4b", ["a", "b"], ["qwen3:4b"]),
        ("serve --api-key a maker/one two", ["a"], ["maker/one", "two"]),
        ("serve --api-key a folder", ["a"], ["folder"]),
        ("serve --api-key a -- m", ["a"], ["m"]),
        ("serve m --api-key -a,b", ["-a,b"], ["m"]),
    ],
)
def test_keys_on_a_command_line(command, tmp_path, line, given, models):
    (tmp_path / "folder").mkdir()
    assert command(line) == (given, models)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve --api-key a4242 b4242", "a key or a MODEL"),
        ("run --api-key a4242 qwen2.5:4242b", "a key or a MODEL"),
        ("serve m --api-key a live/k3y-4242", "a key or a MODEL"),
        ("service install --api-key qwen3:8b --host 0.0.0.0", "no key after it"),
        ("serve m --api-key a4242 é4242", "ASCII"),
        ("serve m --api-key --host 0.0.0.0", "no key after it"),
        ("chat --api-key a4242 --api-key b4242", "one key"),
        ("bench m --api-key a4242 b4242", "one key"),
        ("plan m --api-key a4242 b4242", "No such option"),
        ("serve m --api_keys=a4242", "No such option"),
    ],
)
def test_no_error_quotes_a_key(command, line, words):
    said = command(line)
    assert (words in said, "4242" in said) == (True, False)


def test_vllms_variable_applies_where_nothing_else_gives_a_key(command, tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text('api-key = ["c", "d"]')
    monkeypatch.setenv("VLLM_API_KEY", "v")
    lines = ("serve m", "serve m --config a.toml", "serve m --api-key f")
    assert [command(line)[0] for line in lines] == [["v"], ["c", "d"], ["f"]]
    monkeypatch.setenv("MLXSERVE_API_KEY", "open sesame, please")
    assert command("serve m --config a.toml")[0] == ["open sesame, please"]


@pytest.mark.parametrize("name", keys.KEY_VARIABLES)
@pytest.mark.parametrize("value", ["", " ", "[]"])
def test_an_empty_variable_opens_no_server(command, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(serve, "serve_lineup", serve_lineup)
    monkeypatch.setattr(serve.logs, "log_to_terminal", lambda: None)
    monkeypatch.setattr(serve, "raise_open_file_limit", lambda: pytest.fail("The server starts."))
    said = command("serve m")
    assert (name in said, "empty" in said) == (True, True)


@pytest.mark.parametrize("given", [["a"], ["a b", "c,d"], ['["a"]'], ["123"]])
def test_any_keys_reach_a_child(given):
    assert keys.keys_in_environment(keys.as_variables(given)) == given


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        site.heard.append(self.headers["Authorization"])
        is_refused = self.command in site.guarded and self.headers["Authorization"] != "Bearer right"
        self.send_response(site.refusal if is_refused else 200)
        self.send_header("Location", site.location)
        self.end_headers()
        choice = {"delta": {"content": "Hi"}, "finish_reason": "stop"}
        stream = f"data: {json.dumps({'choices': [choice]})}\n\n"
        self.wfile.write(('{"data": [{"id": "m"}]}' if self.command == "GET" else stream).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def site(guarded=(), refusal=401, location=""):
    """An endpoint on loopback that notes the Authorization header of each request."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.guarded, server.refusal, server.location, server.heard = guarded, refusal, location, []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(params=["chat", "bench"])
def client(request, monkeypatch, tmp_path):
    """Lists the models and asks for one answer, with a key exported."""

    def chat(url, key=None):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hi")))
        run_chat(url, None, tmp_path, key)

    def bench(url, key=None):
        endpoint = Endpoint(url, key, 30)
        endpoint.get("models")
        with Stream(endpoint, "completions", {}) as stream:
            stream.wait()

    monkeypatch.setenv("MLXSERVE_API_KEY", "right")
    return {"chat": chat, "bench": bench}[request.param]


@pytest.fixture
def elsewhere(monkeypatch):
    """Makes the clients take the test's endpoints for other machines."""
    monkeypatch.setattr(keys, "is_this_machine", lambda host: False)


@pytest.mark.parametrize(
    ("guarded", "typed", "heard"),
    [
        ((), None, [None, None]),
        (("GET", "POST"), None, [None, "Bearer right", "Bearer right"]),
        (("POST",), None, [None, None, "Bearer right"]),
        ((), "typed", ["Bearer typed"] * 2),
    ],
)
def test_another_host_gets_an_exported_key_only_once_it_asks(client, elsewhere, guarded, typed, heard):
    with site(guarded) as other:
        client(other.url, typed)
    assert other.heard == heard


def test_a_wrong_key_is_tried_once(client, elsewhere, monkeypatch):
    monkeypatch.setenv("MLXSERVE_API_KEY", "wrong")
    with site(("GET",)) as other, pytest.raises(UserError, match="401"):
        client(other.url)
    assert other.heard == [None, "Bearer wrong"]


def test_a_key_follows_no_redirect(client):
    with site() as target, site(("GET",), 307, target.url) as first, pytest.raises(UserError, match="307"):
        client(first.url, "typed")
    assert target.heard == []


def test_a_key_for_this_machine_passes_no_proxy(client, monkeypatch):
    with site() as proxy, site() as own:
        monkeypatch.setenv("all_proxy", proxy.url)
        client(own.url)
    assert (proxy.heard, own.heard) == ([], ["Bearer right"] * 2)
    assert all(map(is_this_machine, ("127.1", "::ffff:127.0.0.1", "localhost.", "::1")))
    assert not any(map(is_this_machine, ("127.0.0.1.example", "10.1", "localhost.example")))
