"""Runs the front's heavy work in threads, so that it waits only for work of its own size.

Work is classed by its size, and each class has its own threads, which go round the clients. Work that
proves larger or slower than its class moves up. If that class is busy, the work is stopped and begun again
in its turn, so that it holds no memory while it waits.
"""

import asyncio
import contextvars
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from mlxserve.core.units import MIB
from mlxserve.server.memory import reservation_of
from mlxserve.server.record import record_of
from mlxserve.text.cancellation import Work, WorkCancelled, current_work

SMALL_BYTES = 32 << 10
LARGE_BYTES = MIB
CLASSES = ((SMALL_BYTES, 0.1, 2), (LARGE_BYTES, 2.0, 2), (math.inf, 20.0, 1), (math.inf, math.inf, 1))
"""For each class: the largest size, the most processor seconds, and the number of threads."""
_PART = "prepare"

_T = TypeVar("_T")


class _Queue:
    """The threads of one class, and the work that waits for them by client."""

    def __init__(self, most_bytes: float, most_seconds: float, threads: int) -> None:
        self.most_bytes = most_bytes
        self.most_seconds = most_seconds
        self._free = threading.Semaphore(threads)
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def try_enter(self) -> bool:
        """Take a place if one is free, which it never is while others wait. Any thread may call this."""
        return self._free.acquire(blocking=False)

    async def enter(self, client: str) -> None:
        if self.try_enter():
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(client, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        """Pass a place to the first client in line, which then goes to the back."""
        while self._waiting:
            client = next(iter(self._waiting))
            turns = self._waiting.pop(client)
            while turns and turns[0].cancelled():
                turns.popleft()
            if turns:
                turns.popleft().set_result(None)
                if turns:
                    self._waiting[client] = turns
                return
        self._free.release()


class Workers:
    """The queues and their threads. asyncio's own pool is left to the rest of the server."""

    def __init__(self) -> None:
        self.queues = [_Queue(*limits) for limits in CLASSES]
        self.pool = ThreadPoolExecutor(sum(threads for *_, threads in CLASSES), "mlxserve-worker")

    def rank_of(self, size_bytes: int) -> int:
        return next(rank for rank, queue in enumerate(self.queues) if size_bytes <= queue.most_bytes)


class _Task:
    """One piece of work, with the class and the memory that its attempts have shown it to need."""

    def __init__(self, request: Request, size_bytes: int, memory_bytes: int) -> None:
        self._workers: Workers = request.app.state.workers
        self._record = record_of(request)
        self._reservation = reservation_of(request)
        self._loop = asyncio.get_running_loop()
        self._given = size_bytes, memory_bytes
        self._rank = self._workers.rank_of(size_bytes)
        self._needed_bytes = memory_bytes

    async def run(self, work: Callable[[], _T]) -> _T:
        while True:
            self._queue = self._workers.queues[self._rank]
            await self._queue.enter(self._record.client)
            self.kept_bytes = 0
            try:
                await self._hold(self._needed_bytes)
                result = await self._attempt(work)
                await self._hold(self.kept_bytes)
                return result
            except BaseException as error:
                await self._hold(0)
                if not isinstance(error, WorkCancelled):
                    raise
            finally:
                self._queue.leave()

    async def _hold(self, size_bytes: int) -> None:
        if self._needed_bytes:  # other work leaves alone what the request's preparation kept
            await self._reservation.hold(_PART, size_bytes)

    async def _attempt(self, work: Callable[[], _T]) -> _T:
        control = Work(self._record.cache_scope, self._check_time)
        context = contextvars.copy_context()
        context.run(current_work.set, control)
        context.run(_current_task.set, self)
        future = self._loop.run_in_executor(self._workers.pool, context.run, self._call, work)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            control.is_cancelled = True
            # The place and the memory are taken until the thread has stopped.
            await asyncio.wait([future])
            future.exception()
            raise

    def _call(self, work: Callable[[], _T]) -> _T:
        self._size_bytes, self._memory_bytes = self._given
        self._began_at = time.thread_time()
        try:
            return work()
        except BaseException as error:
            # A traceback would keep all that the work had built, beyond its reservation.
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise

    def _check_time(self) -> None:
        if time.thread_time() - self._began_at > self._queue.most_seconds:
            self._move_up(self._rank + 1)

    def add(self, size_bytes: int, memory_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._memory_bytes += memory_bytes
        self._needed_bytes = max(self._needed_bytes, self._memory_bytes)
        if (rank := self._workers.rank_of(self._size_bytes)) > self._rank:
            self._move_up(rank)
        if not self._reservation.try_hold(_PART, self._needed_bytes):
            raise WorkCancelled

    def _move_up(self, rank: int) -> None:
        self._rank, queue = rank, self._workers.queues[rank]
        if not queue.try_enter():
            raise WorkCancelled
        self._loop.call_soon_threadsafe(self._queue.leave)
        self._queue = queue


_current_task: contextvars.ContextVar[_Task] = contextvars.ContextVar("current_task")


async def run_in_thread(
    request: Request, size_bytes: int, work: Callable[[], _T], *, memory_bytes: int = 0
) -> _T:
    """Return the result of `work`, which runs in its turn, with `memory_bytes` reserved while it does.

    `size_bytes` is the length of the text or JSON that it handles. At any `cancellation.check`, the work
    stops if this call is cancelled, and may be stopped to be begun again.
    """
    return await _Task(request, size_bytes, memory_bytes).run(work)


def add_cost(size_bytes: int, memory_bytes: int) -> None:
    """Add to the size and the memory of this thread's work, before it does what they stand for."""
    if task := _current_task.get(None):
        task.add(size_bytes, memory_bytes)


def keep_reserved(memory_bytes: int) -> None:
    """Leave this much of the memory of this thread's work reserved, for what its result holds."""
    if task := _current_task.get(None):
        task.kept_bytes += memory_bytes
