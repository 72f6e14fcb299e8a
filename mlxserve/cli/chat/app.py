"""Starts the chat on a terminal, or answers one question from a pipe as plain text."""

import asyncio
import contextlib
import io
import os
import signal
import sys
import time
from pathlib import Path

from mlxserve.cli.chat.answer import Answer
from mlxserve.cli.chat.conversation import ChatEntry, ChatState
from mlxserve.cli.chat.interactive import InteractiveChat
from mlxserve.cli.chat.piped import PipedInput, is_piped
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import encodable, printable_prose
from mlxserve.launcher.client import WHOLE_ENDINGS, Endpoint, RemoteModel, StreamChunk

_SIGNAL_STATUS = 128


def run_chat(
    url: str,
    model: str | None,
    home: Path,
    api_key: str | None = None,
    state: ChatState | None = None,
    prompt: str | None = None,
    piped: PipedInput | None = None,
) -> int:
    """Chats until the user leaves, or answers a prompt or piped input once. Returns the exit status.

    Call it on the main thread. `model` None is the endpoint's first, and `home` holds the prompt history.
    `piped` is the input, if it is already being read.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that is not UTF-8 must not end the chat at the first emoji.
        sys.stdout.reconfigure(errors="replace")
    try:
        endpoint = Endpoint(url, api_key)
        question = (piped or PipedInput()).question(prompt) if is_piped() else prompt
        asyncio.run(_chat(endpoint, model, home, state or ChatState(), question))
    except UserError as error:
        # The message may quote the endpoint.
        raise UserError(printable_prose(str(error))) from None
    except KeyboardInterrupt:
        return _SIGNAL_STATUS + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNAL_STATUS + signal.SIGPIPE
    return 0


async def _chat(
    endpoint: Endpoint, name: str | None, home: Path, state: ChatState, question: str | None
) -> None:
    async with contextlib.aclosing(endpoint):
        model = await endpoint.find_model(name)
        if question is None:
            await InteractiveChat(endpoint, model, home, state).run()
        else:
            await answer_once(endpoint, model, state, question)


async def answer_once(endpoint: Endpoint, model: RemoteModel, state: ChatState, question: str) -> None:
    """Raises UserError, after writing what has come, if the answer is not whole."""
    answer = Answer(time.perf_counter())

    def write(chunk: StreamChunk) -> None:
        _write(answer.add(chunk, time.perf_counter())[1])

    try:
        await endpoint.stream(
            model, state.request(ChatEntry("user", question, images=tuple(state.next_images))), write
        )
    finally:
        if answer.content and not answer.content.endswith("\n"):
            _write("\n")
    if answer.finish_reason in WHOLE_ENDINGS:
        return
    if answer.finish_reason != "length":
        raise UserError(f"The answer was cut short by the endpoint ({answer.finish_reason}). See its log.")
    if (
        state.settings.max_tokens
        and answer.usage
        and answer.usage.completion_tokens >= state.settings.max_tokens
    ):
        raise UserError("The answer was cut short by --max-tokens. Raise it, or ask for less.")
    if answer.fills(model.context_tokens):
        raise UserError(
            "The answer was cut short: the context is full. Send less text, or start the server with a "
            "larger --max-model-len."
        )
    raise UserError("The answer was cut short by the endpoint's token limit. Raise that, or ask for less.")


def _write(text: str) -> None:
    """Write UTF-8 unchanged to a file or a pipe, in any locale, but keep it from driving a terminal."""
    if sys.stdout is None or sys.stdout.isatty():
        print(printable_prose(text), end="", flush=True)
    else:
        sys.stdout.buffer.write(encodable(text).encode())
        sys.stdout.buffer.flush()
