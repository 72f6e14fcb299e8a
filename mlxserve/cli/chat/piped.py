"""One question from standard input, one answer as plain text on standard output."""

import codecs
import sys
import time

from mlxserve.cli.chat.answer import Answer
from mlxserve.cli.chat.conversation import Conversation
from mlxserve.cli.chat.endpoint import Endpoint, Model
from mlxserve.cli.chat.safe_text import inert
from mlxserve.cli.chat.wire import Chunk
from mlxserve.core.errors import UserError


def read_question() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        question = data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"The input is not UTF-8 text (byte {error.start}). Convert it to UTF-8.") from None
    if not question.strip():
        raise UserError("The input is empty. Pipe a question in, or run the chat on a terminal.")
    return question.strip("\n")


async def answer_once(endpoint: Endpoint, model: Model, question: str) -> None:
    answer = Answer(time.perf_counter())

    def write(chunk: Chunk) -> None:
        _, content = answer.add(chunk, time.perf_counter())
        print(inert(content), end="", flush=True)

    try:
        await endpoint.stream(model, Conversation().request(question), write)
    finally:
        if answer.content and not answer.content.endswith("\n"):
            print(flush=True)
    if answer.finish_reason == "length":
        print("The answer was cut short by the endpoint's token limit.", file=sys.stderr)
