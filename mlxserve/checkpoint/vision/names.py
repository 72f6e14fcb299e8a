"""Gives a tower's tensors llama.cpp's names, whether transformers, mlx-vlm or Ollama has saved them."""

import re
from collections.abc import Mapping

from mlxserve.checkpoint.checkpoint import TensorEntry

# Each is applied in turn.
_RENAMES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?(vision_tower\.vision_model|vision_model|vision_tower|visual)\.", "v."),
        (r"^(model\.)?(multi_modal_projector|connector|embed_vision)\.", "mm."),
        (r"^v\.(encoder\.layers|blocks)\.", "v.blk."),
        (r"^v\.(embeddings\.patch_embedding|patch_embed(ding|\.proj|der\.input_proj)?)\.", "v.patch_embd."),
        (r"^v\.((embeddings\.)?position_embedding|pos_embed)\.", "v.position_embd."),
        (r"^v\.patch_embedder\.position_embedding_table$", "v.position_embd.weight"),
        (r"^v\.(post_layernorm|merger\.norm)\.", "v.post_ln."),
        (r"^v\.merger\.linear_fc1\.", "mm.0."),
        (r"^v\.merger\.linear_fc2\.", "mm.2."),
        (r"^v\.deepstack\w*(\.\d+\.)(linear_)?", r"v.deepstack\1"),
        (r"^mm\.modality_projection\.proj\.", "mm.model.fc."),
        (r"^mm\.(mm_input_projection[._]|embedding_projection\.)", "mm.input_projection."),
        (r"^mm\.mm_soft_emb_norm\.", "mm.soft_emb_norm."),
        (r"\.linear\.", "."),
        (r"\.(self_attn\.(o|out)_proj|attn\.proj|attn_output)\.", ".attn_out."),
        (r"\.(?:self_attn|attn)\.(qkv|[qkv]_norm|[qkv])(_proj)?\.", r".attn_\1."),
        (r"\.(layer_norm1|norm1|input_layernorm)\.", ".ln1."),
        (r"\.(layer_norm2|norm2|pre_feedforward_layernorm)\.", ".ln2."),
        (r"\.post_attention_layernorm\.", ".attn_post_norm."),
        (r"\.post_feedforward_layernorm\.", ".ffn_post_norm."),
        (r"\.mlp\.((linear_)?fc1|up_proj)\.", ".ffn_up."),
        (r"\.mlp\.((linear_)?fc2|down_proj)\.", ".ffn_down."),
        (r"\.mlp\.gate_proj\.", ".ffn_gate."),
    )
)
# SigLIP's own pooling head, the projector for sound, and Ollama's second copy of the limits.
_USED = re.compile(r"v\.(?!head\.|clamp_data)|mm\.(?!a\.)")
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d+)\.")
_UP_OR_DOWN = re.compile(r"\.ffn_(up|down)\.")


def _renamed(name: str) -> str:
    if not re.match(r"(model\.)?(v|m[mu]|connector|embed_vision)", name):  # most are the decoder's
        return ""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_in_tower(name: str) -> bool:
    return bool(_USED.match(_renamed(name)))


def stored_names(tensors: Mapping[str, TensorEntry]) -> dict[str, str]:
    """Return the files' name for each of the tower's tensors, by ours."""
    names = {ours: name for name in tensors if _USED.match(ours := _renamed(name))}
    # Some number the deepstack's mergers from 0, and some by their layers.
    numbers = sorted({int(match[1]) for name in names if (match := _DEEPSTACK.match(name))})
    names = {
        _DEEPSTACK.sub(lambda match: f"v.deepstack.{numbers.index(int(match[1]))}.", ours): name
        for ours, name in names.items()
    }
    up = tensors.get(names.get("v.blk.0.ffn_up.bias", ""))
    down = tensors.get(names.get("v.blk.0.ffn_down.bias", ""))
    if up and down and up.shape < down.shape:  # as llama.cpp's converter first had them
        other = {"up": ".ffn_down.", "down": ".ffn_up."}
        return {_UP_OR_DOWN.sub(lambda match: other[match[1]], ours): name for ours, name in names.items()}
    return names
