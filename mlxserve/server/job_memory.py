"""Reserves what a job holds in the front and the engine, before it is queued and as it grows.

The worst case is reserved at once where the client has asked for it: logprobs or several choices, up to its
own `max_tokens`. Any other reply may fill the whole context and almost never does, so it reserves as
it grows.
"""

import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace

from pydantic import BaseModel

from mlxserve.core.request import Request
from mlxserve.server.http.errors import ApiError
from mlxserve.server.job import Job
from mlxserve.server.memory import Reservation
from mlxserve.supervisor.request_state import MAX_UNREAD_TOKENS, queued_bytes

REQUEST_BYTES = 40 << 10
"""The connection, tasks and frames of an HTTP request."""
SEQUENCE_BYTES = 8 << 10
"""A sequence's task, reader and trace."""
WRITING_BYTES = 256 << 10
"""The pieces of a large reply that are being encoded or wait for the client."""
_SOCKET_BYTES = 80 << 10
_LOGPROB_ROWS_BYTES = 256 << 10
_BIAS_BYTES = 160
_ID_BYTES = 100
_CHOICE_BYTES = 2048
_OWN_PROMPT_TOKEN_BYTES = 5
# The engine, the supervisor and the readers of the text each keep something of a running reply's token.
_RUNNING_TOKEN_BYTES = 256
# The last events of a streamed response repeat its text four times, escaped, and each is then copied.
_RUNNING_CHAR_BYTES = 32
_KEPT_CHAR_BYTES = 4
_USUAL_TOKEN_CHARS = 4
_STEP_TOKENS = 64
_SMALL_OBJECT_BYTES = 128


def retained_bytes(root: object) -> int:
    """Return the size of some plain data with all that it holds. Call this in a thread."""
    total_bytes, seen, unvisited = 0, set[int](), [iter([root])]
    while unvisited:
        for value in unvisited[-1]:
            size_bytes, held = sys.getsizeof(value), _held_by(value)
            # Telling small values apart would take more memory than they do.
            if size_bytes > _SMALL_OBJECT_BYTES and not _is_new(value, seen):
                continue
            total_bytes += size_bytes + 8
            if held:
                unvisited.append(iter(held))
                break
        else:
            unvisited.pop()
    return total_bytes


def _is_new(value: object, seen: set[int]) -> bool:
    is_new = id(value) not in seen
    seen.add(id(value))
    return is_new


def _held_by(value: object) -> Sequence[object]:
    if isinstance(value, str | int | float | None):
        return ()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, BaseModel):
        return [vars(value)]
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return ()


async def hold(
    reservation: Reservation, name: str, size_bytes: int, remedy: str, running: bool = False
) -> None:
    """Reserve memory, or raise an ApiError that also says how to need less."""
    try:
        await reservation.hold(name, size_bytes, running=running)
    except ApiError as error:
        raise ApiError(f"{error} {remedy}", code=error.code, status=error.status) from None


def _packed_bytes(top_count: int | None) -> int:
    """Return the size of one token's packed logprobs, with its id and offset and an array's spare room."""
    return 0 if top_count is None else 20 + 9 * top_count


def _prompt_bytes(request: Request, copies: int) -> int:
    """Return what the unfinished choices of one prompt hold, apart from their replies."""
    if not copies:
        return 0
    # Only logprobs take much while they are unread. The rest of a long reply is reserved as it is made.
    most_tokens = _STEP_TOKENS if request.logprobs is None else 2 * MAX_UNREAD_TOKENS
    shared_bytes = len(request.sampling.logit_bias) * _BIAS_BYTES + 2 * sys.getsizeof(request.grammar)
    own_bytes = SEQUENCE_BYTES + sys.getsizeof(request.cache_salt) + _ID_BYTES * len(request.stop_token_ids)
    clamped = replace(request, max_tokens=min(request.max_tokens, most_tokens))
    return queued_bytes(clamped, copies) + shared_bytes + copies * own_bytes


