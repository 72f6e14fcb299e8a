"""Runs steps on an encoder. Each chunk is a whole text, and gives its vector or its score."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mlxserve.core.request import Request
from mlxserve.core.step import Step, StepResult
from mlxserve.models.encoder import Encoder
from mlxserve.ops.base import Tensor
from mlxserve.runtime.pending_step import PendingStep
from mlxserve.runtime.pooling import pooling_weights


class _EmptyPages:
    """Stands for the store of pages that hold nothing. Without a prefix cache, nothing reads them."""

    def reserve(self, pages: int) -> None: ...

    def read(self, pages: Sequence[int]) -> list[bytes]:
        return [b""] * len(pages)

    def write(self, contents: Mapping[int, bytes]) -> None: ...

    def save(self, sequence_id: int, pages: Sequence[int]) -> None: ...

    def vacate(self, sequence_id: int) -> None: ...


class EncoderRunner:
    """Takes the texts of a step through the model, in passes that fit the scratch."""

    overlaps = False
    window_store = None

    def __init__(self, model: Encoder, pass_tokens: int) -> None:
        self._model, self._ops, self._pass_tokens = model, model.ops, pass_tokens
        self.store = _EmptyPages()
        self._requests: dict[int, Request] = {}
        self._launches: deque[PendingStep] = deque()

    def launch(self, step: Step) -> None:
        launch = PendingStep(embedding_owners=[chunk.sequence_id for chunk in step.chunks])
        for sequence_id in step.ended:
            del self._requests[sequence_id]
        self._requests |= {start.sequence_id: start.request for start in step.started}
        requests = [self._requests[owner] for owner in launch.embedding_owners]
        launch.embeddings = self._ops.xp.concatenate(list(map(self.encode, self._passes(requests))))
        self._launches.append(launch)

    def collect(self) -> StepResult:
        return self._launches.popleft().read(previous_ended_at=0)

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Its pages take no memory."""

    def encode(self, requests: Sequence[Request]) -> Tensor:
        """Return a row of float32 for each request, once the device has let go of the pass's scratch."""
        model, xp, lengths = self._model, self._ops.xp, [len(each.prompt) for each in requests]
        tokens = np.concatenate([np.asarray(each.prompt, np.int32) for each in requests])
        types, weights = np.zeros(len(tokens), np.int32), np.zeros((len(requests), len(tokens)), np.float32)
        first = 0
        for row, request, length in zip(weights, requests, lengths, strict=True):
            types[first + (request.first_segment_tokens or length) : first + length] = 1
            row[first : (first := first + length)] = pooling_weights(model.config.embedding.pooling, length)
        hidden = model.hidden_states(tokens, types, lengths)
        pooled = xp.array(weights) @ hidden.astype(xp.float32)
        outputs = model.outputs(pooled).astype(xp.float32)
        self._ops.submit([outputs], ())
        self._ops.wait()
        return outputs

    def _passes(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        first = tokens = 0
        for index, request in enumerate(requests):
            if tokens and tokens + len(request.prompt) > self._pass_tokens:
                yield requests[first:index]
                first, tokens = index, 0
            tokens += len(request.prompt)
        yield requests[first:]
