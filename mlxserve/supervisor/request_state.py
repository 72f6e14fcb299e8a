"""Keeps all that it takes to carry an open request on in another engine."""

import asyncio
from array import array
from collections.abc import Callable
from dataclasses import replace

from mlxserve.core.request import Logprobs, Output, Request

OnPrefill = Callable[[int], object]

MAX_UNREAD_TOKENS = 512
"""A sequence leaves the engine while this many of its outputs are unread."""
# The front's array, the engine's, and the one on its way through the socket, with the slack of its buffer.
_PROMPT_TOKEN_BYTES = 14
_SEQUENCE_BYTES = 7168
# Pixels are pickled and buffered on each side of the socket, for each copy of a prompt.
_PIXEL_COPIES = 4
# Each copy of a prompt works out the keys of its pages for itself, and keeps its own reply twice.
_KEY_BYTES_PER_TOKEN, _REPLY_TOKEN_BYTES = 1, 9
# An array has up to an eighth to spare. A prompt's logprobs are held thrice on each side of the socket.
_LOGPROB_ENTRY_BYTES, _PROMPT_LOGPROB_COPIES = 9, 6


def queued_bytes(request: Request, copies: int = 1) -> int:
    """Returns the most that the copies of one prompt hold in the engine, its socket and the supervisor.

    The front's packed prompt is included. The KV cache, and a grammar's text and state, are not.
    """
    prompt_tokens = len(request.prompt)
    each = _SEQUENCE_BYTES + _KEY_BYTES_PER_TOKEN * prompt_tokens + _REPLY_TOKEN_BYTES * request.max_tokens
    each += _PIXEL_COPIES * sum(len(tile.pixels) for tile in request.tiles)
    if request.logprobs is not None:
        # Those that were read are dropped once they are as many as may be unread.
        each += _LOGPROB_ENTRY_BYTES * (1 + request.logprobs) * min(request.max_tokens, 2 * MAX_UNREAD_TOKENS)
    if request.prompt_logprobs is not None:
        each += _PROMPT_LOGPROB_COPIES * _LOGPROB_ENTRY_BYTES * (1 + request.prompt_logprobs) * prompt_tokens
    return _PROMPT_TOKEN_BYTES * prompt_tokens + copies * each


class RequestState:
    """One open request and its unread outputs. All but the next are packed, as a slow client leaves many."""

    def __init__(self, request: Request | None, arrived_at: float) -> None:
        self.request = request
        """None for a caller that waits only for the model to load."""
        self.arrived_at = arrived_at
        self.generated = array("I")
        self.sent_as: int | None = None
        """Its id while an engine has it. Each sending gets a new one, so late outputs are not taken twice."""
        self.paused_at: float | None = None
        self.on_prefill: OnPrefill = lambda tokens: None
        self.crashes = 0
        """How many crashes of the engine it may have caused."""
        self._read = 0
        """How many of `generated` have been read."""
        self._head: Output | None = None
        self._latest: Output | None = None
        self._logprobs: Logprobs | None = None
        """Of the latest outputs behind the head."""
        self._error: Exception | None = None
        self._is_woken = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def unread(self) -> int:
        return len(self.generated) - self._read

    def remainder(self) -> Request:
        assert self.request is not None
        if not self.generated:
            return self.request
        # The prompt's logprobs came with the first output.
        return replace(self.request, generated=self.generated[:], prompt_logprobs=None)

    def put(self, item: Output | Exception | None) -> None:
        """Queue an output, or an error to raise once the outputs are read. None only wakes the reader."""
        if isinstance(item, Output):
            if not self.unread:
                self._head = item
            else:
                self._latest = item
                if item.logprob:
                    self._logprobs = self._logprobs or Logprobs()
                    self._logprobs.extend([item.logprob])
            self.generated.append(item.token)
        elif item is None:
            self._is_woken = True
        else:
            self._error = self._error or item
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next(self) -> Output | None:
        while not (self.unread or self._is_woken or self._error):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.unread:
            return self._take()
        if self._error and not self._is_woken:
            raise self._error
        self._is_woken = False
        return None

    def _take(self) -> Output:
        output, self._head = self._head or self._unpack(), None
        self._read += 1
        if not self.unread:
            self._latest = self._logprobs = None
        elif self._logprobs and len(self._logprobs) - self.unread >= MAX_UNREAD_TOKENS:
            self._logprobs = self._logprobs[-self.unread :]
        return output

    def _unpack(self) -> Output:
        assert self._latest is not None
        if self.unread == 1:
            return self._latest
        logprob = self._logprobs[-self.unread] if self._logprobs else None
        return replace(self._latest, token=self.generated[self._read], finish_reason=None, logprob=logprob)
