"""Works out the memory that an encoder will need, before its weights are read and without MLX."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.encoder import EncoderConfig, is_unused
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.checkpoint.opening import needs_own_decoder
from mlxserve.core.memory.budget import PoolShape
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.sizing.footprint import Footprint, process_sizes, step_limits
from mlxserve.sizing.scratch_sizes import FUSED_HEAD_SIZES, LAYERS_IN_FLIGHT
from mlxserve.sizing.weight_sizes import Loading, Stored, is_quantised, loaded_bytes, quantised_twice

FloatName = Literal["bfloat16", "float16", "float32"]

# An encoder keeps no KV. Its pages only count the tokens that wait for a step.
_TOKEN_BYTES = 4
_GPU_PASS_TOKENS, _CPU_PASS_TOKENS = 4096, 512
_STORED_TYPES: dict[str, FloatName] = {"F32": "float32", "BF16": "bfloat16"}


def encoder_dtype(
    tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings, device: DeviceInfo
) -> FloatName:
    """Return the type of the activations: on a GPU that of the weights, or float16 for quantised ones.

    Unlike a decoder's, float32 weights stay so, since bfloat16 would move a reranker's scores.
    """
    if settings.dtype != "auto":
        return settings.dtype
    if not (device.is_gpu and tensors):
        return "float32"
    sizes: Counter[str] = Counter()
    for entry in tensors.values():
        sizes[entry.dtype] += math.prod(entry.shape)
    return _STORED_TYPES.get(sizes.most_common(1)[0][0], "float16")


def estimate_encoder(
    config: EncoderConfig,
    tensors: Mapping[str, TensorEntry] | None,
    settings: EngineSettings,
    device: DeviceInfo,
    cpu_problem: str | None = None,
) -> Footprint:
    """Without `tensors`, the weights are taken to be float32."""
    # These two ask for nothing that an encoder could do otherwise, and may be set for a whole library.
    harmless = replace(settings, kv_cache_dtype="auto", attention="auto")
    if (asked := harmless.refused_by_compat()) and asked.paged_only:
        raise needs_own_decoder(asked.paged_only, config, asked.remedy)
    on_kernels = not (device.is_gpu or cpu_problem or settings.attention == "gather")
    element_bytes = FLOAT32_BYTES if encoder_dtype(tensors, settings, device) == "float32" else 2
    stored = _described_tensors(config)
    if tensors:
        stored = {
            name: Stored(each.dtype, each.shape) for name, each in tensors.items() if not is_unused(name)
        }
    if settings.quantize_bits and is_quantised(stored):
        raise quantised_twice(settings.model_path)
    kept_types = frozenset(BLOCK_TYPES if on_kernels else ())
    weights_bytes = loaded_bytes(
        stored, Loading(element_bytes, on_kernels, settings.quantize_bits, kept_types)
    )
    limits = step_limits(config.max_position_embeddings, settings, device.is_gpu, on_stock_cpu=False)
    usual_tokens = _GPU_PASS_TOKENS if device.is_gpu else _CPU_PASS_TOKENS
    limits = replace(
        limits,
        max_step_tokens=min(settings.max_step_tokens or usual_tokens, 2 * _GPU_PASS_TOKENS),
        prefix_caching=False,
        ngram_drafts=False,
        whole_prompts=True,
    )
    rows = max(limits.max_step_tokens, limits.max_model_len)
    # The input, queries, keys and values with their copies, and the inner layer before and after GELU.
    scratch_bytes = rows * (10 * config.hidden_size + 3 * config.width) * FLOAT32_BYTES
    if not on_kernels:
        is_fused = device.is_gpu and config.hidden_size // config.heads in FUSED_HEAD_SIZES
        scratch_bytes += 0 if is_fused else 2 * config.heads * rows * limits.max_model_len * FLOAT32_BYTES
        scratch_bytes *= LAYERS_IN_FLIGHT * element_bytes // FLOAT32_BYTES
    return Footprint(
        weights_bytes=weights_bytes,
        scratch_bytes=scratch_bytes,
        engine_process_bytes=process_sizes(0)[0],
        front_process_bytes=process_sizes(config.vocab_size)[1],
        active_weights_bytes=weights_bytes,
        shape=PoolShape(1, settings.page_tokens, _TOKEN_BYTES),
        limits=limits,
        most_pool_pages=(limits.max_num_seqs + 1) * (limits.pages_for(limits.max_model_len) + 1),
    )


def _described_tensors(config: EncoderConfig) -> dict[str, Stored]:
    hidden, inner = config.hidden_size, (3 if config.activation == "swiglu" else 2) * config.width
    rows = config.vocab_size + config.positions + config.layers * (4 * hidden + inner + 16)
    return {"all": Stored("F32", (rows, hidden))}
