"""Joins the ranks' smaller models into the whole one, by giving their layers the sum over the ranks."""

from collections.abc import Sequence

from mlxserve.models.decoder import LayerStack
from mlxserve.ops.base import Cache, Span, Tensor
from mlxserve.ops.collective import Collective


class JoinedLayers(LayerStack):
    """Runs one rank's layers along with the others'. Rank 0 gives it the embeddings, and the rest zeros."""

    def __init__(self, own: LayerStack, collective: Collective) -> None:
        super().__init__(own.ops, own.layers, collective.add_sum)
        self._collective = collective
        self._unsubmitted: list[Tensor] = []

    def __call__(
        self, x: Tensor, caches: Sequence[Cache], spans: Sequence[Span], inputs: Sequence[Tensor] = ()
    ) -> Tensor:
        hidden = super().__call__(self._collective.sum(x), caches, spans, inputs)
        self._unsubmitted.append(hidden)
        return hidden

    def submit(self, caches: Sequence[Cache] = ()) -> None:
        """Start the sums. MLX would skip the last in a step that samples nothing, and leave ranks waiting."""
        self.ops.submit(self._unsubmitted, caches)
        self._unsubmitted = []
