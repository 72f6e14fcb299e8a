"""The parts of an endpoint's JSON that the chat reads."""

import json
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel

_MESSAGE_CHARACTERS = 500
WHOLE_ENDINGS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
"""The finish reasons with which servers mark an answer that the model itself ended."""


class ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None


class ModelList(BaseModel):
    data: list[ModelCard]


class Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(BaseModel):
    delta: Delta | None = None
    finish_reason: str | None = None


class Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(BaseModel):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class EventReader:
    """Finds the data of server-sent events in a stream of bytes that is cut anywhere.

    httpx's own line reader also splits at U+2028 and U+0085, which JSON strings may hold unescaped.
    """

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, received: bytes) -> list[bytes]:
        *lines, self._unfinished = (self._unfinished + received).split(b"\n")
        found = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
        return [data for data in found if data]


def explain_error(body: bytes, status: int | None) -> str:
    """The endpoint's own message and a remedy. `status` is None for a failure within a stream."""
    message, code = _message_and_code(body)
    message = " ".join(message.split())[:_MESSAGE_CHARACTERS].rstrip(".") or "No reason given"
    return f"{message}. {_remedy(status, code)}".rstrip()


def _message_and_code(body: bytes) -> tuple[str, object]:
    try:
        error = json.loads(body)
    except ValueError:
        return body.decode(errors="replace"), None
    if isinstance(error, dict):
        error = error.get("error", error)
    if isinstance(error, dict):
        return str(error.get("message") or error.get("detail") or error), error.get("code")
    return str(error), None


def _remedy(status: int | None, code: object) -> str:
    if code == "context_length_exceeded":
        return "Send less text; in a chat, /save keeps the conversation and /clear makes room."
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return "Try again in a moment."
    if status == HTTPStatus.NOT_FOUND:
        return "Check --url and --model."
    if status is None or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "Try again, and if it recurs look at the server's log."
    return ""
