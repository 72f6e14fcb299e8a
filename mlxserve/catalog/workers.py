"""Runs the downloads of several files side by side."""

import queue
import threading
import time
from collections.abc import Callable, Sequence

_THREADS = 4
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5


def run_side_by_side(
    jobs: Sequence[Callable[[], None]], cancelled: threading.Event, poll: Callable[[], None]
) -> None:
    """Runs the jobs on a few threads, and calls `poll` on this one meanwhile.

    The first failure, or Ctrl-C, sets `cancelled` and is raised. A job must then end at its next step.
    The threads are daemons, unlike those of an executor, so that one that waits on a silent connection does
    not hold up the exit.
    """
    waiting = iter(jobs)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    lock = threading.Lock()

    def work() -> None:
        try:
            while not cancelled.is_set():
                with lock:
                    job = next(waiting, None)
                if job is None:
                    break
                job()
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    threads = [threading.Thread(target=work, name="download", daemon=True) for _ in jobs[:_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            if error := _next_outcome(outcomes, poll):
                raise error
    except BaseException:
        cancelled.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
        raise


def _next_outcome(
    outcomes: queue.SimpleQueue[BaseException | None], poll: Callable[[], None]
) -> BaseException | None:
    while True:
        try:
            return outcomes.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            poll()
