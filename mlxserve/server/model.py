"""The models as the server knows them, and which of them a request means."""

import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.requests import Request

from mlxserve.server.body import Fields, parse_body
from mlxserve.server.cache_misses import CacheMisses
from mlxserve.server.errors import ApiError
from mlxserve.server.intake import Body
from mlxserve.supervisor.client import EngineClient
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

_QUOTED_NAME_CHARS = 200


class ServedModel:
    def __init__(
        self, name: str, engine: EngineClient, make_codec: Callable[[], TextCodec], defaults: RequestDefaults
    ) -> None:
        self.name = name
        self.defaults = defaults
        """Those of its codec, which need not be in memory for them to be reported."""
        self.engine = engine
        self.cache_misses = CacheMisses(name)
        self._make_codec = make_codec
        self._codec: TextCodec | None = None
        self._making = threading.Lock()

    def codec(self) -> TextCodec:
        """The first call reads the tokenizer, so it belongs in a thread."""
        with self._making:
            self._codec = self._codec or self._make_codec()
            return self._codec

    @property
    def max_model_len(self) -> int | None:
        """None until the engine has loaded."""
        info = self.engine.info
        return info.max_model_len if info else None


class _Addressed(Fields):
    model: str | None = None


def model_named(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    for model in models:
        if model.name == name:
            return model
    fault = (
        "The request names no model."
        if name is None
        else f"There is no model {name[:_QUOTED_NAME_CHARS]!r} here."
    )
    message = f"{fault} This server has {', '.join(repr(model.name) for model in models)}."
    raise ApiError(message, param="model", code="model_not_found", status=404)


@contextlib.asynccontextmanager
async def received(request: Request, *, exact_name: bool = False) -> AsyncIterator[tuple[ServedModel, Body]]:
    """Yield the model that a request means, and its body.

    A lone model answers to any name, unless `exact_name` is set. A vector does not show which model made it,
    so one from another model than was named would spoil an index unnoticed.
    """
    models: Sequence[ServedModel] = request.app.state.models
    async with request.app.state.intake.read(request) as body:
        name = None
        if exact_name or len(models) > 1:
            name = await body.in_thread(lambda data: parse_body(data, _Addressed).model or None)
        yield models[0] if name is None and len(models) == 1 else model_named(models, name), body
