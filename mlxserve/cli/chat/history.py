"""What the user typed in earlier chats."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory

from mlxserve.cli.chat.safe_text import encodable


class PrivateHistory(FileHistory):
    """Only its owner can read the file. Where it cannot be written, history lasts as long as the chat."""

    def __init__(self, home: Path) -> None:
        self._path = home / "chat_history"
        super().__init__(self._path)

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                os.fchmod(file.fileno(), 0o600)
            super().store_string(encodable(string))
