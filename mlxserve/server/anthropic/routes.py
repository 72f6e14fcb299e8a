"""POST /v1/messages and /v1/messages/count_tokens"""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.anthropic.writer import MessageWriter
from mlxserve.server.model import received
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.pipeline import prepare_request, write_response
from mlxserve.server.turn import turn_job, turn_tokens
from mlxserve.text.codec import TextCodec


class _Call:
    """A checked request, of whose fields it keeps only what the reply is written by."""

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        fields = parse_body(body, MessageRequest)
        # The engine reads a prompt on its way to a first token, which is dropped if none was wanted.
        self.job = turn_job(fields.edited_turn(codec, max(fields.max_tokens, 1)), codec, max_model_len)
        self.stream = fields.stream
        self.shows_thinking = fields.thinking.display != "omitted"
        self.prefill_only = fields.max_tokens == 0


async def create_message(request: Request) -> Response:
    call, model, generation = await prepare_request(request, _Call)
    writer = MessageWriter(
        model.name, generation.usage, shows_thinking=call.shows_thinking, prefill_only=call.prefill_only
    )
    return await write_response(request, generation, writer, stream=call.stream)


def _count(body: bytes, codec: TextCodec) -> int:
    return len(turn_tokens(parse_body(body, CountRequest).edited_turn(codec), codec))


async def count_tokens(request: Request) -> Response:
    """Needs no engine, so it loads none."""
    async with received(request) as (model, body):
        count = await body.in_thread(lambda data: _count(data, model.codec()))
    return JSONResponse({"input_tokens": count})
