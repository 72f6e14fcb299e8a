"""Says in the log why a long prompt had to be read again. It gives places, and never the text."""

import bisect
import logging
import threading
from array import array
from collections import deque
from collections.abc import Sequence

from mlxserve.text.codec import TextCodec
from mlxserve.text.template import Message

logger = logging.getLogger(__name__)

LONG_TOKENS = 256
_REMEMBERED_PROMPTS = 16
# What follows a change shows whether two prompts are one conversation, even if they differ from the start.
_SAMPLES, _SAMPLE_TOKENS = 8, 24


class CacheMisses:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._prompts: deque[tuple[str, array[int]]] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._lock = threading.Lock()

    def note(
        self,
        codec: TextCodec,
        tokens: Sequence[int],
        messages: Sequence[Message],
        cached_tokens: int,
        salt: str,
    ) -> None:
        """Compares a prompt that has just been read with others of its salt. Call this in a thread."""
        prompt = array("i", tokens)
        with self._lock:
            earlier = [(_common_tokens(prompt, each), each) for its, each in self._prompts if its == salt]
            # A prompt that this one only extends has nothing more to tell.
            for common, each in earlier:
                if common == len(each):
                    self._prompts.remove((salt, each))
            self._prompts.append((salt, prompt))
        if len(prompt) - cached_tokens < LONG_TOKENS or not earlier:
            return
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
                *(self._model_name, f"{len(prompt):,}", common, _place(codec, prompt, common, messages)),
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


def _place(codec: TextCodec, prompt: Sequence[int], token: int, messages: Sequence[Message]) -> str:
    """By where each message's own words stand in the prompt. The rest is the template's."""
    text, offset = codec.decode(prompt), len(codec.decode(prompt[:token]))
    place, searched = ", before the first message" if messages else "", 0
    for index, message in enumerate(messages):
        calls = message.get("tool_calls") or [{}]
        words = str(message.get("content") or "").strip() or calls[0].get("function", {}).get("name")
        if not words or (start := text.find(words, searched)) < 0:
            continue
        if offset < start - 1:  # a token may begin with the space before a word
            break
        searched = start + len(words)
        relation = "in" if offset <= searched or "tool_calls" in message else "just after"
        place = f", {relation} message {index + 1} of {len(messages)} ({message['role']})"
    return place
