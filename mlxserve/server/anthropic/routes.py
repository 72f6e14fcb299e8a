"""Serves Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.anthropic.writer import MessageWriter, anthropic_error_body
from mlxserve.server.events import Generation
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.pipeline import Api, respond
from mlxserve.server.registry import received
from mlxserve.server.turn import turn_job, turn_tokens
from mlxserve.text.codec import TextCodec


class _ParsedMessage:
    """A checked request. It keeps only the fields that the writer needs."""

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        fields = parse_body(body, MessageRequest)
        # The engine prefills a prompt on its way to a first token, which is dropped if none was wanted.
        self.job = turn_job(fields.edited_turn(codec, max(fields.max_tokens, 1)), codec, max_model_len)
        self.stream = fields.stream
        self.shows_thinking = fields.thinking.display != "omitted"
        self.prefill_only = fields.max_tokens == 0


def _new_writer(parsed: _ParsedMessage, generation: Generation) -> MessageWriter:
    return MessageWriter(
        generation.model.name,
        generation.usage,
        shows_thinking=parsed.shows_thinking,
        prefill_only=parsed.prefill_only,
    )


async def create_message(request: Request) -> Response:
    return await respond(request, _ParsedMessage, _new_writer)


def _count(body: bytes, codec: TextCodec) -> int:
    return len(turn_tokens(parse_body(body, CountRequest).edited_turn(codec), codec))


async def count_tokens(request: Request) -> Response:
    """Count a prompt's tokens, without loading the model's engine."""
    async with received(request) as (model, body):
        count = await body.in_thread(lambda data: _count(data, model.codec()))
    return JSONResponse({"input_tokens": count})


ANTHROPIC_API = Api(
    [
        Route("/v1/messages", create_message, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ],
    anthropic_error_body,
    prefix="/v1/messages",
    header="anthropic-version",
)
