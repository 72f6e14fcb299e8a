"""Runs a batch of texts that each give one vector, for the routes that embed and rerank."""

import itertools
import math
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from starlette.requests import Request

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.status import EngineInfo
from mlxserve.server.events import interleave
from mlxserve.server.job import stamped
from mlxserve.server.job_memory import REQUEST_BYTES, SEQUENCE_BYTES, WRITING_BYTES, hold, retained_bytes
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ModelVersion
from mlxserve.server.monitoring.record import RequestRecord, record_of
from mlxserve.supervisor.request_state import queued_bytes

# A large batch joins the queue a little at a time, so that it neither fills it nor holds much in the engine.
# An encoder's steps are so short that it needs the next one's texts at hand.
_INPUTS_AT_ONCE, _ENCODER_INPUTS_AT_ONCE = 32, 128
# On its way from the engine, a state is also in the buffers at both ends of the socket.
_STATE_COPIES = 5
_ARRAY_BYTES = 128
# A vector is written as a list of Python's floats and then as digits.
_WRITTEN_VALUE_BYTES = 100
_REMEDY = "To need less, send fewer or shorter inputs at once, or lower dimensions."


class PooledBatch:
    """Holds the requests of one HTTP request, without their texts. Make it in a thread."""

    def __init__(
        self,
        requests: Sequence[EngineRequest],
        info: EngineInfo,
        record: RequestRecord,
        dimensions: int,
        normalizes: bool,
    ) -> None:
        self._requests, self._dimensions, self._normalizes = stamped(requests, record), dimensions, normalizes
        self._at_once = min(len(requests), _INPUTS_AT_ONCE if info.keeps_kv else _ENCODER_INPUTS_AT_ONCE)
        self.tokens = sum(len(each.prompt) for each in requests)
        open_bytes = sum(sorted(map(queued_bytes, requests))[-self._at_once :])
        open_bytes += self._at_once * (SEQUENCE_BYTES + _STATE_COPIES * 4 * info.embedding_size)
        self._queue_bytes = REQUEST_BYTES + retained_bytes(requests) + open_bytes
        vectors_bytes = len(requests) * (_ARRAY_BYTES + 4 * dimensions)
        self._reply_bytes = (
            vectors_bytes + min(WRITING_BYTES, 16 * vectors_bytes) + dimensions * _WRITTEN_VALUE_BYTES
        )

    async def run(self, request: Request, model: ModelVersion, arrived_at: float) -> list["array[float]"]:
        activity = request.app.state.metrics.activity
        model.engine.admit(self._at_once, record_of(request).client)
        await hold(reservation_of(request), "queue", self._queue_bytes, _REMEDY)
        await hold(reservation_of(request), "reply", self._reply_bytes, _REMEDY)

        async def embed(index: int, each: EngineRequest) -> AsyncGenerator[tuple[int, bytes], None]:
            with activity.follow(model, each) as trace:
                async with aclosing(model.engine.generate(each, arrived_at, trace.note_prefill)) as outputs:
                    async for output in outputs:
                        activity.note_token(trace, output)
                        trace.outcome = "stop"
                        yield index, output.embedding

        vectors, sources = {}, itertools.starmap(embed, enumerate(self._requests))
        async with aclosing(interleave(sources, self._at_once)) as states:
            async for index, state in states:
                vectors[index] = self._vector(state)
        if len(vectors) < len(self._requests):
            raise RequestFailedError("The engine gave no embedding for an input. Send the request again.")
        return [vectors[index] for index in range(len(vectors))]

    def _vector(self, state: bytes) -> "array[float]":
        """Return a state as the reply has it. It is cut before it is scaled, as for a model trained so."""
        values = array("f", state)[: self._dimensions]
        length = math.hypot(*values)
        if not values or not math.isfinite(length):
            raise RequestFailedError("The model gave no finite embedding. Try --dtype bfloat16.")
        return array("f", [value / length for value in values]) if self._normalizes and length else values
