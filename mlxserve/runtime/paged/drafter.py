"""Runs a small model that drafts the tokens that the served one is likely to choose."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.step import Chunk
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Span, Tensor
from mlxserve.runtime.paged.pools import KvPool


class Drafter:
    """Drafts greedily, so a draft token is accepted with the probability that the served model gives it."""

    def __init__(self, model: Decoder, pool: KvPool, vocab_size: int) -> None:
        self.pool = pool
        self._model = model
        self._ops = model.ops
        self._vocab_size = vocab_size

    def propose(
        self, chunks: Sequence[Chunk], counts: Mapping[int, int], pages: Mapping[int, NDArray[np.int32]]
    ) -> dict[int, list[int]]:
        """Prefills the chunks, then drafts `counts` tokens for each. The mappings are by sequence id."""
        drafts: dict[int, list[int]] = {chunk.sequence_id: [] for chunk in chunks}
        unread = {each.sequence_id: (each.start, each.tokens or ()) for each in chunks}
        while unread:
            order = sorted(unread, key=lambda id_: len(unread[id_][1]))
            spans = [Span(unread[id_][0], len(unread[id_][1]), pages[id_]) for id_ in order]
            best = self._run(spans, [token for id_ in order for token in unread[id_][1]])
            unread = {}
            for id_, span, token in zip(order, spans, best.tolist(), strict=True):
                if counts[id_]:
                    drafts[id_].append(token)
                if len(drafts[id_]) < counts[id_]:
                    unread[id_] = (span.start + span.count, (token,))
        return drafts

    def _run(self, spans: Sequence[Span], tokens: list[int]) -> Tensor:
        """Return the likeliest token after each span."""
        ops, xp = self._ops, self._ops.xp
        hidden = self._model.hidden_states(xp.array(tokens, xp.int32), self.pool.caches, spans)
        if len(tokens) > len(spans):
            hidden = hidden[xp.array(np.cumsum([span.count for span in spans], dtype=np.int32) - 1)]
        best = xp.argmax(self._model.logits(hidden)[:, : self._vocab_size], axis=-1)
        # The pass before must let go of the pool first, or this one's writes would copy it.
        ops.wait()
        ops.submit([best], self.pool.caches)
        return best
