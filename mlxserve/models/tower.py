"""Runs the vision tower of every family on one tile, a block of one layer at a time.

The patches of one token follow each other, so that merging them is only a reshape.
"""

import itertools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import GELU, RopeConfig
from mlxserve.checkpoint.vision.config import CHANNELS, TowerConfig
from mlxserve.core.scheduler.config import tower_blocks
from mlxserve.models import rope
from mlxserve.models.parameters import TowerParameters
from mlxserve.ops.base import FullAttention, Ops, Tensor


class PreNormLayer:
    """Holds a layer as SigLIP has it: attention and an MLP with biases, each behind a layer norm."""

    def __init__(self, config: TowerConfig, parameters: TowerParameters, name: str) -> None:
        hidden, self.eps = config.hidden_size, config.eps
        self.attention_norm = parameters.layer_norm(f"{name}.ln1", hidden)
        parts = ("qkv",) if config.joins_qkv else "qkv"
        self.qkv = parameters.linear(
            hidden, {f"{name}.attn_{part}": 3 * hidden // len(parts) for part in parts}
        )
        self.out = parameters.linear(hidden, {f"{name}.attn_out": hidden})
        self.mlp_norm = parameters.layer_norm(f"{name}.ln2", hidden)
        self.up = parameters.linear(hidden, {f"{name}.ffn_up": config.width})
        self.down = parameters.linear(config.width, {f"{name}.ffn_down": hidden})

    def before_attention(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.layer_norm(x, *self.attention_norm, self.eps), self.qkv)

    def after_attention(self, ops: Ops, x: Tensor, attended: Tensor) -> Tensor:
        x = ops.linear(attended, self.out, x)
        inner = ops.linear(ops.layer_norm(x, *self.mlp_norm, self.eps), self.up)
        return ops.linear(ops.gelu(inner, is_exact=False), self.down, x)


class ClippedLinear:
    """Holds a linear layer whose inputs and outputs may have limits, as in Gemma 4's small models."""

    def __init__(self, parameters: TowerParameters, module: str, inputs: int, outputs: int) -> None:
        self.layer, self.limits = parameters.linear(inputs, {module: outputs}), parameters.limits(module)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if not self.limits:
            return ops.linear(x, self.layer)
        return ops.xp.clip(ops.linear(ops.xp.clip(x, *self.limits[:2]), self.layer), *self.limits[2:])


class SandwichLayer:
    """Holds a layer as Gemma 4 has it: RMS norms around each block and on each head, and a gated MLP."""

    def __init__(self, config: TowerConfig, parameters: TowerParameters, ops: Ops, name: str) -> None:
        hidden, width, size = config.hidden_size, config.width, config.head_size
        self.eps, self.head_size = config.eps, size
        self.norms = [
            parameters.vector(f"{name}.{part}.weight", hidden)
            for part in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm")
        ]
        self.qkv = [ClippedLinear(parameters, f"{name}.attn_{part}", hidden, hidden) for part in "qkv"]
        self.head_norms = [parameters.vector(f"{name}.attn_{part}_norm.weight", size) for part in "qk"]
        self.head_norms.append(ops.load_vector(mx.ones(size)))
        self.out = ClippedLinear(parameters, f"{name}.attn_out", hidden, hidden)
        self.gate, self.up = (
            ClippedLinear(parameters, f"{name}.ffn_{part}", hidden, width) for part in ("gate", "up")
        )
        self.down = ClippedLinear(parameters, f"{name}.ffn_down", width, hidden)

    def after_attention(self, ops: Ops, x: Tensor, attended: Tensor) -> Tensor:
        _, attention_output_norm, mlp_norm, mlp_output_norm = self.norms
        x = ops.add_norm(self.out(ops, attended), attention_output_norm, self.eps, x)
        normed = ops.rms_norm(x, mlp_norm, self.eps)
        inner = ops.swiglu(self.gate(ops, normed), GELU, self.up(ops, normed))
        return ops.add_norm(self.down(ops, inner), mlp_output_norm, self.eps, x)

    def before_attention(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.rms_norm(x, self.norms[0], self.eps)
        q, k, v = (
            ops.rms_norm(linear(ops, x).reshape(-1, self.head_size), norm, self.eps)
            for linear, norm in zip(self.qkv, self.head_norms, strict=True)
        )
        # Each axis has its pairs within one half of a head, and the ops look for them across the halves.
        q, k = (each.reshape(-1, 2, 2, self.head_size // 4).swapaxes(1, 2) for each in (q, k))
        return ops.xp.concatenate([each.reshape(len(x), -1) for each in (q, k, v)], axis=1)


class MergerMlp:
    """Holds Qwen's way from the patches of a token to its embedding."""

    def __init__(self, config: TowerConfig, parameters: TowerParameters, up: str, down: str) -> None:
        self.size = config.merged_size
        self.up = parameters.linear(self.size, {up: self.size})
        self.down = parameters.linear(self.size, {down: config.output_size})

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.gelu(ops.linear(x.reshape(-1, self.size), self.up), is_exact=True), self.down)


class Projector:
    """Turns the last layer's patches into embeddings for the decoder."""

    def __init__(self, config: TowerConfig, parameters: TowerParameters, ops: Ops) -> None:
        hidden, self.config = config.hidden_size, config
        self.post_norm = None if config.has_sandwich_layers else parameters.layer_norm("v.post_ln", hidden)
        self.standardization = [
            ops.xp.array(parameters.vector(f"v.std_{part}", hidden)).astype(ops.xp.float32)
            for part in ("bias", "scale")
            if config.standardizes
        ]
        if config.projector == "mlp":
            self.mlp = MergerMlp(config, parameters, "mm.0", "mm.2")
        elif config.projector == "shuffle":
            self.linear = parameters.linear(config.merged_size, {"mm.model.fc": config.output_size})
        else:
            self.linear = parameters.linear(hidden, {"mm.input_projection": config.output_size})
            self.norm = ops.load_vector(mx.ones(hidden))
            if not config.has_sandwich_layers:
                self.norm = parameters.vector("mm.soft_emb_norm.weight", hidden)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        config = self.config
        if self.post_norm:
            x = ops.layer_norm(x, *self.post_norm, config.eps)
        if config.projector == "mlp":
            return self.mlp(ops, x)
        if config.projector == "shuffle":
            return ops.linear(x.reshape(-1, config.merged_size), self.linear)
        pooled = x.astype(ops.xp.float32).reshape(-1, config.merge**2, config.hidden_size).mean(axis=1)
        if config.has_sandwich_layers:
            pooled = pooled * config.hidden_size**0.5
        if self.standardization:
            pooled = (pooled - self.standardization[0]) * self.standardization[1]
        return ops.linear(ops.rms_norm(pooled.astype(x.dtype), self.norm, config.eps), self.linear)


class Tower:
    """Holds a whole tower: the embedding of patches and positions, the layers and the projector."""

    def __init__(self, config: TowerConfig, parameters: TowerParameters, ops: Ops) -> None:
        self.config, self.ops = config, ops
        self.patch_embedding = parameters.patch_embedding()
        self.position_table = parameters.position_table()
        self.layers = [
            SandwichLayer(config, parameters, ops, name)
            if config.has_sandwich_layers
            else PreNormLayer(config, parameters, name)
            for name in (f"v.blk.{index}" for index in range(config.layers))
        ]
        self.deepstack = {
            layer: (
                parameters.layer_norm(f"{name}.norm", config.merged_size),
                MergerMlp(config, parameters, f"{name}.fc1", f"{name}.fc2"),
            )
            for index, layer in enumerate(config.deepstack_layers)
            for name in [f"v.deepstack.{index}"]
        }
        self.projector = Projector(config, parameters, ops)

    def encode(self, pixels: NDArray[np.uint8]) -> Iterator[list[Tensor]]:
        """Take a [height, width, RGB] tile through one block for each item, which lists what must be kept.

        The last item is the decoder's `ImageRows.values` alone.
        """
        config, ops = self.config, self.ops
        rows, columns = self._places(pixels)
        x = self._embedded(pixels, rows, columns)
        del pixels
        scale = 1.0 if config.has_sandwich_layers else config.head_size**-0.5
        spec = FullAttention(config.heads, config.head_size, scale)
        attend = ops.full_attention(spec, [len(x)], self._angles(rows, columns))
        deepstack: list[Tensor] = []
        count = tower_blocks(len(x))
        blocks = [
            slice(*ends) for ends in itertools.pairwise(len(x) * at // count for at in range(count + 1))
        ]
        for index, layer in enumerate(self.layers):
            if index:
                yield [x, *deepstack]
            if count == 1:
                x = layer.after_attention(ops, x, attend(layer.before_attention(ops, x)))
            else:
                outputs: list[Tensor] = []
                attended = attend.in_blocks(layer.before_attention(ops, x), blocks)
                for block in blocks:
                    if outputs:
                        yield outputs[-1:]
                    outputs.append(layer.after_attention(ops, x[block], next(attended)))
                x = ops.xp.concatenate(outputs)
                del outputs, attended
            if index in self.deepstack:
                norm, mlp = self.deepstack[index]
                deepstack.append(mlp(ops, ops.layer_norm(x.reshape(-1, mlp.size), *norm, config.eps)))
        yield [ops.xp.concatenate([self.projector(ops, x), *deepstack], axis=1)]

    def _places(self, pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
        """Return each patch's row, and each patch's column."""
        merge, (height, width) = self.config.merge, pixels.shape[:2]
        grid = np.indices((height // self.config.patch_pixels, width // self.config.patch_pixels), np.int32)
        by_token = grid.reshape(2, -1, merge, grid.shape[2] // merge, merge).swapaxes(2, 3)
        return by_token.reshape(2, -1)

    def _embedded(
        self, pixels: NDArray[np.uint8], rows: NDArray[np.int32], columns: NDArray[np.int32]
    ) -> Tensor:
        config, ops, side = self.config, self.ops, self.config.patch_pixels
        patches = pixels.reshape(-1, side, pixels.shape[1] // side, side, CHANNELS)[rows, :, columns]
        # Each value of each channel is normalised once, and then looked up.
        levels = ((np.arange(256)[:, None] / 255 - config.mean) / config.std).astype(np.float32)
        values = ops.xp.array(levels[patches, np.arange(CHANNELS)].reshape(len(rows), -1))
        positions: Tensor = 0
        for indices, weights in self._position_taps(rows, columns):
            looked_up = ops.embed(ops.xp.array(indices), self.position_table)
            positions = positions + looked_up * ops.xp.array(weights[:, None])
        return ops.linear(
            values.astype(looked_up.dtype), self.patch_embedding, positions.astype(looked_up.dtype)
        )

    def _position_taps(
        self, rows: NDArray[np.int32], columns: NDArray[np.int32]
    ) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
        """Yield rows of the table with their weights. A grid is stretched bilinearly over the tile."""
        side = self.config.table_side
        if self.config.has_sandwich_layers:  # a table for each axis
            yield from ((each, np.ones(len(rows), np.float32)) for each in (columns, side + rows))
            return

        def taps(places: NDArray[np.int32]) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
            exact = places * (side - 1) / max(places.max(), 1)
            below, beyond = exact.astype(np.int32), (exact % 1).astype(np.float32)
            yield below, np.float32(1) - beyond
            if beyond.any():
                yield np.minimum(below + 1, side - 1), beyond

        for row, row_weight in taps(rows):
            for column, column_weight in taps(columns):
                yield row * np.int32(side) + column, row_weight * column_weight

    def _angles(self, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> NDArray[np.float32] | None:
        """Half of a head's pairs turn by the patch's row, and half by its column."""
        config = self.config
        if not config.rope_theta:
            return None
        frequencies = rope.inverse_frequencies(RopeConfig(config.rope_theta), config.head_size // 2)
        axes = (columns, rows) if config.has_sandwich_layers else (rows, columns)
        return np.concatenate(
            [np.multiply(each[:, None], frequencies, dtype=np.float32) for each in axes], axis=1
        )
