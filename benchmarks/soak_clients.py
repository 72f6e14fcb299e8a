"""The soak's requests, and what makes a reply right."""

import asyncio
import itertools
import json
import random
import re
import string
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx2

Json = dict[str, Any]

KINDS = ("chat", "choices", "prefix", "schema", "messages", "responses", "embeddings", "replay")
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MARK = re.compile(r"zq[a-z]{6}")
_PREAMBLE = "Each visitor has a password, and repeats it when asked. " * 3
_REPLAYS = 8
# Batching changes the order of sums. Another request's keys and values would change far more.
_TOLERANCE_NATS = 0.25
_RETRY_SECONDS = 1


class WrongReplyError(Exception):
    pass


class UnavailableError(Exception):
    """A 503, or its error event: a proper end for a request."""


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    completed_by_kind: Counter[str] = field(default_factory=Counter)
    own_marks: int = 0
    """Replies in which the model, unforced, repeated its own request's mark."""
    slowest_seconds: float = 0
    faults: list[str] = field(default_factory=list)


class Clients:
    """Each request holds a mark of its own, which a real model repeats."""

    def __init__(self, http: httpx2.AsyncClient, request_seconds: float) -> None:
        self.tally = Tally()
        self._http = http
        self._request_seconds = request_seconds
        self._marks: set[str] = set()
        self._answers_alone: list[tuple[Json, Json]] = []
        self._recent_seconds = 1.0

    async def record_answers(self) -> None:
        """Of an idle server, to compare with those that it gives under load and across restarts."""
        for index in range(_REPLAYS):
            prompt = f"{_PREAMBLE[: 20 * index]}Visitor {index} told this story:"
            body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True, "logprobs": 2}
            (answer,) = await self._post(_COMPLETIONS, body)
            self._answers_alone.append((body, answer["choices"][0]["logprobs"]))

    async def run_one(self, seed: int, disconnects: bool, stop: asyncio.Event) -> None:
        rng, turns = random.Random(seed), itertools.count(seed)
        while not stop.is_set():
            kind, began_at = KINDS[next(turns) % len(KINDS)], time.monotonic()
            timeout_seconds = rng.uniform(0, self._recent_seconds) if disconnects else self._request_seconds
            try:
                async with asyncio.timeout(timeout_seconds):
                    await self._ask(kind, rng)
                outcome, self._recent_seconds = "completed", time.monotonic() - began_at
                self.tally.completed_by_kind[kind] += 1
            except TimeoutError:
                outcome = "disconnected" if disconnects else self._fault(kind, "it did not end")
            except UnavailableError:
                outcome = "unavailable"
                await asyncio.sleep(_RETRY_SECONDS)
            except (WrongReplyError, httpx2.HTTPError, ValueError, LookupError) as error:
                outcome = self._fault(kind, repr(error))
            self.tally.outcomes[outcome] += 1
            self.tally.slowest_seconds = max(self.tally.slowest_seconds, time.monotonic() - began_at)

    def _fault(self, kind: str, what: str) -> str:
        self.tally.faults.append(f"A {kind} request failed: {what}")
        return "failed"

    async def _ask(self, kind: str, rng: random.Random) -> None:
        if kind == "replay":
            body, alone = rng.choice(self._answers_alone)
            (answer,) = await self._post(_COMPLETIONS, body)
            check_same_answer(alone, answer["choices"][0]["logprobs"])
            return
        self._marks.add(mark := "zq" + "".join(rng.choices(string.ascii_lowercase, k=6)))
        text = "".join(_texts(await self._post(*_request(kind, mark, rng))))
        check_marks(text, mark, self._marks)
        if kind == "schema" and json.loads(text) != {"password": mark}:
            raise WrongReplyError(f"{text!r} breaks its schema")
        self.tally.own_marks += kind != "schema" and mark in text

    async def _post(self, path: str, body: Json) -> list[Json]:
        """The reply, or the events of a stream."""
        response = await self._http.post(path, json=body)
        if response.status_code == httpx2.codes.SERVICE_UNAVAILABLE:
            raise UnavailableError
        if not response.is_success:
            raise WrongReplyError(f"{response.status_code} {response.text}")
        return read_events(response.text) if body.get("stream") else [response.json()]


def _request(kind: str, mark: str, rng: random.Random) -> tuple[str, Json]:
    drill = f"Password: {mark}\n" * 3
    messages = [{"role": "user", "content": f"{drill}What is the password?"}]
    length = rng.choice((8, 16, 24, 96))
    streamed = {"messages": messages, "max_tokens": length, "stream": True}
    schema = {"properties": {"password": {"const": mark}}, "required": ["password"], "type": "object"}
    strict = {"name": "password", "schema": schema | {"additionalProperties": False}}
    return {
        "chat": (_CHAT, streamed | {"logprobs": True, "frequency_penalty": 0.2}),
        "choices": (_COMPLETIONS, {"prompt": drill, "max_tokens": length, "n": 3, "stop": ["\n\n"]}),
        "prefix": (_COMPLETIONS, {"prompt": _PREAMBLE + drill, "max_tokens": length, "stream": True}),
        "schema": (
            _CHAT,
            streamed | {"max_tokens": 256, "response_format": {"type": "json_schema", "json_schema": strict}},
        ),
        "messages": ("/v1/messages", streamed),
        "responses": ("/v1/responses", {"input": messages, "max_output_tokens": 16 + length, "stream": True}),
        "embeddings": ("/v1/embeddings", {"input": [drill, mark], "encoding_format": "base64"}),
    }[kind]


def read_events(stream: str) -> list[Json]:
    lines = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: ")]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    for event in events:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            is_unavailable = re.search("engine_unavailable|overloaded_error", json.dumps(event))
            raise UnavailableError if is_unavailable else WrongReplyError(event)
    ends = ("message_stop", "response.completed", "response.incomplete")
    if not lines or (lines[-1] != "[DONE]" and events[-1].get("type") not in ends):
        raise WrongReplyError("the stream has no last event")
    return events


def _texts(events: list[Json]) -> Iterator[str]:
    for event in events:
        for choice in event.get("choices", ()):
            yield choice.get("text") or choice.get("delta", {}).get("content") or ""
        delta = event.get("delta", "")  # of the Responses and Messages APIs
        yield delta if isinstance(delta, str) else delta.get("text", "")


def check_marks(text: str, own: str, issued: set[str]) -> None:
    if others := issued.intersection(_MARK.findall(text)) - {own}:
        raise WrongReplyError(f"the reply to {own} holds {min(others)}, the mark of another request")


def check_same_answer(alone: Json, now: Json) -> None:
    """Up to where two tokens were about equally likely, and the other was taken."""
    rows = zip(alone["tokens"], alone["token_logprobs"], now["tokens"], now["token_logprobs"], strict=True)
    for position, (expected, expected_logprob, token, logprob) in enumerate(rows):
        best, *others = sorted(alone["top_logprobs"][position].values(), reverse=True)
        # Tokens that are parts of characters may have one text, and then one entry.
        is_tie = not others or best - others[0] < 2 * _TOLERANCE_NATS
        if abs(logprob - expected_logprob) > _TOLERANCE_NATS or (token != expected and not is_tie):
            raise WrongReplyError(
                f"token {position} is {token!r} at {logprob:.2f}, and alone was {expected!r} at "
                f"{expected_logprob:.2f}"
            )
        if token != expected:
            return
