"""Works out when a reply's tokens came, from the timed lines of its stream."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlxserve.core.errors import UserError

TimedLine = tuple[float, bytes]
"""When an event came, and what followed its `data:`."""

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
_MESSAGE_CHARACTERS = 300


@dataclass(frozen=True)
class Reply:
    sent_at: float
    arrivals: tuple[float, ...]
    """Of the chunks that held tokens."""
    chunk_tokens: tuple[float, ...]
    ended_at: float
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    """None if the server does not say."""
    text: str

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def decode_seconds(self) -> float:
        return self.ended_at - self.arrivals[0]

    @property
    def decoded_tokens(self) -> float:
        """Return how many tokens came in `decode_seconds`."""
        return self.completion_tokens - self.chunk_tokens[0]

    @property
    def inter_token_seconds(self) -> list[float]:
        """Return the wait for each token. The wait for a chunk is shared among its tokens."""
        waits = (later - earlier for earlier, later in itertools.pairwise(self.arrivals))
        return [
            wait / tokens
            for wait, tokens in zip(waits, self.chunk_tokens[1:], strict=True)
            for _ in range(max(1, round(tokens)))
        ]


class TokenArrivals:
    """A stream so far."""

    def __init__(self, lines: Sequence[TimedLine]) -> None:
        self.arrivals: list[float] = []
        self.totals: list[int | None] = []
        self.pieces: list[str] = []
        self.usage: dict[str, Any] = {}
        self.finished_at: float | None = None
        try:
            for at, line in lines:
                if line.strip() != b"[DONE]":
                    self._add(at, json.loads(line))
        except (ValueError, TypeError, AttributeError, KeyError):
            raise UserError("The stream is not in OpenAI's format. Check --url.") from None

    def _add(self, at: float, chunk: dict[str, Any]) -> None:
        if chunk.get("error"):
            raise UserError(f"The server broke off an answer: {error_message(chunk)}. Look at its log.")
        counted = self.usage.get("completion_tokens", 0)
        total = None
        if chunk.get("usage"):
            total = int(chunk["usage"]["completion_tokens"])
            cached = (chunk["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = {
                "prompt_tokens": int(chunk["usage"]["prompt_tokens"]),
                "completion_tokens": total,
                "cached_tokens": None if cached is None else int(cached),
            }
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        text = "".join(part or "" for part in (choice.get("text"), *map(delta.get, _TEXT_FIELDS)))
        if choice.get("finish_reason"):
            self.finished_at = at
            # An empty last chunk is a token only if there was no other: a special one has no text.
            has_tokens = bool(text) or not self.arrivals
        else:
            has_tokens = bool(text) or (total or 0) > counted
        if has_tokens:
            self.arrivals.append(at)
            self.totals.append(total)
            self.pieces.append(text)


def read_reply(sent_at: float, lines: Sequence[TimedLine]) -> Reply:
    progress = TokenArrivals(lines)
    if progress.finished_at is None:
        raise UserError("The stream ended before the answer did. Look at the server's log.")
    if not progress.usage.get("completion_tokens"):
        raise UserError(
            "The server sent no token counts, and chunks are not tokens. "
            "Use a version of it that knows stream_options.include_usage."
        )
    totals = [total for total in progress.totals if total]
    chunk_tokens: list[float] = [later - earlier for earlier, later in itertools.pairwise([0, *totals])]
    if len(totals) < len(progress.arrivals) or min(chunk_tokens) < 1:
        chunks = len(progress.arrivals)
        chunk_tokens = [progress.usage["completion_tokens"] / chunks] * chunks
    return Reply(
        sent_at,
        tuple(progress.arrivals),
        tuple(chunk_tokens),
        max(progress.finished_at, progress.arrivals[-1]),
        text="".join(progress.pieces),
        **progress.usage,
    )


def error_message(body: Any) -> str:
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(str(body).split())[:_MESSAGE_CHARACTERS].rstrip(".") or "no reason given"
