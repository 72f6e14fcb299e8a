"""Starts the chat."""

import asyncio
import contextlib
import io
import os
import signal
import sys
from pathlib import Path

from mlxserve.cli.chat.interactive import InteractiveChat
from mlxserve.cli.chat.piped import answer_once, read_question
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_prose
from mlxserve.launcher.client import Endpoint

_SIGNAL_STATUS = 128


def run_chat(url: str, model: str | None, home: Path, api_key: str | None = None) -> int:
    """Chats until the user leaves, or answers piped input once. Returns the exit status.

    Call it on the main thread. `model` None is the endpoint's first, and `home` holds the prompt history.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that is not UTF-8 must not end the chat at the first emoji.
        sys.stdout.reconfigure(errors="replace")
    try:
        endpoint = Endpoint(url, api_key)
        question = None if sys.stdin and sys.stdin.isatty() else read_question()
        asyncio.run(_chat(endpoint, model, home, question))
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


async def _chat(endpoint: Endpoint, name: str | None, home: Path, question: str | None) -> None:
    async with contextlib.aclosing(endpoint):
        model = await endpoint.find_model(name)
        if question is None:
            await InteractiveChat(endpoint, model, home).run()
        else:
            await answer_once(endpoint, model, question)
