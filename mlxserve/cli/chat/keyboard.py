"""Reads the user's input at the prompt, and the keys that are pressed while an answer streams."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.typeahead import clear_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from mlxserve.core.terminal import encodable
from mlxserve.launcher.retention import expire_history, history_path, open_history

_PROMPT = FormattedText([("bold ansigreen", ">>> ")])
_CONTINUED = FormattedText([("ansibrightblack", "... ")])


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
            with open_history(self._path, os.O_CREAT):
                super().store_string(encodable(string))


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("c-c", filter=~is_searching)
    @bindings.add("<sigint>")
    def clear_line(event: KeyPressEvent) -> None:
        event.current_buffer.cancel_completion()
        event.current_buffer.text = ""

    return bindings


class Keyboard:
    def __init__(self, home: Path, completer: Completer) -> None:
        self._session: PromptSession[str] = PromptSession(
            prompt_continuation=_CONTINUED,
            history=PrivateHistory(home),
            completer=completer,
            complete_while_typing=False,
            reserve_space_for_menu=4,
            key_bindings=_bindings(),
            enable_suspend=True,
        )

    def captured(self) -> contextlib.AbstractContextManager[None]:
        """Keys are not echoed into an answer, and Ctrl-C signals neither this process nor an engine."""
        return self._session.input.raw_mode()

    async def read(self, is_continued: bool = False) -> str:
        """Raises EOFError on Ctrl-D."""
        return await self._session.prompt_async(_CONTINUED if is_continued else _PROMPT)

    @contextlib.contextmanager
    def on_interrupt(self, stop: Callable[[], object]) -> Iterator[None]:
        """Calls `stop` on Ctrl-C, and keeps whatever else is typed or pasted for the next prompt."""
        keys, screen = self._session.input, self._session.output

        def read_keys() -> None:
            for press in keys.read_keys():
                if press.key == Keys.ControlC:
                    clear_typeahead(keys)
                    stop()
                else:
                    store_typeahead(keys, [press])
            if keys.closed:
                stop()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop)
        screen.enable_bracketed_paste()
        screen.flush()
        try:
            with keys.attach(read_keys):
                yield
        finally:
            loop.remove_signal_handler(signal.SIGINT)
            screen.disable_bracketed_paste()
            screen.flush()
