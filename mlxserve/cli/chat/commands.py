"""Holds the state of a chat on a terminal, and its slash commands. One that fails changes nothing."""

import copy
import difflib
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from rich.console import Console
from rich.text import Text

from mlxserve.cli.chat import saved
from mlxserve.cli.chat.conversation import ALLOWED, ChatSettings, ChatState, setting_name
from mlxserve.cli.chat.images import image_url
from mlxserve.cli.chat.view import AnswerView
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_prose
from mlxserve.launcher.client import RemoteModel

RESET = "reset"
_OVERWRITE = "--overwrite"
_THINKING = {"on": True, "off": False, RESET: None}
_SHOWN = ("info", "system", "parameters")
_COMMAND = re.compile(r"/([A-Za-z]+|\?|$)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"": "help", "?": "help", "quit": "exit", "bye": "exit"}
_KEYS = {
    "Alt-Enter, or Esc Enter": "Start a new line. A paste is one message.",
    '"""': "Begin a message of several lines, and end it.",
    "Up, Down, Ctrl-R": "Recall or search what you typed before.",
    "Tab": "Complete a command, a setting or a path.",
    "Ctrl-C": "Stop the answer, or clear the line.",
    "Ctrl-D": "Leave.",
}


@dataclass(slots=True)
class Session:
    console: Console
    model: RemoteModel
    conversation: ChatState = field(default_factory=ChatState)
    path: Path | None = None
    """Where this conversation was last saved or loaded."""
    copies: list[ChatState] = field(default_factory=list)
    """This conversation as it was each time that it was saved or loaded. /save may replace any of them."""
    follow_up: tuple[Literal["model", "retry", "show"], str] | None = None
    """A command that needs the endpoint leaves its name and its argument here, for the chat to carry out."""

    def say(self, text: str, style: str = "") -> None:
        # The terminal does the wrapping, so that a long path can be copied whole.
        self.console.print(Text(printable_prose(text), style=style), soft_wrap=True)


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if not document.text_before_cursor.startswith("/"):
            return
        typed, space, argument = document.text_before_cursor[1:].partition(" ")
        if not space:
            for name, command in COMMANDS.items():
                if name.startswith(typed):
                    yield Completion(name, -len(typed), display_meta=command.summary)
        elif typed in ("save", "load", "image"):
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        elif typed in COMMANDS:
            for choice in COMMANDS[typed].choices:
                if choice.startswith(argument):
                    yield Completion(choice, -len(argument), display_meta=ALLOWED.get(choice))


@dataclass(frozen=True, slots=True)
class Command:
    run: Callable[[Session, str], None]
    arguments: str
    summary: str
    choices: tuple[str, ...] = ()


def run_command(session: Session, line: str) -> bool:
    """Run a slash command. Returns False if the line is a message, and raises EOFError to leave."""
    match = _COMMAND.fullmatch(line.rstrip())
    if not match:
        return False
    typed, argument = match[1], match[2] or ""
    name = _ALIASES.get(typed.lower(), typed.lower())
    command = COMMANDS.get(name)
    if command is None and os.path.exists(f"/{typed}"):
        return False
    if command is None:
        guess = "".join(f" Did you mean /{near}?" for near in difflib.get_close_matches(name, COMMANDS, 1))
        raise UserError(
            f"Unknown command /{typed}.{guess} /help lists them. To send it as a message, start with a space."
        )
    if argument and not command.arguments:
        raise UserError(f"/{name} takes nothing after it. To send it as a message, start with a space.")
    command.run(session, argument)
    return True


def typed_path(text: str) -> Path:
    """Read a path that is bare, quoted, or escaped as a terminal does for a dropped file."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    if len(words) == 1 and (text[0] in "'\"" or "\\" in text):
        text = words[0]
    if not text or "\0" in text or "\n" in text:
        raise UserError("Give the path of one file, such as ~/chat.json.")
    return Path(os.path.expanduser(text))


def _help(session: Session, argument: str) -> None:
    commands = {f"/{name} {command.arguments}": command.summary for name, command in COMMANDS.items()}
    width = max(map(len, commands | _KEYS))
    tables = ["\n".join(f"{k:<{width}}  {v}" for k, v in rows.items()) for rows in (commands, _KEYS)]
    session.say("\n\n".join(tables))


def _clear(session: Session, argument: str) -> None:
    session.conversation.messages.clear()
    session.conversation.next_images.clear()
    session.path, session.copies = None, []
    session.say("Cleared the conversation. The system prompt and settings stay.")


def _system(session: Session, argument: str) -> None:
    if argument:
        session.conversation.system = "" if argument == RESET else argument
    system = session.conversation.system
    session.say(f"System prompt: {system}" if system else "No system prompt is set.")


def _set(session: Session, argument: str) -> None:
    conversation = session.conversation
    names = list(ALLOWED)
    match argument.replace("=", " ").split():
        case []:
            pass
        case [word] if word == RESET:
            conversation.settings = ChatSettings()
        case [name]:
            names = [setting_name(name)]
        case [name, value]:
            names = [setting_name(name)]
            conversation.settings = conversation.settings.changed(names[0], None if value == RESET else value)
        case _:
            raise UserError("Give one name and one value, such as /set temperature 0.7.")
    width = max(map(len, names))
    for name in names:
        session.say(f"{name:<{width}} = {conversation.settings.chosen().get(name, 'default')}")


def _think(session: Session, argument: str) -> None:
    conversation = session.conversation
    if not argument:
        # Models that can think do so unless told not to.
        conversation.thinking = conversation.thinking is False
    elif argument.lower() in _THINKING:
        conversation.thinking = _THINKING[argument.lower()]
    else:
        raise UserError(f"/think takes on, off or {RESET}, not {argument}.")
    states = {True: "on, if the model can think", False: "off", None: "left to the model"}
    session.say(f"Thinking is {states[conversation.thinking]}.")


def _save(session: Session, argument: str) -> None:
    argument, overwrites = re.subn(rf"^{_OVERWRITE}(\s+|$)|\s+{_OVERWRITE}$", "", argument)
    path = (
        typed_path(argument) if argument else session.path or Path(time.strftime("chat-%Y%m%d-%H%M%S.json"))
    )
    if not overwrites and (earlier := saved.occupant(path)) and earlier not in session.copies:
        raise UserError(
            f"{path} holds another chat, so it was left alone. Choose another name, or replace it with "
            f"/save {_OVERWRITE} {path}"
        )
    saved.save(path, session.conversation, session.model.name)
    session.path = path
    session.copies.append(saved.load(path))
    session.say(f"Saved {len(session.conversation.messages)} messages to {path}")


def _load(session: Session, argument: str) -> None:
    path = typed_path(argument)
    conversation = saved.load(path)
    conversation.response_format, session.conversation = session.conversation.response_format, conversation
    session.path, session.copies = path, [copy.deepcopy(conversation)]
    if conversation.system:
        _system(session, "")
    for message in conversation.messages:
        if message.role == "user":
            session.say(f"You: {'[image] ' * len(message.images)}{message.content}", "bold")
        else:
            with AnswerView(session.console) as view:
                view.add(message.reasoning, message.content)
            session.say("")
    session.say(f"Loaded {len(conversation.messages)} messages from {path}")


def _image(session: Session, argument: str) -> None:
    images = session.conversation.next_images
    if argument == RESET:
        images.clear()
    elif argument:
        images.append(image_url(typed_path(argument)))
    session.say(f"Images for the next message: {len(images)}")


def _model(session: Session, argument: str) -> None:
    session.follow_up = ("model", argument)


def _retry(session: Session, argument: str) -> None:
    session.follow_up = ("retry", "")


def _show(session: Session, argument: str) -> None:
    if argument and argument not in _SHOWN:
        raise UserError(f"/show takes {', '.join(_SHOWN)} or nothing, not {argument}.")
    if argument in ("", "system"):
        _system(session, "")
    if argument in ("", "parameters"):
        _set(session, "")
    if argument in ("", "info"):
        session.follow_up = ("show", "")


def _exit(session: Session, argument: str) -> None:
    raise EOFError


COMMANDS = {
    "help": Command(_help, "", "Show the commands and keys."),
    "clear": Command(_clear, "", "Start a new conversation."),
    "image": Command(_image, "[FILE|reset]", "Send an image with the next message. Or drag the file in."),
    "retry": Command(_retry, "", "Answer the last message again."),
    "model": Command(_model, "[NAME]", "List the models, or go on with another."),
    "show": Command(_show, "[info|system|parameters]", "Show the model and the settings.", _SHOWN),
    "system": Command(_system, "[TEXT|reset]", "Show, set or remove the system prompt.", (RESET,)),
    "set": Command(_set, "[NAME] [VALUE|reset]", "Show, change or reset the settings.", (*ALLOWED, RESET)),
    "think": Command(_think, "[on|off|reset]", "Switch the model's thinking.", tuple(_THINKING)),
    "save": Command(_save, f"[{_OVERWRITE}] [FILE]", "Save the conversation and its settings."),
    "load": Command(_load, "FILE", "Go on with a saved conversation."),
    "exit": Command(_exit, "", "Leave."),
}
