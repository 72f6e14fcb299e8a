"""Answers one question from standard input, as plain text on standard output."""

import sys
import time

from mlxserve.checkpoint.files import decode_text
from mlxserve.cli.chat.answer import Answer
from mlxserve.cli.chat.conversation import Conversation
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import encodable, printable_prose
from mlxserve.launcher.client import WHOLE_ENDINGS, Chunk, Endpoint, Model


def read_question() -> str:
    question = decode_text("The input", sys.stdin.buffer.read() if sys.stdin else b"")
    if not question.strip():
        raise UserError("The input is empty. Pipe a question in, or run the chat on a terminal.")
    return question.strip("\n")


async def answer_once(endpoint: Endpoint, model: Model, question: str) -> None:
    """Raises UserError, after writing what has come, if the answer is not whole."""
    answer = Answer(time.perf_counter())

    def write(chunk: Chunk) -> None:
        _write(answer.add(chunk, time.perf_counter())[1])

    try:
        await endpoint.stream(model, Conversation().request(question), write)
    finally:
        if answer.content and not answer.content.endswith("\n"):
            _write("\n")
    if answer.finish_reason in WHOLE_ENDINGS:
        return
    if answer.finish_reason != "length":
        raise UserError(f"The answer was cut short by the endpoint ({answer.finish_reason}). See its log.")
    if answer.fills(model.context_tokens):
        raise UserError(
            "The answer was cut short: the context is full. Send less text, or start the server with a "
            "larger --max-model-len."
        )
    raise UserError("The answer was cut short by the endpoint's token limit. Raise that, or ask for less.")


def _write(text: str) -> None:
    """A file or a pipe gets the model's own bytes, as UTF-8 in any locale. A terminal would obey them."""
    if sys.stdout is None or sys.stdout.isatty():
        print(printable_prose(text), end="", flush=True)
    else:
        sys.stdout.buffer.write(encodable(text).encode())
        sys.stdout.buffer.flush()
