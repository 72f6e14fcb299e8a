"""Presents a model's tensors in the one layout that the decoder knows, whatever the file's is."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.checkpoint import Checkpoint, is_original_layout
from mlxserve.checkpoint.layer_spec import AttentionConfig, DeltaShape, Latent
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix, Ops
from mlxserve.weights.latent import rope_order, split_kv_b, split_queries
from mlxserve.weights.matrices import rearranged, with_rows
from mlxserve.weights.reader import ForwardingReader, Reader

Order = NDArray[np.intp]


class LayoutReader(ForwardingReader):
    """Reads through another `Reader`, and rearranges what a layer's spec or the tensor rules call for:

    - With an output gate, `q_proj` is the queries alone, and `self_attn.gate_proj` the gates between them.
    - With partial RoPE, a head's rotated elements are spread over both halves, where ours looks for pairs.
    - Where values come from the keys' projection, `v_proj` is a copy of it.
    - Latent attention has the modules of latent.py.
    - A centred norm has its one added.
    - A recurrent layer has four input projections, and value heads that share a key are neighbours.
    - Its convolution is [taps, channels], and `log_decay` stands for -exp(A_log).
    """

    def __init__(self, checkpoint: Checkpoint, inner: Reader, ops: Ops) -> None:
        super().__init__(inner)
        self._ops = ops
        self._origin, self._config = checkpoint.path, checkpoint.config
        self._is_gguf = checkpoint.format == "gguf"
        self._is_original = not self._is_gguf and (
            checkpoint.config.tensor_rules.is_known_original or is_original_layout(checkpoint.tensors)
        )
        self._is_tiled = self._config.tensor_rules.has_tiled_values
        self._split_off: dict[str, Matrix] = {}

    def conversions(self) -> list[str]:
        return self._inner.conversions()

    def experts(self, module: str, count: int, outputs: int, inputs: int) -> Iterator[Matrix]:
        if module in self._split_off:
            return iter([self._split_off.pop(module)])
        mixer, (block, _, part) = self._mixer_of(module), module.rpartition(".")
        if part == "embed_q" and not self._inner.has(f"{module}.weight"):
            assert isinstance(mixer, AttentionConfig)
            assert mixer.latent is not None
            keys, self._split_off[f"{block}.unembed_out"] = split_kv_b(
                self._inner, block, mixer, mixer.latent, self._ops
            )
            return iter([keys])
        return self._inner.experts(module, count, outputs, inputs)

    def floats(self, name: str, *sizes: int) -> mx.array:
        mixer = self._mixer_of(name)
        if isinstance(mixer, DeltaShape):
            return self._recurrent_floats(mixer, name, *sizes)
        vector, centred = self._inner.floats(name, *sizes), self._config.tensor_rules.centred_norms
        # Conversions may copy an MTP head as it was. Its first norm is below 1, so centred it is negative.
        if name.endswith(".pre_fc_norm_embedding.weight") and vector.astype(mx.float32).mean() < 0:
            self._is_original = True
        if self._is_original and centred and centred.search(name):
            vector = vector.astype(mx.float32) + 1
        if mixer and mixer.unrotated_size and name.endswith(("q_norm.weight", "k_norm.weight")):
            return vector[mx.array(_pairs_apart(mixer))]
        return vector

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        if module in self._split_off:
            return self._split_off.pop(module)
        mixer = self._mixer_of(module)
        if isinstance(mixer, DeltaShape):
            return self._recurrent_matrix(mixer, module, outputs, inputs)
        if mixer and mixer.latent:
            return self._latent_matrix(mixer, mixer.latent, module, outputs, inputs)
        if mixer and mixer.output_gate and module.endswith(".q_proj"):
            both = self._inner.matrix(module, 2 * outputs, inputs)
            heads = np.arange(2 * outputs).reshape(-1, 2, mixer.head_size)
            self._split_off[module.replace(".q_proj", ".gate_proj")] = with_rows(both, heads[:, 1])
            return with_rows(both, heads[:, 0, _pairs_apart(mixer)])
        matrix = self._inner.matrix(module, outputs, inputs)
        if mixer and mixer.value_is_key and module.endswith(".k_proj"):
            self._split_off[module.replace(".k_proj", ".v_proj")] = matrix
        if mixer and mixer.unrotated_size and module.endswith((".q_proj", ".k_proj")):
            return with_rows(matrix, np.arange(outputs).reshape(-1, mixer.head_size)[:, _pairs_apart(mixer)])
        return matrix

    def _latent_matrix(
        self, attention: AttentionConfig, latent: Latent, module: str, outputs: int, inputs: int
    ) -> Matrix:
        block, _, part = module.rpartition(".")
        if part == "q_plain_proj":
            plain, self._split_off[f"{block}.q_rotary_proj"] = split_queries(
                self._inner, block, attention, latent, inputs
            )
            return plain
        matrix = self._inner.matrix(module, outputs, inputs)
        if part != "kv_a_proj_with_mqa":
            return matrix
        size = attention.latent_size
        return with_rows(matrix, np.concatenate([np.arange(size), size + rope_order(attention, latent)]))

    def _mixer_of(self, name: str) -> AttentionConfig | DeltaShape | None:
        """Return the mixer that a tensor is part of, if it is part of one."""
        layer = self._config.layer_of(name)
        return layer.mixer if layer and (".self_attn." in name or ".linear_attn." in name) else None

    def _recurrent_floats(self, shape: DeltaShape, name: str, *sizes: int) -> mx.array:
        if name.endswith(".conv1d.weight"):
            return self._convolution(shape, name, *sizes)
        head_order = mx.array(self._value_order(shape, 1))
        if name.endswith(".log_decay"):
            stored = self._inner.floats(name.replace("log_decay", "A_log"), *sizes).astype(mx.float32)
            return (stored if self._is_gguf else -mx.exp(stored))[head_order]
        vector = self._inner.floats(name, *sizes)
        return vector[head_order] if name.endswith(".dt_bias") else vector

    def _recurrent_matrix(self, shape: DeltaShape, module: str, outputs: int, inputs: int) -> Matrix:
        block, _, part = module.rpartition(".")
        if part in ("in_proj_qkv", "in_proj_b") and not self._inner.has(f"{module}.weight"):
            fused = f"{block}.in_proj_{'qkvz' if part == 'in_proj_qkv' else 'ba'}"
            if self._inner.has(f"{fused}.weight"):
                return self._unfused(shape, fused, inputs)
        matrix = self._inner.matrix(module, outputs, inputs)
        return self._untiled(shape, part, matrix) if self._is_tiled else matrix

    def _convolution(self, shape: DeltaShape, name: str, taps: int, channels: int) -> mx.array:
        stored = (taps,) if self._is_gguf else (1, taps) if self._is_original else (taps, 1)
        by_channel = self._inner.floats(name, channels, *stored).reshape(channels, taps)
        return by_channel[mx.array(self._channel_order(shape))].T

    def _unfused(self, shape: DeltaShape, module: str, inputs: int) -> Matrix:
        """Qwen3-Next stores all that belongs to one key head together. Returns the first of the two parts."""
        block = module.rpartition(".")[0]
        group = shape.value_heads // shape.key_heads
        sizes, last = [group, group], "a"
        if module.endswith("qkvz"):
            sizes, last = [shape.key_size] * 2 + [group * shape.value_size] * 2, "z"
        fused = self._inner.matrix(module, shape.key_heads * sum(sizes), inputs)
        by_key = np.arange(fused.outputs).reshape(shape.key_heads, -1)
        *first, second = np.split(by_key, np.cumsum(sizes[:-1]), axis=1)
        self._split_off[f"{block}.in_proj_{last}"] = with_rows(fused, second)
        return with_rows(fused, np.concatenate([part.ravel() for part in first]))

    def _untiled(self, shape: DeltaShape, part: str, matrix: Matrix) -> Matrix:
        heads, size = shape.value_heads, shape.value_size
        if part == "in_proj_qkv":
            return with_rows(matrix, self._channel_order(shape))
        if part != "out_proj":
            return with_rows(matrix, self._value_order(shape, matrix.outputs // heads))
        if heads == shape.key_heads:
            return matrix
        if matrix.is_blocks and size % matrix.group_size:
            return replace(
                matrix, input_order=mx.array(np.argsort(self._value_order(shape, size)).astype(np.int32))
            )
        if matrix.bits and size % matrix.group_size:
            raise UserError(
                f"{self._origin}: value heads of {size} elements cannot be reordered once they are quantised "
                f"in groups of {matrix.group_size}. Use an unquantised file, with --quantize if you like."
            )
        order = mx.array(self._value_order(shape, 1))
        return rearranged(matrix, lambda array: array.reshape(len(array), heads, -1)[:, order].flatten(1))

    def _value_order(self, shape: DeltaShape, size: int) -> Order:
        """Return where the file has each element, for `size` of them in every value head."""
        stored = np.arange(shape.value_heads * size)
        return stored.reshape(-1, shape.key_heads, size).swapaxes(0, 1).ravel() if self._is_tiled else stored

    def _channel_order(self, shape: DeltaShape) -> Order:
        first_value = 2 * shape.keys
        return np.concatenate(
            [np.arange(first_value), first_value + self._value_order(shape, shape.value_size)]
        )


def _pairs_apart(attention: AttentionConfig) -> Order:
    """Scores do not depend on the order of a head's elements, as long as queries and keys agree on it."""
    parts = np.split(np.arange(attention.head_size), [attention.rotary_size])
    turning, still = (np.split(part, 2) for part in parts)
    return np.concatenate([turning[0], still[0], turning[1], still[1]])
