"""The other end of a link, watched by threads: MLX waits for ever for a rank that has stopped."""

import contextlib
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from mlxserve.runtime.ranks.link import Link
from mlxserve.runtime.ranks.messages import Dismissal, Heartbeat, Message
from mlxserve.runtime.unwiring import unwire_now

BEAT_SECONDS = 0.5
# Loading holds Python's lock for longer than serving ever does.
_LOADING_SILENCE_SECONDS = 20

_ending = threading.Lock()


def end_process(words: str, status: int) -> NoReturn:
    """From any thread, whatever the main one is stuck in. The first caller's words are the last output."""
    _ending.acquire()
    with contextlib.suppress(OSError):
        errors, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)  # MLX's threads complain of a lost rank too
        os.dup2(nowhere, 2)
        os.write(errors, f"\n{words}\n".encode(errors="replace"))
    try:
        unwire_now()
    finally:
        os._exit(status)


class Peer:
    def __init__(
        self,
        link: Link,
        collectives: Callable[[], int],
        on_lost: Callable[[str], None],
        on_dismissal: Callable[[Dismissal], None],
    ) -> None:
        """One of the last two is called, once, on another thread."""
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.heartbeat = Heartbeat(0, 0)
        """Its latest."""
        self.silence_seconds: float = _LOADING_SILENCE_SECONDS
        """After which it is lost."""
        self._link = link
        self._collectives = collectives
        self._on_lost, self._on_dismissal = on_lost, on_dismissal
        self._is_over = False
        for work in (self._listen, self._beat):
            threading.Thread(target=work, name="peer", daemon=True).start()

    def send(self, message: Message) -> None:
        # The listening thread notices too, and knows better why.
        with contextlib.suppress(OSError):
            self._link.send(message)

    def dismiss(self, reason: str | None = None) -> None:
        self._is_over = True
        self.send(Dismissal(reason))

    def _beat(self) -> None:
        while not self._is_over:
            self.send(Heartbeat(self._collectives(), time.process_time()))
            time.sleep(BEAT_SECONDS)

    def _listen(self) -> None:
        try:
            dismissal = self._read_until_dismissed()
        except OSError as error:
            if not self._is_over:
                self._on_lost("its connection closed" if error.errno else str(error))
        else:
            self._on_dismissal(dismissal)

    def _read_until_dismissed(self) -> Dismissal:
        # Counted wait by wait, so that time in which this side was suspended or asleep does not count.
        silent_seconds = 0.0
        while silent_seconds < self.silence_seconds:
            silent_seconds += BEAT_SECONDS
            if not select.select([self._link], [], [], BEAT_SECONDS)[0]:
                continue
            silent_seconds = 0
            for message in self._link.receive():
                if isinstance(message, Dismissal):
                    return message
                if isinstance(message, Heartbeat):
                    self.heartbeat = message
                else:
                    self.inbox.put(message)
        raise TimeoutError(f"it was silent for {silent_seconds:.0f} s, so it is suspended or cut off")
