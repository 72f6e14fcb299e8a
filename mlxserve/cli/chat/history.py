"""What the user typed in earlier chats."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory

from mlxserve.cli.chat.history_file import expire_history, history_path, opened
from mlxserve.cli.chat.safe_text import encodable


class PrivateHistory(FileHistory):
    """Only its owner can read the file. Where it cannot be written, history lasts as long as the chat."""

    def __init__(self, home: Path) -> None:
        expire_history(home)
        self._path = history_path(home)
        super().__init__(self._path)

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with opened(self._path, os.O_CREAT):
                super().store_string(encodable(string))
