"""POST /v1/messages and /v1/messages/count_tokens"""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.anthropic.writer import MessageWriter
from mlxserve.server.body import parse_body
from mlxserve.server.course import begin, reply
from mlxserve.server.model import received
from mlxserve.server.turn import turn_job, turn_tokens
from mlxserve.text.codec import TextCodec


class _Call:
    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        self.fields = parse_body(body, MessageRequest)
        # The engine reads a prompt on its way to a first token, which is dropped if none was wanted.
        self.job = turn_job(
            self.fields.edited_turn(codec, max(self.fields.max_tokens, 1)), codec, max_model_len
        )


async def create_message(request: Request) -> Response:
    call, model, generation = await begin(request, _Call)
    shows_thinking = call.fields.thinking.display != "omitted"
    writer = MessageWriter(
        model.name, generation.usage, shows_thinking=shows_thinking, prefill_only=call.fields.max_tokens == 0
    )
    return await reply(request, generation, writer, stream=call.fields.stream)


async def count_tokens(request: Request) -> Response:
    """Needs no engine, so it loads none."""
    async with received(request) as (model, body):
        tokens = await body.in_thread(
            lambda data: turn_tokens(parse_body(data, CountRequest).edited_turn(model.codec()), model.codec())
        )
    return JSONResponse({"input_tokens": len(tokens)})
