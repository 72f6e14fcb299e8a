"""Reads the question that a pipe or a file brings on standard input."""

import select
import sys
import threading
from concurrent.futures import Future, wait

from mlxserve.checkpoint.files import decode_text
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

_MOST_BYTES = 16 * MIB
_NOTICE_SECONDS = 3


def is_piped() -> bool:
    """A stream that the shell closed is None, and counts as an empty pipe."""
    return not (sys.stdin and sys.stdin.isatty())


class PipedInput:
    """Reads standard input to its end on a thread, so that a server can start or run meanwhile."""

    def __init__(self) -> None:
        self.data: Future[bytes] = Future()
        threading.Thread(target=self._read, name="input", daemon=True).start()

    def has_question(self, wait_seconds: float | None = 0) -> bool:
        """Return whether the input has ended with something in it."""
        return bool(wait([self.data], wait_seconds).done and self.data.result().strip())

    def question(self, prompt: str | None) -> str:
        """Wait for the input's end, and return it with the PROMPT behind it."""
        if not wait([self.data], _NOTICE_SECONDS).done and prompt is not None:
            print("Waiting for the input to end. If there is none, add </dev/null.", file=sys.stderr)
        if len(data := self.data.result()) > _MOST_BYTES:
            raise UserError(f"The input is over {_MOST_BYTES // MIB} MiB. Send less.")
        parts = (part.strip("\n") for part in (decode_text("The input", data), prompt or "") if part.strip())
        if not (question := "\n\n".join(parts)):
            raise UserError("The input is empty. Pipe a question in, or run the chat on a terminal.")
        return question

    def _read(self) -> None:
        data = bytearray()
        try:
            # Past the buffer, whose lock Python would wait for at exit.
            stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if sys.stdin else None
            while stream and len(data) <= _MOST_BYTES and (piece := stream.read(MIB)) != b"":
                if piece is None:  # another program has made the pipe non-blocking
                    select.select([stream], [], [])
                data += piece or b""
        except OSError:  # nohup leaves an input that cannot be read
            pass
        self.data.set_result(bytes(data))
