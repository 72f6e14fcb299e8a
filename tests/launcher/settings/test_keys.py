"""API keys: how a server gets them, and to whom a client sends one."""

import contextlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import pytest

from mlxserve.cli import main
from mlxserve.cli.bench.client import Stream, TimedClient
from mlxserve.cli.chat.app import run_chat
from mlxserve.core.errors import UserError
from mlxserve.launcher import serve
from mlxserve.launcher.serve import run_server
from mlxserve.launcher.settings import keys
from mlxserve.launcher.settings.server_config import read_server_config
from mlxserve.server.http.access import Access, by_name, is_this_machine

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

    def start(server_config, chat=None):
        started.append((server_config.flags.api_key, [choice.model for choice in server_config.models]))
        return 0

    def run(line):
        monkeypatch.setattr("sys.argv", ["mlxserve", *line.split()])
        with pytest.raises(SystemExit):
            main.main()
        return started.pop() if started else capsys.readouterr().err

    monkeypatch.setattr(serve, "run_server", start)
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
        ("pull m --api-key a4242 b4242", "No such option"),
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
    monkeypatch.setattr(serve, "run_server", run_server)
    monkeypatch.setattr(serve.logs, "log_to_terminal", lambda **options: None)
    monkeypatch.setattr(serve, "raise_open_file_limit", lambda: pytest.fail("The server starts."))
    said = command("serve m")
    assert (name in said, "empty" in said) == (True, True)


@pytest.mark.parametrize("given", [["a"], ["a b", "c,d"], ['["a"]'], ["123"], ['{"a": "b"}']])
def test_any_keys_reach_a_child(given):
    assert keys.keys_in_environment(keys.as_variables(given)) == given


def server_config_of(tmp_path, text, mode=0o600, **given):
    (path := tmp_path / "team.toml").write_text(text)
    path.chmod(mode)
    return read_server_config(["m"], given, path)


def test_a_table_names_its_keys_and_other_sources_add_to_it(tmp_path, monkeypatch):
    table = '[keys]\nann = "s3cret-a"\n"j.osé" = "s3cret-b"\nkey-1 = "s3cret-c"'
    named = {"ann": "s3cret-a", "j.osé": "s3cret-b", "key-1": "s3cret-c"}
    monkeypatch.setenv("VLLM_API_KEY", "for another program")
    assert by_name(server_config_of(tmp_path, table).flags.api_key) == named
    monkeypatch.setenv("MLXSERVE_API_KEY", "s3cret-b")
    assert by_name(server_config_of(tmp_path, table).flags.api_key) == named
    server_config = server_config_of(tmp_path, table, api_key=["s3cret-d"])
    assert by_name(server_config.flags.api_key) == named | {"key-2": "s3cret-d"}
    assert "s3cret" not in repr(server_config) + repr(Access(server_config.flags.api_key).clients)

    monkeypatch.setenv("MLXSERVE_API_KEY", keys.as_variables(server_config.flags.api_key)["MLXSERVE_API_KEY"])
    assert by_name(server_config_of(tmp_path, table).flags.api_key) == by_name(server_config.flags.api_key)
    with pytest.raises(UserError, match="has another key"):
        server_config_of(tmp_path, '[keys]\nann = "new"')


def test_a_cache_scope_follows_the_key_and_not_its_name_or_place():
    def scopes(given):
        return [client.cache_scope for client in Access(tuple(keys.checked_keys(given))).clients]

    first, second = scopes({"ann": "a", "bob": "b"})
    assert first != second
    assert scopes(["b", "a"]) == scopes({"ann": "b", "bob": "a"}) == [second, first]
    assert scopes({"ann": "c"})[0] not in (first, second)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[keys]\nann = "s3cret"\nbob = " s3cret"', "same key in places 1 and 2"),
        ('api-key = ["s3cret", "b", "s3cret"]', "same key in places 1 and 3"),
        ('[keys]\nann = "s3cret"\nann = "s3cret2"', "each name once"),
        ("[keys]\nseed = s3cret", "NAME = "),
        ('[keys]\n"s3cret status=200" = "ann"', "Entry 1 of .keys. has an unfit name"),
        (f'[keys]\n{"s3cret" * 6} = "ann"', "unfit name"),
        ('[keys]\n"-" = "s3cret"', "unfit name"),
        ('[keys]\n"ann\\n" = "s3cret"', "unfit name"),
        ('[keys]\ns3cret = "s3cret"', "name that is also a key"),
        ('[keys]\nann.lee = "s3cret"', "name that has a dot"),
        ('[keys]\nann = ["s3cret"]', "not text"),
        ('[keys]\nann = ""', "is empty"),
        ('[keys]\nann = "s3cret"\nhost = "0.0.0.0"', "host is a setting"),
        ("[keys]", "a line for each client"),
        ('keys = ["s3cret"]', "must be a table"),
        ('[models.a.keys]\nann = "s3cret"', "whole server"),
    ],
)
def test_a_faulty_table_is_refused_without_showing_a_key(tmp_path, text, said):
    with pytest.raises(UserError, match=said) as refusal:
        server_config_of(tmp_path, text)
    assert "s3cret" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("text", ['api-key = "a"', '[keys]\nann = "a"'])
def test_a_file_of_keys_that_others_can_read_gets_a_warning(tmp_path, text):
    assert "chmod 600" in server_config_of(tmp_path, text, 0o640).warnings[0]
    assert (
        server_config_of(tmp_path, text).warnings
        == server_config_of(tmp_path, "port = 1", 0o644).warnings
        == ()
    )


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
        endpoint = TimedClient(url, key, 30)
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
