"""Runs the front's heavy work in threads, so that it waits only for work of its own size.

Work is classed by its size, and each class has its own threads, which serve the clients in turn. Work that
proves larger or slower than its class moves up. If that class is busy, the work is stopped and begun again in
its turn, so that it holds no memory while it waits.
"""

import asyncio
import contextvars
import math
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from starlette.requests import Request

from mlxserve.core.units import MIB
from mlxserve.server.memory import reservation_of
from mlxserve.server.monitoring.record import record_of
from mlxserve.text.cancellation import RequestWork, WorkCancelled, check, current_work

SMALL_BYTES = 32 << 10
LARGE_BYTES = MIB
CLASSES = ((SMALL_BYTES, 0.1, 2), (LARGE_BYTES, 2.0, 2), (math.inf, 20.0, 1), (math.inf, math.inf, 1))
"""For each class: the largest size, the most processor seconds, and the number of threads."""
_PART = "prepare"
_POLL_SECONDS = 0.05
# After each system call the event loop waits this long for a busy thread. Python's default is five times it.
_SWITCH_SECONDS = 0.001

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
        sys.setswitchinterval(_SWITCH_SECONDS)

    def tier_of(self, size_bytes: int) -> int:
        return next(tier for tier, queue in enumerate(self.queues) if size_bytes <= queue.most_bytes)


class _Task:
    """One piece of work, with the class that its attempts have shown it to need."""

    def __init__(self, request: Request, size_bytes: int, memory_bytes: int) -> None:
        self._workers: Workers = request.app.state.workers
        self._record = record_of(request)
        self._reservation = reservation_of(request)
        self._loop = asyncio.get_running_loop()
        self._given_size_bytes = size_bytes
        self._memory_bytes = memory_bytes
        self._tier = self._workers.tier_of(size_bytes)

    async def run(self, work: Callable[[], _T]) -> _T:
        while True:
            self._queue = self._workers.queues[self._tier]
            await self._queue.enter(self._record.client)
            self._size_bytes = self._given_size_bytes
            try:
                await self._reservation.hold(_PART, self._memory_bytes)
                return await self._attempt(work)
            except WorkCancelled:
                continue  # it has moved up to a class that is busy
            finally:
                self._reservation.try_hold(_PART, 0)
                self._queue.leave()

    async def _attempt(self, work: Callable[[], _T]) -> _T:
        control = RequestWork(self._record.cache_scope, pause=self._check_time, hold=self._hold_more)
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
            self._move_up(self._tier + 1)

    def add_size(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if (tier := self._workers.tier_of(self._size_bytes)) > self._tier:
            self._move_up(tier)

    def _hold_more(self, more_bytes: int) -> None:
        total_bytes = self._memory_bytes + more_bytes
        if self._reservation.try_hold(_PART, total_bytes):
            return
        holding = asyncio.run_coroutine_threadsafe(self._reservation.hold(_PART, total_bytes), self._loop)
        try:
            while not wait([holding], _POLL_SECONDS).done:
                check()
            holding.result()
        finally:
            holding.cancel()

    def _move_up(self, tier: int) -> None:
        self._tier, queue = tier, self._workers.queues[tier]
        if not queue.try_enter():
            raise WorkCancelled
        self._loop.call_soon_threadsafe(self._queue.leave)
        self._queue = queue


_current_task: contextvars.ContextVar[_Task] = contextvars.ContextVar("current_task")


async def run_in_thread(
    request: Request, size_bytes: int, work: Callable[[], _T], *, memory_bytes: int = 0
) -> _T:
    """Return the result of `work`, which runs in its turn, with `memory_bytes` reserved while it does.

    `size_bytes` is the length of the text or JSON that it handles. The work may reserve more memory with
    `cancellation.reserve`. At any `cancellation.check` it stops if this call is cancelled, and may be stopped
    to be begun again.
    """
    return await _Task(request, size_bytes, memory_bytes).run(work)


def add_size(size_bytes: int) -> None:
    """Class this thread's work anew, as it has found that it must handle so many more bytes."""
    if task := _current_task.get(None):
        task.add_size(size_bytes)
