"""The prompt, and the keys that are pressed while an answer streams."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.input.typeahead import clear_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from mlxserve.cli.chat.history import PrivateHistory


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
            [("bold ansigreen", ">>> ")],
            prompt_continuation=[("ansibrightblack", "... ")],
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

    async def read(self) -> str:
        """Raises EOFError on Ctrl-D."""
        return await self._session.prompt_async()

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
