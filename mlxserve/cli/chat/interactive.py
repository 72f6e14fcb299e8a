"""Runs the chat on a terminal: it reads a line, then runs a command or streams an answer."""

import asyncio
import time
from pathlib import Path

from rich.console import Console
from rich.theme import Theme

from mlxserve.cli.chat.answer import Answer
from mlxserve.cli.chat.commands import CommandCompleter, Session, run_command
from mlxserve.cli.chat.conversation import ChatEntry
from mlxserve.cli.chat.keyboard import Keyboard
from mlxserve.cli.chat.view import AnswerView
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import Endpoint, RemoteModel

# rich's own styles for code assume a dark terminal.
_THEME = Theme({"markdown.code": "bold cyan", "markdown.code_block": "none"})


class InteractiveChat:
    def __init__(self, endpoint: Endpoint, model: RemoteModel, home: Path) -> None:
        self._endpoint = endpoint
        self._session = Session(Console(theme=_THEME), model)
        self._keyboard = Keyboard(home, CommandCompleter())

    async def run(self) -> None:
        session = self._session
        with self._keyboard.captured():
            session.say(f"Chatting with {session.model.name} at {self._endpoint.url}", "bold")
            session.say("/help lists the commands. Ctrl-C stops an answer and Ctrl-D leaves.\n", "dim")
            while True:
                try:
                    line = await self._keyboard.read()
                    if not line.strip():
                        continue
                    if not run_command(session, line):
                        await self._ask(line.strip("\n"))
                except UserError as error:
                    session.say(str(error), "red")
                except EOFError:
                    return
                session.say("")

    async def _ask(self, question: str) -> None:
        session = self._session
        answer = Answer(time.perf_counter())
        complete = False
        try:
            complete = await self._stream(question, answer)
            if complete:
                self._show_figures(answer)
            else:
                session.say("Stopped.", "yellow")
        except UserError as error:
            session.say(str(error), "red")
        # A question without an answer stays out: many templates refuse two user turns in a row.
        if answer.content.strip():
            reply = ChatEntry("assistant", answer.content, answer.reasoning)
            session.conversation.messages += [ChatEntry("user", question), reply]
            if not complete:
                session.say("The answer so far is kept, so you can ask the model to go on.", "dim")
        else:
            session.say("No answer came. The conversation is as it was; Up brings your message back.", "dim")

    async def _stream(self, question: str, answer: Answer) -> bool:
        """Stream one answer. Returns False if the user stopped it."""
        session = self._session
        view = AnswerView(session.console)
        stream = asyncio.create_task(
            self._endpoint.stream(
                session.model,
                session.conversation.request(question),
                lambda chunk: view.add(*answer.add(chunk, time.perf_counter())),
            )
        )
        with self._keyboard.on_interrupt(stream.cancel), view:
            async with asyncio.TaskGroup() as tasks:
                animation = tasks.create_task(view.animate())
                await asyncio.wait([stream])
                animation.cancel()
        if stream.cancelled():
            return False
        stream.result()
        return True

    def _show_figures(self, answer: Answer) -> None:
        context_tokens = self._session.model.context_tokens
        self._session.say(f"\n{answer.figures(context_tokens)}", "dim")
        if reason := answer.why_cut(context_tokens):
            self._session.say(reason, "yellow")
