"""The states of a model's recurrent layers: one slot for each sequence in the batch."""

import itertools
from collections.abc import Iterable, Sequence

from mlxserve.checkpoint.hybrid import DeltaShape
from mlxserve.ops.base import Ops, Tensor


class StatePool:
    """Memory is taken as sequences join, and handed back as they leave."""

    def __init__(self, ops: Ops, shapes: Sequence[DeltaShape]) -> None:
        self.layers = [ops.new_states(shape) for shape in shapes]
        self.slots: dict[int, int] = {}
        """By sequence id. Empty for a model without such layers."""
        self.sizes_bytes = [shape.state_bytes for shape in shapes]

    def update(self, ended: Sequence[int], started: Sequence[int]) -> None:
        if not self.layers:
            return
        if ended:
            for sequence_id in ended:
                del self.slots[sequence_id]
            self._keep()
        if started:
            taken = set(self.slots.values())
            free = (slot for slot in itertools.count() if slot not in taken)
            self.slots.update(zip(started, free, strict=False))
            self._keep()

    def read(self, sequence_id: int) -> list[Tensor]:
        """The bytes of each layer. Not to be kept."""
        return [layer.read(self.slots[sequence_id]) for layer in self.layers]

    def write(self, sequence_id: int, contents: Iterable[Tensor]) -> None:
        """For a sequence that has just started."""
        for layer, part in zip(self.layers, contents, strict=True):
            layer.write(self.slots[sequence_id], part)

    def _keep(self) -> None:
        slots = set(self.slots.values())
        for layer in self.layers:
            layer.keep(slots)