class JobMemory:
    """Keeps the parts "queue" and "reply" of a request's reservation in step with its choices."""

    def __init__(self, reservation: Reservation, job: Job, parsed_bytes: int) -> None:
        """`parsed_bytes` is what the front keeps of the request."""
        self._reservation = reservation
        self._job = job
        copies = job.choices_per_prompt
        self._asks_for_more = len(job.requests) > 1 or job.requests[0].logprobs is not None
        self._writing_bytes = WRITING_BYTES if self._asks_for_more else _SOCKET_BYTES
        self._writing_bytes += _LOGPROB_ROWS_BYTES if job.requests[0].logprobs else 0
        self._unfinished = [copies] * (len(job.requests) // copies)
        self._queue_bytes = (
            REQUEST_BYTES + parsed_bytes + sum(_prompt_bytes(each, copies) for each in job.requests[::copies])
        )
        self._reply_bytes = [self._planned_bytes(request) for request in job.requests]

    async def reserve_queue(self) -> None:
        await hold(self._reservation, "queue", self._queue_bytes, self._remedy())

    async def reserve(self) -> None:
        """Raise ApiError if the job does not fit."""
        await self.reserve_queue()
        if self._asks_for_more:
            await hold(self._reservation, "reply", self._total_reply_bytes(), self._remedy())

    async def grow(self, choice: int, tokens: int, chars: int) -> int:
        """Reserve more for a choice that has made so much, and return how many tokens it may then have."""
        request = self._job.requests[choice]
        covered_tokens = min(tokens + max(_STEP_TOKENS, tokens // 8), request.max_tokens)
        chars = max(chars * covered_tokens // tokens, covered_tokens * _USUAL_TOKEN_CHARS)
        self._reply_bytes[choice] = (
            max(self._planned_bytes(request), self._kept_bytes(request, covered_tokens, chars))
            + len(request.prompt) * _OWN_PROMPT_TOKEN_BYTES
            + covered_tokens * _RUNNING_TOKEN_BYTES
            + chars * _RUNNING_CHAR_BYTES
        )
        await hold(self._reservation, "reply", self._total_reply_bytes(), self._remedy(), running=True)
        return covered_tokens

    def finish(self, choice: int, tokens: int, chars: int) -> None:
        """Give back all of a choice but what the reply keeps of it."""
        request, prompt = self._job.requests[choice], choice // self._job.choices_per_prompt
        copies = self._unfinished[prompt] = self._unfinished[prompt] - 1
        self._queue_bytes -= _prompt_bytes(request, copies + 1) - _prompt_bytes(request, copies)
        self._reservation.try_hold("queue", self._queue_bytes)
        if any(self._unfinished):  # what the last one has reserved is left for writing the reply
            kept_bytes = self._kept_bytes(request, tokens, chars)
            self._reply_bytes[choice] = min(kept_bytes, self._reply_bytes[choice])
            self._reservation.try_hold("reply", self._total_reply_bytes())

    def _total_reply_bytes(self) -> int:
        return self._writing_bytes + sum(self._reply_bytes)

    def _planned_bytes(self, request: Request) -> int:
        if not self._asks_for_more:
            return 0
        tokens = request.max_tokens if self._job.has_limit else min(_STEP_TOKENS, request.max_tokens)
        return self._kept_bytes(request, tokens, tokens * _USUAL_TOKEN_CHARS)

    def _kept_bytes(self, request: Request, tokens: int, chars: int) -> int:
        """Return what a reply that is not streamed keeps of a choice until it has been sent."""
        if self._job.reply_format.streamed:
            return 0
        scores_bytes = len(request.prompt) * _packed_bytes(request.prompt_logprobs)
        return (
            _CHOICE_BYTES + tokens * _packed_bytes(request.logprobs) + chars * _KEPT_CHAR_BYTES + scores_bytes
        )

    def _remedy(self) -> str:
        job, first = self._job, self._job.requests[0]
        lowered = [
            name
            for name, applies in (
                ("n", job.choices_per_prompt > 1),
                ("the number of prompts", len(self._unfinished) > 1),
                ("the number of logprobs", bool(first.logprobs)),
                ("the size of logit_bias", bool(first.sampling.logit_bias)),
                ("max_tokens", first.max_tokens > 1),
            )
            if applies
        ]
        return f"To need less, lower {', '.join(lowered)}{' or ' * bool(lowered)}the length of the prompt."
