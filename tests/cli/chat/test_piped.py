"""run_chat with piped input, which also covers the HTTP client."""

import io
import os
import socket
import subprocess

import pytest

from mlxserve.cli.chat.app import run_chat
from mlxserve.core.errors import UserError
from tests.cli.chat.mock_endpoint import DONE, WAIT_SECONDS, delta, ending, error, says
from tests.cli.chat.terminal import chat_command
from tests.support import ROOT


@pytest.fixture
def ask(endpoint, monkeypatch, capsys, tmp_path):
    def run(data=b"hi\n", url=endpoint.url, model=None):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert run_chat(url, model, tmp_path) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusing_url(endpoint):
    """A port that was free after `endpoint` took its own. macOS does not refuse one that is still bound."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{closed.getsockname()[1]}"


def test_a_pipe_gets_the_answer_alone_and_byte_for_byte(endpoint, tmp_path):
    endpoint.replies = [[b": ping\r\n\r\n", delta(reasoning="hm"), *says("**é**\u2028\x1b[2J\r\n\0\r\n")]]
    command = chat_command(endpoint.url, tmp_path / "home")
    options = {"cwd": ROOT, "timeout": WAIT_SECONDS, "env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    done = subprocess.run(command, input=b"/help\nme\n", capture_output=True, **options)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, "**é**\u2028\x1b[2J\r\n\0\r\n", b"")
    assert endpoint.next_messages() == [("user", "/help\nme")]
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "localhost:{}/", "http://127.0.0.1:{}/v1/"])
def test_loopback_addresses_in_any_form_bypass_proxies(ask, endpoint, monkeypatch, refusing_url, form):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", refusing_url)
    assert ask(url=form.format(endpoint.server_port)) == "Fine.\n"


def test_the_named_model_and_the_key_are_sent(ask, endpoint, monkeypatch):
    monkeypatch.setenv("MLXSERVE_API_KEY", "sesame")
    ask(model="second")
    assert (endpoint.next_request()["model"], endpoint.authorization) == ("second", "Bearer sesame")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_input_from_windows(ask, endpoint, encoding):
    ask("é\r\nb\r\n".encode(encoding))
    assert endpoint.next_messages() == [("user", "é\nb")]


@pytest.mark.parametrize(("data", "message"), [(b" \n", "is empty"), (b"caf\xe9", "not UTF-8")])
def test_bad_input(ask, data, message):
    with pytest.raises(UserError, match=message):
        ask(data)


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"])
def test_bad_addresses(ask, url):
    with pytest.raises(UserError, match="not an HTTP address"):
        ask(url=url)


def test_an_unreachable_endpoint(ask, refusing_url):
    with pytest.raises(UserError, match=r"Cannot reach .* `mlxserve serve`"):
        ask(url=refusing_url)


@pytest.mark.parametrize(("models", "message"), [({"data": []}, "no model"), (b"<html>", "Check --url")])
def test_an_endpoint_without_models(ask, endpoint, models, message):
    endpoint.models = models
    with pytest.raises(UserError, match=message):
        ask()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, error("Bad key")), "Bad key.*MLXSERVE_API_KEY"),
        ((502, b"Bad \x1b[2J gateway"), r"502: Bad ␛\[2J gateway"),
        ([delta(content="a"), {"error": "Out of memory"}], "Out of memory"),
        ([delta(content="a")], "ended the answer early"),
        ([delta(content="a"), DONE], "ended the answer early"),
        ([b"data: {broken\n\n"], "does not answer as an OpenAI endpoint"),
    ],
)
def test_failures_end_the_command(ask, endpoint, reply, message):
    endpoint.replies = [reply]
    with pytest.raises(UserError, match=message):
        ask()


def test_a_terminal_gets_an_answer_that_cannot_drive_it(ask, endpoint, monkeypatch):
    endpoint.replies = [says("a\r\n\x1b[2J")]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert ask() == "a\n␛[2J\n"


@pytest.mark.parametrize("text", ["", "So far\n"])
@pytest.mark.parametrize(
    ("reason", "context_tokens", "message"),
    [("length", 100, "context is full"), ("length", 999, "token limit"), ("abort", 999, "cut short.*abort")],
)
def test_a_cut_answer_fails_after_its_text(ask, endpoint, capsys, text, reason, context_tokens, message):
    endpoint.models = {"data": [{"id": "m", "max_model_len": context_tokens}]}
    endpoint.replies = [[delta(reasoning="hm"), delta(content=text), *ending(reason)]]
    with pytest.raises(UserError, match=message):
        ask()
    assert capsys.readouterr().out == text
