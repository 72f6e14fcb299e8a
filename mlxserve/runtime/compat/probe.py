"""Sizes a model by building its graph, with no weight read. `plan` runs this module as a child process."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.core.errors import UserError
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.building import build, cast, parameters
from mlxserve.runtime.compat.layout import probe_layout
from mlxserve.runtime.compat.model import CompatModel
from mlxserve.runtime.compat.modules import find_heads, is_embedding, is_experts, is_matrix
from mlxserve.runtime.compat.options import refuse_ignored_options
from mlxserve.sizing.compat_footprint import ProbedSizes
from mlxserve.sizing.compat_probe import Recipe

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_context_length",
    "model_max_length",
    "seq_length",
    "block_size",
)
_HEADS_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_topk",
    "moe_top_k",
    "top_k_experts",
    "moe_k",
)
# For a config that names none. A recurrent model has no limit of its own.
_USUAL_CONTEXT_TOKENS, _USUAL_HEADS = 32768, 32


def probe_sizes(recipe: Recipe) -> ProbedSizes:
    """Measures a model's weights, caches and context, and refuses options that its class would ignore."""
    module, dtype = build(recipe)
    values = recipe.config.text_values
    with library.explained(recipe.config.origin, "run"):
        heads = find_heads(module)
        weights_bytes, active_bytes, outputs = _weigh(module, heads, _first(values, _TOP_K_KEYS))
        cast(module, dtype, set())
        # A few classes evaluate as they go, and must not bring the weights into memory.
        module.apply(lambda array: mx.broadcast_to(mx.ones((), array.dtype), array.shape))
        model = CompatModel(module, heads, dtype)
        layout, layers = probe_layout(model), len(caches := model.new_caches())
        _, rows, vocab_size = model.raw_logits(mx.zeros((1, 2), mx.int32), caches, 1).shape
    refuse_ignored_options(recipe.config)
    model_tokens = _first(values, _CONTEXT_KEYS) or _USUAL_CONTEXT_TOKENS
    if not recipe.config.is_long_context:
        model_tokens = min(model_tokens, recipe.config.short_context_tokens or model_tokens)
    window = None if layout.has_window else _window_tokens(values)
    query_heads = _first(values, _HEADS_KEYS) or _USUAL_HEADS
    head_values = sum(_first(values, (key,)) or 0 for key in ("qk_nope_head_dim", "v_head_dim"))
    return ProbedSizes(
        weights_bytes=weights_bytes,
        active_weights_bytes=active_bytes,
        element_bytes=dtype.size,
        vocab_size=vocab_size,
        model_tokens=min(model_tokens, window or model_tokens),
        is_cut_to_window=(window or model_tokens) < model_tokens,
        bytes_per_token=layout.bytes_per_token,
        layers=layers,
        growing_layers=len(layout.paged) or layers,
        state_bytes=layout.state_bytes,
        is_reusable=layout.is_reusable,
        query_heads=query_heads,
        layer_outputs=outputs // layers,
        has_head=rows == 1,
        expanded_per_token=query_heads * head_values if values.get("kv_lora_rank") else 0,
    )


def _first(values: Mapping[str, Any], keys: tuple[str, ...]) -> int | None:
    return next((value for key in keys if type(value := values.get(key)) is int and value > 0), None)


def _window_tokens(values: Mapping[str, Any]) -> int | None:
    is_off = values.get("use_sliding_window") is False or "sliding" not in str(
        values.get("layer_types") or "sliding"
    )
    return None if is_off else _first(values, ("sliding_window",))


def _weigh(module: Any, heads: list[str], top_k: int | None) -> tuple[int, int, int]:
    """Returns the bytes of all weights and of those that a token reads, and a token's layer outputs."""
    total_bytes = active_bytes = sum(array.nbytes for array in parameters(module).values())
    outputs = 0
    matrices = {path: each for path, each in module.named_modules() if is_matrix(each)}
    is_tied = all(is_embedding(matrices[path]) for path in heads)
    for path, each in matrices.items():
        size_bytes, shape = sum(array.nbytes for array in parameters(each).values()), each.weight.shape
        if is_embedding(each):
            active_bytes -= 0 if is_tied and path in heads else size_bytes
        elif is_experts(each):
            chosen = min(top_k or shape[0], shape[0])
            active_bytes -= size_bytes * (shape[0] - chosen) // shape[0]
            outputs += chosen * shape[1]
        elif path not in heads:
            outputs += math.prod(shape[:-1])
    return total_bytes, active_bytes, outputs


def main() -> None:
    asked = json.load(sys.stdin)
    recipe = Recipe(**asked | {"config": CompatConfig(**asked["config"]), "shards": tuple(asked["shards"])})
    try:
        answer: object = asdict(probe_sizes(recipe))
    except UserError as error:
        answer = str(error)
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
