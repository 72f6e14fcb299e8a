"""The Python API's client, against a scripted endpoint in place of its server."""

import sys

import pytest

import mlxserve
from mlxserve.launcher import child
from tests.cli.chat.conftest import endpoint  # noqa: F401
from tests.cli.chat.mock_endpoint import DONE, delta, ending, error


@pytest.fixture
def server(endpoint, monkeypatch):  # noqa: F811
    announcer = f"print('Endpoint {endpoint.url}/v1', flush=True); input()"
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-S", "-c", announcer))
    with mlxserve.Server("any") as started:
        yield started


@pytest.mark.parametrize(
    ("end", "fields", "message"),
    [
        (ending("length"), {}, "cut after 10 tokens"),
        (ending("length"), {"max_tokens": 11}, "cut after 10 tokens"),
        (ending("length"), {"max_tokens": -1}, "cut after 10 tokens"),
        ([error("The engine stopped")], {"max_tokens": 1}, "engine stopped"),
        ([], {"max_tokens": 1}, "broke off"),
        ([DONE], {}, "broke off"),
    ],
)
def test_a_cut_or_broken_answer_is_an_error_that_keeps_its_text(server, endpoint, end, fields, message):  # noqa: F811
    endpoint.replies = [[delta(content="So\u2028"), delta(content="far"), *end]]
    with pytest.raises(mlxserve.ServerError, match=message) as failure:
        server.generate("Hi", **fields)
    assert failure.value.partial_text == "So\u2028far"


def test_thinking_that_fills_the_context_is_no_empty_answer(server, endpoint):  # noqa: F811
    endpoint.replies = [[delta(reasoning_content="Hm"), *ending("length")]]
    with pytest.raises(mlxserve.ServerError, match="was cut"):
        list(server.stream("Hi"))


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_callers_own_limit_is_no_error(server, endpoint, name):  # noqa: F811
    endpoint.replies = [[delta(content="So far"), *ending("length")]]
    assert server.generate("Hi", **{name: 10}) == "So far"


def test_a_limit_among_ollamas_options_is_the_callers_own(server, endpoint):  # noqa: F811
    endpoint.replies = [[delta(content="So far"), *ending("length")]]
    assert server.generate("Hi", options={"num_predict": 10}) == "So far"
