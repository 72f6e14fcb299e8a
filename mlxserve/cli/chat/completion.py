"""Tab completion of commands and their arguments."""

from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from mlxserve.cli.chat.commands import COMMANDS
from mlxserve.cli.chat.settings import ALLOWED


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if not document.text_before_cursor.startswith("/"):
            return
        typed, space, argument = document.text_before_cursor[1:].partition(" ")
        if not space:
            for name, command in COMMANDS.items():
                if name.startswith(typed):
                    yield Completion(name, -len(typed), display_meta=command.summary)
        elif typed in ("save", "load"):
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        elif typed in COMMANDS:
            for choice in COMMANDS[typed].choices:
                if choice.startswith(argument):
                    yield Completion(choice, -len(argument), display_meta=ALLOWED.get(choice))
