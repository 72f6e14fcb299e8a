"""Reads a vision tower from an mmproj file, or from a model's own file, where Ollama may keep it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import damaged
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.gguf.tensors import tensor_table
from mlxserve.checkpoint.gguf.vocabulary import read_list
from mlxserve.checkpoint.vision.config import TowerCheckpoint
from mlxserve.checkpoint.vision.families import TowerFamily, TowerSource
from mlxserve.checkpoint.vision.names import stored_names
from mlxserve.core.errors import UserError

_VISION_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "spatial_merge_size": "spatial_merge_size",
    "projector.scale_factor": "pooling_kernel_size",
}
_PROCESSOR_KEYS = {
    "image_min_pixels": "min_pixels",
    "shortest_edge": "min_pixels",
    "image_max_pixels": "max_pixels",
    "longest_edge": "max_pixels",
}
_GEMMA_3_MERGE = 4


def read_gguf_tower(
    path: Path, mmproj: Path | None, model: ModelConfig, family: TowerFamily, max_tokens: int | None
) -> TowerCheckpoint | None:
    """Return the tower in `mmproj`, or else in the model's own file, which mostly has none."""
    own_headers = read_parts(path)
    headers = read_parts(mmproj) if mmproj else own_headers
    fields, stored = headers[0].fields, tensor_table(headers)
    names, kind = stored_names(stored), family.projector_type
    if not (names or mmproj):
        return None
    architecture = fields.text("general.architecture")
    found_kind = fields.get("clip.vision.projector_type", fields.get("clip.projector_type"))
    size = fields.get("clip.vision.projection_dim", model.hidden_size)
    if mmproj and (found_kind, size) != (kind, model.hidden_size):
        what = (
            f"a projector of the type {found_kind!r:.40} and the size {size}"
            if found_kind
            else "no projector"
        )
        raise UserError(
            f"{mmproj} is {what}, and this model needs {kind!r} and {model.hidden_size}. Use the mmproj file "
            "that was published with it."
        )
    tensors = {ours: stored[name] for ours, name in names.items()}
    values = _as_config(fields, f"{architecture}.vision", tensors)
    values["text_config"] = _text_config(own_headers[0].fields, model)
    processor = Fields(_as_processor(fields, f"{architecture}.vision"), fields.origin)
    config = family.describe(
        TowerSource(Fields(values, fields.origin), processor, model.hidden_size, max_tokens)
    )
    return TowerCheckpoint(headers[0].path, config, tensors, names)


def _as_config(fields: Fields, prefix: str, tensors: Mapping[str, TensorEntry]) -> dict[str, Any]:
    """Return what config.json would say. Ollama's metadata lack what the tensors' shapes show."""
    if missing := {"v.blk.0.ffn_up.weight", "v.position_embd.weight"} - tensors.keys():
        raise damaged(fields.origin, f"tensor {min(missing)} is missing")
    vision = {ours: fields.get(f"{prefix}.{key}") for key, ours in _VISION_KEYS.items()}
    positions = math.prod(tensors["v.position_embd.weight"].shape[-2:-1])
    deepstack = None
    if fields.get(key := f"{prefix}.is_deepstack_layers"):
        deepstack = [index for index, is_used in enumerate(read_list(fields, key, bool)) if is_used]
    elif fields.get(key := f"{prefix}.deepstack_visual_indexes"):
        deepstack = read_list(fields, key, int)
    vision |= {
        "intermediate_size": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "num_position_embeddings": positions,
        "position_embedding_size": positions,
        "standardize": "v.std_bias" in tensors,
        "deepstack_visual_indexes": deepstack,
    }
    merge = fields.count(f"{prefix}.projector.scale_factor", _GEMMA_3_MERGE)
    return {
        "vision_config": vision,
        "scale_factor": vision["pooling_kernel_size"],
        "mm_tokens_per_image": positions // merge**2,
    }


def _as_processor(fields: Fields, prefix: str) -> dict[str, Any]:
    values = {
        ours: value for key, ours in _PROCESSOR_KEYS.items() if (value := fields.get(f"{prefix}.{key}"))
    }
    for name in ("image_mean", "image_std"):
        if fields.get(f"{prefix}.{name}"):
            values[name] = read_list(fields, f"{prefix}.{name}", float)
    return values | {"size": {"longest_edge": fields.get(f"{prefix}.preproc_image_size")}}


def _text_config(fields: Fields, model: ModelConfig) -> dict[str, Any]:
    key = f"{fields.get('general.architecture')}.rope.dimension_sections"
    return {
        "rope_parameters": {"mrope_section": read_list(fields, key, int) if fields.get(key) else None},
        # No file says so, but Gemma 4's small models, whose layers have inputs of their own, are causal.
        "use_bidirectional_attention": None if model.layers[0].input_size else "vision",
    }
