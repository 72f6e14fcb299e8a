"""Defines what every API asks of the engine, and what it gets back."""

import bisect
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, overload

FinishReason = Literal["stop", "length"]


def packed(tokens: Iterable[int]) -> "array[int]":
    """Returns the tokens at four bytes each, without a copy if they already are."""
    return tokens if isinstance(tokens, array) and tokens.typecode == "I" else array("I", tokens)


@dataclass(frozen=True, slots=True)
class Sampling:
    """Says how a token is chosen. Each default leaves the model's distribution alone."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_window: int = 0
    """The repetition penalty looks at this many of the latest tokens, or with 0 at all of them."""


@dataclass(frozen=True, slots=True)
class Origin:
    """Says who sent a request. It decides the request's turn, and never its reply."""

    client: str = ""
    """The name of the API key."""
    group: int = 0
    """The number of the HTTP request, whose sequences share one turn."""
    priority: int = 0
    """Among one client's requests, the lowest goes first."""


@dataclass(frozen=True, slots=True)
class Tile:
    """Holds what the vision tower reads at once: a whole image, or a part of one that was split."""

    digest: bytes
    """A hash of its size and its pixels."""
    rows: int
    columns: int
    """It takes a token of the prompt for each row and column."""
    pixels: bytes = field(compare=False, repr=False)
    """Rows of 8-bit RGB, in zlib's format."""
    start: int = 0
    """The position of its first token."""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


def tiles_within(tiles: Sequence[Tile], start: int, end: int) -> Sequence[Tile]:
    """Returns those of a prompt's tiles that have a token at one of these positions."""
    first = bisect.bisect_right(tiles, start, key=lambda tile: tile.end)
    return tiles[first : bisect.bisect_left(tiles, end, key=lambda tile: tile.start)] if start < end else ()


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for one sequence to be generated. The front process has already checked every field."""

    prompt: Sequence[int]
    """This is best `packed`. Copies of a request share it, so nobody may change it."""
    max_tokens: int
    """At least 1. Generation also ends at the context limit."""
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    """Stop tokens cannot be sampled until this many tokens have been."""
    logprobs: int | None = None
    """Report each sampled token's logprob, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for every prompt token but the first."""
    grammar: str | None = None
    """An llguidance grammar that the whole output must match. It ends with a stop token."""
    embeds: bool = False
    """Its one output then carries an embedding, and no real token. `max_tokens` is 1."""
    first_segment_tokens: int | None = None
    """For a cross-encoder that tells a query from a document: the later tokens have the second type."""
    cache_salt: str = ""
    """Only requests with the same salt share cached pages."""
    message_ends: tuple[int, ...] = ()
    """Lengths of the prompt that a later prompt is likely to begin with."""
    generated: Sequence[int] = ()
    """Tokens that it was given before it was interrupted. They count towards `max_tokens`."""
    origin: Origin = field(default=Origin(), compare=False)
    tiles: tuple[Tile, ...] = ()
    """The prompt's images, in order. The tower's outputs take the place of their tokens' embeddings."""

    def longest_length(self, max_model_len: int) -> int:
        """Return the most tokens that it may come to have. An embedding's output takes no position."""
        return max_model_len + self.embeds


@dataclass(frozen=True, slots=True)
class Logprob:
    """Holds the model's own log-probability of a token, before temperature, penalties and masks."""

    value: float
    top: tuple[tuple[int, float], ...] = ()
    """(token, logprob), likeliest first."""


class Logprobs(Sequence[Logprob]):
    """Packs logprobs into a fifteenth of the memory of their objects. Runners compute them in float32."""

    __slots__ = ("_ends", "_tokens", "_top_values", "_values")

    def __init__(self, logprobs: Iterable[Logprob] = ()) -> None:
        self._values, self._ends = array("f"), array("I")
        self._tokens, self._top_values = array("I"), array("f")
        self.extend(logprobs)

    def extend(self, logprobs: Iterable[Logprob]) -> None:
        for logprob in logprobs:
            self._values.append(logprob.value)
            self._tokens.extend(token for token, _ in logprob.top)
            self._top_values.extend(value for _, value in logprob.top)
            self._ends.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, index: int) -> Logprob: ...

    @overload
    def __getitem__(self, index: slice) -> "Logprobs": ...

    def __getitem__(self, index: int | slice) -> "Logprob | Logprobs":
        rows = range(len(self))
        if isinstance(index, slice):
            return Logprobs(self[row] for row in rows[index])
        row = rows[index]
        top = slice(self._ends[row - 1] if row else 0, self._ends[row])
        return Logprob(self._values[row], tuple(zip(self._tokens[top], self._top_values[top], strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


@dataclass(frozen=True, slots=True)
class Output:
    """Reports one sampled token. A stop token is reported too, with the finish reason "stop"."""

    token: int
    finish_reason: FinishReason | None = None
    logprob: Logprob | None = None
    cached_tokens: int = 0
    """How much of the prompt came from the prefix cache."""
    prompt_logprobs: Sequence[Logprob] = ()
    """These are for prompt[1:], and on a request's first output only."""
    embedding: bytes = b""
    """The final hidden states, pooled as the model's files say, in float32."""
    prefill_seconds: float = field(default=0, compare=False)
    """The time since its sequence first joined the batch, on a request's first output only."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends a request in place of its last Output."""

    message: str
    can_retry: bool = False
    """The request itself is valid: there was no room for it in time."""
    is_bad_request: bool = False
    """It asks for what cannot be done, so the client must change it."""
