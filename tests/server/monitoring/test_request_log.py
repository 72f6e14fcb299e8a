"""Each request's line in the log, and each key's counts."""

import errno
import logging
import time
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.server.http.access import NamedKey
from mlxserve.server.monitoring import activity, record
from mlxserve.server.monitoring import record as trace
from mlxserve.text.codec import TextCodec
from tests.server.support import MODEL, STALL, serve, wait_for
from tests.text.support import smollm_assets

CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "private words"}]}
ANN, BOB = {"Authorization": "Bearer s3cret-a"}, {"x-api-key": "s3cret-b"}


@pytest.fixture(scope="module")
def codec():
    return TextCodec(smollm_assets())


@pytest.fixture
def team(codec, caplog):
    """`team.lines(count)` gives the fields of the lines, of which there must be just that many at the end."""
    caplog.set_level(logging.INFO, "mlxserve")
    expected = [0]

    def written():
        return [each.getMessage() for each in caplog.get_records("call") if each.name == "mlxserve.requests"]

    def lines(count):
        expected[0] = count
        wait_for(lambda: len(written()) >= count)
        return [dict(word.split("=") for word in line.split(" ")[1:]) for line in written()]

    with serve(codec, api_keys=(NamedKey("s3cret-a", "ann"), "s3cret-b")) as endpoint:
        endpoint.lines = lines
        yield endpoint
    assert len(written()) == expected[0]
    assert not any(secret in line for line in written() for secret in ("s3cret", "private"))


def has(line, **fields):
    assert {name: line.get(name) for name in fields} == {name: str(value) for name, value in fields.items()}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, BODY | {"n": 3}),
        ("/v1/completions", {"prompt": ["private words", "private words"], "n": 2}),
        ("/v1/embeddings", {"input": ["private words"] * 2048}),
    ],
)
def test_a_line_has_the_counts_of_the_reply(team, path, body):
    response = team.http.post(path, json=body, headers=ANN)
    usage, (line,) = response.json()["usage"], team.lines(1)
    has(
        line,
        id=response.headers["X-Request-Id"],
        client="ann",
        method="POST",
        route=path,
        model=MODEL,
        status=200,
    )
    has(line, prompt_tokens=usage["prompt_tokens"], generated_tokens=usage.get("completion_tokens", 0))
    assert team.app.state.metrics.activity.open == {}


def test_every_refusal_leaves_a_line(team):
    responses = [
        team.http.post(CHAT, json=BODY, headers={"x-api-key": "s3cret-wrong"}),
        team.http.post(CHAT, json=BODY, headers=ANN | {"Origin": "http://private.example"}),
        team.http.get("/private%0Awords?key=s3cret", headers=BOB),
        team.http.get("/v1/responses/resp_private", headers=BOB),
        team.http.request("PRIVATE", CHAT, headers=BOB),
        team.http.post(CHAT, json=BODY | {"tool_choice": "private"}, headers=ANN),
        team.http.post(CHAT, content=b"[" * 300_000, headers=ANN),
    ]
    team.engine.trouble = "private"
    responses += [team.http.post(CHAT, json=BODY, headers=ANN), team.http.get("/health")]
    lines = {line["id"]: line for line in team.lines(9)}
    lines = [lines[response.headers["X-Request-Id"]] for response in responses]
    assert [(line["client"], line["route"], int(line["status"])) for line in lines] == [
        ("-", CHAT, 401),
        ("ann", CHAT, 403),
        ("key-1", "unknown", 404),
        ("key-1", "/v1/responses/resp_{key}", 404),
        ("key-1", CHAT, 405),
        ("ann", CHAT, 400),
        ("ann", CHAT, 413),
        ("ann", CHAT, 503),
        ("-", "/health", 503),
    ]
    assert (lines[0]["error"], lines[4]["method"]) == ("invalid_api_key", "unknown")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RequestFailedError("private"), 500),
        (EngineUnavailableError("private"), 503),
        (ValueError("private"), 500),
        (OSError(errno.EMFILE, "private"), 503),
    ],
)
def test_a_failure_in_mid_reply_has_its_own_status(team, stream, error, status):
    team.engine.say("Hi there", then=error)
    response = team.http.post(CHAT, json=BODY | {"stream": stream}, headers=ANN)
    assert response.status_code == (200 if stream else status)
    (line,) = team.lines(1)
    has(line, id=response.headers["X-Request-Id"], status=status, generated_tokens=2)
    assert line.get("sent") == ("200" if stream else None)


