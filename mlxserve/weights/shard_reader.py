"""Answers the requests of one rank's smaller model from the whole model's files."""

from collections.abc import Iterator
from typing import Protocol

import mlx.core as mx

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.shard import Shard
from mlxserve.ops.base import Matrix
from mlxserve.weights.cuts import WHOLE, Cut
from mlxserve.weights.reader import Reader

# The first kind feed the second, whose partial outputs are then summed over the ranks.
_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUTS = ("o_proj", "down_proj")


class FileReader(Reader, Protocol):
    """Reads one file format, and can read just a cut of a module."""

    def matrix(self, module: str, outputs: int, inputs: int, cut: Cut = WHOLE) -> Matrix: ...

    def experts(
        self, module: str, count: int, outputs: int, inputs: int, cut: Cut = WHOLE
    ) -> Iterator[Matrix]: ...


class ShardReader:
    """Reads only the rows, columns or experts of each module that one rank holds."""

    def __init__(self, config: ModelConfig, shard: Shard, files: FileReader) -> None:
        self._config = config
        self._shard = shard
        self._files = files

    @property
    def unread(self) -> set[str]:
        """Only rank 0 has a place for every kind of tensor, so it answers for all."""
        if self._shard.rank:
            return set()
        return self._files.unread

    @property
    def read_bytes(self) -> int:
        return self._files.read_bytes

    def has(self, name: str) -> bool:
        return self._files.has(name)

    def floats(self, name: str, *shape: int) -> mx.array:
        module = name.removesuffix(".bias")
        if module.endswith(_BY_OUTPUTS):
            size, _, cut = self._whole(module, shape[0], 1)
            assert cut.outputs is not None
            return mx.contiguous(self._files.floats(name, size)[cut.outputs.start : cut.outputs.stop])
        floats = self._files.floats(name, *shape)
        # The sum over the ranks must hold this bias once.
        return mx.zeros_like(floats) if module.endswith(_BY_INPUTS) and self._shard.rank else floats

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self._files.matrix(module, *self._whole(module, outputs, inputs))

    def experts(self, module: str, count: int, outputs: int, inputs: int) -> Iterator[Matrix]:
        if held := self._shard.held_experts(count):
            return self._files.experts(module, count, outputs, inputs, Cut(experts=held))
        return self._files.experts(module, count, *self._whole(module, outputs, inputs))

    def conversions(self) -> list[str]:
        return [f"{line} on rank {self._shard.rank}" for line in self._files.conversions()]

    def _whole(self, module: str, outputs: int, inputs: int) -> tuple[int, int, Cut]:
        """Return the sizes in the files, and the rank's part."""
        shard = self._shard
        if module.endswith(_BY_OUTPUTS):
            attention = self._config.attention_of(module) if module.endswith(("k_proj", "v_proj")) else None
            parts = attention.kv_parts if attention else shard.ranks
            return outputs * parts, inputs, Cut(outputs=shard.part(outputs, parts))
        if module.endswith(_BY_INPUTS):
            return outputs, inputs * shard.ranks, Cut(inputs=shard.part(inputs))
        return outputs, inputs, WHOLE
