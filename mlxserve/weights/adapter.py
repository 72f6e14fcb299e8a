"""Applies a LoRA adapter to the matrices of a decoder as they are read."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlxserve.checkpoint.adapter import MERGE_REMEDY, Adapter, LoraPair
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.quantization import within_decoder
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix, Ops
from mlxserve.weights.reader import ForwardingReader, Reader
from mlxserve.weights.safetensors import SafetensorsFiles

Factors = tuple[mx.array, mx.array]
"""As `Matrix.adapter`, in float32."""


class AdapterReader(ForwardingReader):
    """Reads through another `Reader`, and adds the adapter to each matrix that it has a pair for.

    The adapter stays apart, since rounding a merged matrix, even to 16 bits, loses much of so small a change.
    """

    def __init__(
        self, adapter: Adapter, config: ModelConfig, inner: Reader, ops: Ops, will_quantize: bool
    ) -> None:
        super().__init__(inner)
        self._adapter, self._config, self._will_quantize = adapter, config, will_quantize
        self._files = SafetensorsFiles(adapter.weights, adapter.tensors, ops)
        self._unused = dict(adapter.pairs)
        self._fused: dict[str, Factors] = {}

    def floats(self, name: str, *shape: int) -> mx.array:
        return self._inner.floats(name, *shape)

    def conversions(self) -> list[str]:
        """This is called once the model is whole, so it also refuses modules that nothing asked for."""
        if left := [pair.module for pair in self._unused.values() if not self._config.is_unused(pair.module)]:
            raise UserError(
                f"{self._adapter.folder}: {len(left)} of the adapter's modules, such as {left[0]:.200}, "
                f"match none that can be adapted here. Check that it was made for it. {MERGE_REMEDY}"
            )
        if not (used := len(self._adapter.pairs) - len(self._unused)):
            raise UserError(f"{self._adapter.folder} adapts nothing in the language model. {MERGE_REMEDY}")
        return [*self._inner.conversions(), f"LoRA on {used} modules, from {self._adapter.folder}"]

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        matrix = self._inner.matrix(module, outputs, inputs)
        # GGUF has these in another order than the adapter. A table is looked up, and not multiplied.
        is_reordered = self._config.tensor_rules.has_tiled_values and ".linear_attn." in module
        # This one is transposed later, which only a merged adapter survives.
        is_split = module.endswith(".kv_b_proj")
        if is_reordered or (is_split and (matrix.bits or self._will_quantize)) or "embed_tokens" in module:
            return matrix
        if (pair := self._unused.pop(within_decoder(module), None)) is None:
            return matrix
        down, up = self._factors(pair, outputs, inputs)
        if is_split:
            return replace(matrix, weight=(matrix.weight + up @ down).astype(matrix.weight.dtype))
        return replace(matrix, adapter=(down, up))

    def experts(self, module: str, count: int, outputs: int, inputs: int) -> Iterator[Matrix]:
        factors, first = self._expert_factors(within_decoder(module), count, outputs, inputs), 0
        for piece in self._inner.experts(module, count, outputs, inputs):
            own = slice(first, first := first + len(piece.weight))
            yield replace(piece, adapter=(factors[0][own], factors[1][own])) if factors else piece

    def _factors(self, pair: LoraPair, outputs: int, inputs: int) -> Factors:
        shape = self._adapter.tensors[pair.down].shape or (0,)
        if self._adapter.is_peft:
            return self._scaled(
                pair, self._read(pair.down, shape[0], inputs), self._read(pair.up, outputs, shape[0])
            )
        return self._scaled(
            pair, self._read(pair.down, inputs, shape[-1]).T, self._read(pair.up, shape[-1], outputs).T
        )

    def _expert_factors(self, key: str, count: int, outputs: int, inputs: int) -> Factors | None:
        block, _, projection = key.rpartition(".")
        if pair := self._unused.pop(key, None):  # mlx-lm's
            rank = (self._adapter.tensors[pair.up].shape or (0,))[-1]
            return self._scaled(
                pair, self._read(pair.down, count, rank, inputs), self._read(pair.up, count, outputs, rank)
            )
        singles = [self._unused.pop(f"{block}.{expert}.{projection}", None) for expert in range(count)]
        if not any(singles):
            return self._stack_factors(block, projection, count, outputs, inputs)
        # PEFT's, from the time when each expert was a module of its own.
        found = [pair and self._factors(pair, outputs, inputs) for pair in singles]
        rank = max(len(each[0]) for each in found if each)
        down, up = mx.zeros((count, rank, inputs)), mx.zeros((count, outputs, rank))
        for expert, each in enumerate(found):
            if each:
                down[expert, : len(each[0])], up[expert, :, : len(each[0])] = each
        return down, up

    def _stack_factors(
        self, block: str, projection: str, count: int, outputs: int, inputs: int
    ) -> Factors | None:
        """Return PEFT's factors for a whole stack, in which the gates and the ups are one parameter."""
        if projection == "up_proj":
            return self._fused.pop(block, None)
        if self._config.tensor_rules.interleaves_experts:  # its stacks are transposed too
            return None
        rows = outputs if projection == "down_proj" else 2 * outputs
        for key in (f"{block}.base_layer", block.replace(".switch_mlp", ".experts")):
            pair = self._unused.get(key)
            shape = self._adapter.tensors[pair.up].shape if pair else ()
            if pair and len(shape) == 2 and shape[0] == rows:
                del self._unused[key]
                down = self._read(pair.down, shape[1], inputs).reshape(count, -1, inputs)
                up = self._read(pair.up, *shape).reshape(rows, -1, count).transpose(2, 0, 1)
                down, up = self._scaled(pair, down, up)
                if rows > outputs:
                    self._fused[block] = down, up[:, outputs:]
                return down, up[:, :outputs]
        return None

    def _read(self, name: str, *shape: int) -> mx.array:
        if (found := self._adapter.tensors[name].shape) != shape or 0 in shape:
            raise UserError(
                f"{self._adapter.weights}: {name:.200} has the shape {list(found)}, where this model calls "
                f"for {list(shape)}. Serve the model that the adapter was made for."
            )
        return self._files.floats(name, *shape).astype(mx.float32)

    def _scaled(self, pair: LoraPair, down: mx.array, up: mx.array) -> Factors:
        return down, up * (pair.scale / up.shape[-1] ** self._adapter.rank_power)
