"""Logs why a long prompt missed the prefix cache. It gives places in the prompt, and never its text."""

import asyncio
import bisect
import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.request import packed
from mlxserve.server.memory import RequestMemory, Reservation
from mlxserve.text.prompt.template import Message
from mlxserve.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LONG_TOKENS = 256
_REMEMBERED_PROMPTS = 16
_REMEMBERED_TOKENS = 1 << 19
# Explaining a miss takes the text of its prompt, and keeps the earlier prompts alive.
_EXPLAINING_TOKEN_BYTES = 24
# What follows a change shows whether two prompts are one conversation, even if they differ from the start.
_SAMPLES, _SAMPLE_TOKENS = 8, 24
_OPENING_BYTES = 64


@dataclass(frozen=True, slots=True)
class MessageMark:
    """Enough of a message to find it in its prompt, so that the message itself need not be kept."""

    role: str
    opening: bytes
    size_bytes: int
    has_calls: bool


def mark_of(message: Message) -> MessageMark:
    calls = message.get("tool_calls") or [{}]
    words = str(message.get("content") or "").strip() or calls[0].get("function", {}).get("name") or ""
    data = words.encode(errors="replace")
    return MessageMark(message["role"], data[:_OPENING_BYTES], len(data), "tool_calls" in message)


class CacheMisses:
    """One model's latest long prompts. Only the log needs them, so they are dropped if there is no room."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._prompts: list[tuple[str, array[int]]] = []
        self._reservation: Reservation | None = None

    def clear(self) -> None:
        self._prompts = []
        if self._reservation:
            self._reservation.release()

    def note(
        self,
        memory: RequestMemory,
        vocabulary: Vocabulary,
        request: EngineRequest,
        marks: Sequence[MessageMark],
        cached_tokens: int,
    ) -> "asyncio.Future[None] | None":
        """Compare a prompt that has just been prefilled with others of its salt, and so of its API key.

        A miss is explained in a thread, whose future is returned.
        """
        prompt, salt = packed(request.prompt), request.cache_salt
        earlier = [each for its, each in self._prompts if its == salt]
        self._remember(memory, salt, prompt)
        if len(prompt) - cached_tokens < LONG_TOKENS or not earlier:
            return None
        scratch, size_tokens = memory.reserve(), max(len(prompt), sum(map(len, earlier)))
        if not scratch.try_hold("cache miss", size_tokens * _EXPLAINING_TOKEN_BYTES):
            return None
        explaining = asyncio.get_running_loop().run_in_executor(
            None, self._explain, vocabulary, prompt, earlier, marks, cached_tokens
        )
        explaining.add_done_callback(lambda _: scratch.release())
        return explaining

    def _remember(self, memory: RequestMemory, salt: str, prompt: "array[int]") -> None:
        # A prompt that this one only extends has nothing more to tell.
        data = prompt.tobytes()
        kept = [(its, each) for its, each in self._prompts if its != salt or not data.startswith(each)]
        self._prompts = [*kept, (salt, prompt)][-_REMEMBERED_PROMPTS:]
        while (size_tokens := sum(len(each) for _, each in self._prompts)) > _REMEMBERED_TOKENS:
            del self._prompts[0]
        self._reservation = self._reservation or memory.reserve()
        if not self._reservation.try_hold("prompts", size_tokens * prompt.itemsize):
            self.clear()

    def _explain(
        self,
        vocabulary: Vocabulary,
        prompt: "array[int]",
        others: Sequence["array[int]"],
        marks: Sequence[MessageMark],
        cached_tokens: int,
    ) -> None:
        earlier = [(_common_tokens(prompt, each), each) for each in others]
        common, closest = max(reversed(earlier), key=lambda pair: pair[0])
        if common - cached_tokens >= LONG_TOKENS:
            logger.info(
                "%s: prefix cache miss: %s tokens of a prompt were read before, but only %s were still "
                "in memory. See --kv-cache-memory and --kv-idle-timeout.",
                *(self._model_name, f"{common:,}", f"{cached_tokens:,}"),
            )
        elif len(closest) - common >= LONG_TOKENS and (
            common >= LONG_TOKENS or any(_recurs(each[at:], prompt) for at, each in earlier if at == common)
        ):
            logger.info(
                "%s: prefix cache miss: a prompt of %s tokens diverged from an earlier one at token %d%s.",
                *(self._model_name, f"{len(prompt):,}", common, _place(vocabulary, prompt, common, marks)),
            )


def _common_tokens(one: "array[int]", other: "array[int]") -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    first, second = one.tobytes(), memoryview(other).cast("B")
    return bisect.bisect(
        lengths, False, key=lambda count: not first.startswith(second[: count * one.itemsize])
    )


def _recurs(part: "array[int]", prompt: "array[int]") -> bool:
    whole, stride = prompt.tobytes(), max(len(part) // _SAMPLES, _SAMPLE_TOKENS)
    found = [part[at : at + _SAMPLE_TOKENS].tobytes() in whole for at in range(0, len(part), stride)]
    return 2 * sum(found) > len(found)


def _place(vocabulary: Vocabulary, prompt: Sequence[int], position: int, marks: Sequence[MessageMark]) -> str:
    """Return words that name the message at a position, found by where its own text stands in the prompt."""
    text = bytearray()
    for token in prompt:
        text += vocabulary.bytes_of(token)
    offset = sum(len(vocabulary.bytes_of(token)) for token in prompt[:position])
    place, searched = ", before the first message" if marks else "", 0
    for index, mark in enumerate(marks):
        if not mark.opening or (start := text.find(mark.opening, searched)) < 0:
            continue
        if offset < start - 1:  # a token may begin with the space before a word
            break
        searched = start + mark.size_bytes
        relation = "in" if offset <= searched or mark.has_calls else "just after"
        place = f", {relation} message {index + 1} of {len(marks)} ({mark.role})"
    return place