def test_a_client_that_leaves_is_open_until_then_and_gets_a_499(team):
    team.engine.say("Hi there", then=STALL)
    with team.http.stream("POST", CHAT, json=BODY | {"stream": True}, headers=ANN):
        status = team.http.get("/status", headers=BOB).json()
    assert [client["open_requests"] for client in status["clients"]] == [1, 0, 0]
    assert status["requests"]["oldest"][0]["client"] == "ann"
    has(team.lines(1)[0], status=499, sent=200, error="client_left")
    assert team.http.get("/status", headers=BOB).json()["clients"][0]["open_requests"] == 0


@pytest.mark.parametrize(
    ("given", "is_echoed"),
    [
        (b"trace-1", True),
        (b'a status=500 "%0A', True),
        (b"a\tb", False),
        (b"\xc2\x85", False),
        (b"a" * 129, False),
    ],
)
def test_an_id_is_echoed_but_forges_nothing(team, given, is_echoed):
    echoed = team.http.get("/v1/models", headers=ANN | {"X-Request-Id": given}).headers["X-Request-Id"]
    assert (echoed.encode() == given) if is_echoed else (echoed.isalnum() and len(echoed) == 32)
    (line,) = team.lines(1)
    assert (unquote(line["id"]), line["status"]) == (echoed, "200")


def test_successful_polls_are_neither_logged_nor_a_clients_requests(team):
    for path in ("/health", "/status", "/metrics", "/", "/dashboard/main.js"):
        assert team.http.get(path, headers=ANN).headers["X-Request-Id"]
    assert team.http.get("/status", headers=ANN).json()["clients"][0]["requests_total"] == 0
    team.http.get("/status")
    has(team.lines(1)[0], route="/status", status=401)


def test_the_phases_hold_through_a_jump_of_the_wall_clock(team, monkeypatch):
    now, wall, generate = [time.monotonic()], [time.time()], team.engine.generate

    async def slowly(request, *rest):
        """The model loads for 7 s. The sequence waits 100 s, reads for 20 s, and takes 3 s a token."""
        team.engine.loading_seconds += 7
        now[0] += 127
        async for output in generate(request, *rest):
            wall[0] -= 3600
            yield replace(output, prefill_seconds=20)
            now[0] += 3 * (not output.finish_reason)

    for module in (activity, record, trace):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: wall[0]))
    monkeypatch.setattr(time, "time", lambda: wall[0])
    team.engine.generate, team.engine.loading_seconds = slowly, 50
    team.http.post(CHAT, json=BODY, headers=ANN)
    has(team.lines(1)[0], load="7.000", queue="100.000", prefill="20.000", decode="6.000", total="133.000")


def test_each_key_has_its_own_counts(team):
    team.engine.cached_tokens = 4
    prompt_tokens = team.http.post(CHAT, json=BODY | {"n": 2}, headers=ANN).json()["usage"]["prompt_tokens"]
    team.http.post(CHAT, json={}, headers=BOB)
    for number in range(3):
        team.http.get(f"/{number}", headers={"x-api-key": f"wrong {number}"})
    team.lines(5)
    names = ("requests", "refusals", "prompt_tokens", "cached_tokens", "generated_tokens")
    expected = {
        client: {"open_requests": 0}
        | {f"{name}_total": count for name, count in zip(names, counts, strict=True)}
        for client, counts in {
            "ann": (1, 0, prompt_tokens, 4, 6),
            "key-1": (1, 1, 0, 0, 0),
            "-": (3, 3, 0, 0, 0),
        }.items()
    }
    status, metrics = (team.http.get(path, headers=BOB) for path in ("/status", "/metrics"))
    assert {client.pop("name"): client for client in status.json()["clients"]} == expected
    shown = {}
    for family in text_string_to_metric_families(metrics.text):
        for name, labels, value, *_ in family.samples:
            if "client" in labels:
                shown.setdefault(labels["client"], {})[name.removeprefix("mlxserve_client_")] = value
    assert shown == expected
    hidden = ["s3cret", *(client.cache_scope for client in team.app.state.access.clients)]
    assert not any(each in status.text + metrics.text for each in hidden)
