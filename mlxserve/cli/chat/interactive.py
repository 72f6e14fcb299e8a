"""Runs the chat on a terminal: it reads a line, then runs a command or streams an answer."""

import asyncio
import re
import time
from pathlib import Path

from rich.console import Console
from rich.theme import Theme

from mlxserve.cli.chat.answer import Answer
from mlxserve.cli.chat.commands import CommandCompleter, Session, run_command
from mlxserve.cli.chat.conversation import ChatEntry, ChatState
from mlxserve.cli.chat.images import dropped_images, image_url
from mlxserve.cli.chat.keyboard import Keyboard
from mlxserve.cli.chat.view import AnswerView
from mlxserve.cli.table import table
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import Endpoint, RemoteModel

# rich's own styles for code assume a dark terminal.
_THEME = Theme({"markdown.code": "bold cyan", "markdown.code_block": "none"})
_QUOTES = '"""'
_OPENING_QUOTES = re.compile(rf"(/system\s+)?{_QUOTES}")


class InteractiveChat:
    def __init__(self, endpoint: Endpoint, model: RemoteModel, home: Path, state: ChatState) -> None:
        self._endpoint = endpoint
        self._session = Session(Console(theme=_THEME), model, state)
        self._unanswered: ChatEntry | None = None
        self._keyboard = Keyboard(home, CommandCompleter())

    async def run(self) -> None:
        session = self._session
        with self._keyboard.captured():
            session.say(f"Chatting with {session.model.name} at {self._endpoint.url}", "bold")
            session.say("/help lists the commands. Ctrl-C stops an answer and Ctrl-D leaves.\n", "dim")
            while True:
                try:
                    line = await self._read()
                    if not line.strip():
                        continue
                    if run_command(session, line):
                        await self._follow_up()
                    else:
                        await self._ask(await self._message(line.strip("\n")))
                except UserError as error:
                    session.say(str(error), "red")
                except EOFError:
                    return
                session.say("")

    async def _read(self) -> str:
        """Read a line, or all the lines between two triple quotes."""
        line = await self._keyboard.read()
        if (opening := _OPENING_QUOTES.match(line)) is None:
            return line
        text = line[opening.end() :]
        while not text.rstrip().endswith(_QUOTES):
            try:
                text += "\n" + await self._keyboard.read(is_continued=True)
            except EOFError:
                raise UserError(f"The message had no closing {_QUOTES}, and was not sent.") from None
        # With a space before it, a message is never a command.
        text = text.rstrip().removesuffix(_QUOTES).strip("\n")
        return (opening[1] or " " * text.startswith("/")) + text

    async def _message(self, line: str) -> ChatEntry:
        """Return a message with its images. For a model that reads only text, a path stays text."""
        session = self._session
        text, paths = dropped_images(line)
        if paths:
            capabilities = (await self._endpoint.card(session.model.name)).capabilities
            if not (isinstance(capabilities, list) and "vision" in capabilities):
                text, paths = line, []
        images = (*session.conversation.next_images, *map(image_url, paths))
        for path in paths:
            session.say(f"Added the image {path}", "dim")
        session.conversation.next_images.clear()
        return ChatEntry("user", text, images=images)

    async def _follow_up(self) -> None:
        session = self._session
        follow_up, session.follow_up = session.follow_up, None
        match follow_up:
            case ("retry", _):
                await self._retry()
            case ("model", ""):
                cards = [card for card in await self._endpoint.models() if card.chats]
                marks = ("*" if card.id == session.model.name else "" for card in cards)
                session.say(
                    table((mark, c.id, str(c.state or "")) for mark, c in zip(marks, cards, strict=True))
                )
            case ("model", name):
                card = await self._endpoint.card(name)
                if not card.chats:
                    raise UserError(f"{name} cannot chat. /model lists those that can.")
                session.model = RemoteModel(name, card.max_model_len)
                session.say(f"Going on with {name}.")
            case ("show", _):
                card = await self._endpoint.card(session.model.name)
                capabilities = (
                    ", ".join(map(str, card.capabilities)) if isinstance(card.capabilities, list) else ""
                )
                rows = {
                    "Model": f"{session.model.name} at {self._endpoint.url}",
                    "State": str(card.state or ""),
                    "Capabilities": capabilities,
                    "Context": f"{card.max_model_len:,} tokens" if card.max_model_len else "",
                }
                session.say(table(row for row in rows.items() if row[1]))

    async def _retry(self) -> None:
        """Ask the last question again. Its old answer stays unless a new one comes."""
        messages = self._session.conversation.messages
        if self._unanswered:
            return await self._ask(self._unanswered)
        asked = max((at for at, each in enumerate(messages) if each.role == "user"), default=None)
        if asked is None:
            raise UserError("There is no message to answer again.")
        last_turn = messages[asked:]
        del messages[asked:]
        await self._ask(last_turn[0])
        if len(messages) == asked:
            messages += last_turn
            self._unanswered = None

    async def _ask(self, question: ChatEntry) -> None:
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
        self._unanswered = None if answer.content.strip() else question
        if answer.content.strip():
            reply = ChatEntry("assistant", answer.content, answer.reasoning)
            session.conversation.messages += [question, reply]
            if not complete:
                session.say("The answer so far is kept, so you can ask the model to go on.", "dim")
        else:
            session.say("No answer came. The conversation is as it was; Up brings your message back.", "dim")

    async def _stream(self, question: ChatEntry, answer: Answer) -> bool:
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
