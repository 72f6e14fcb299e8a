"""Says what a GGUF file calls the modules that the decoder asks for."""

import re

from mlxserve.checkpoint.config import TensorRules

_TOP_LEVEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# An MTP head is read as a model of one layer, which has these beside it.
_AROUND_MTP_LAYER = {
    "model.fc": "nextn.eh_proj",
    "model.pre_fc_norm_embedding": "nextn.enorm",
    "model.pre_fc_norm_hidden": "nextn.hnorm",
}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.switch_mlp.gate_proj": "ffn_gate_exps",
    "mlp.switch_mlp.up_proj": "ffn_up_exps",
    "mlp.switch_mlp.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
FUSED_EXPERTS = "ffn_gate_up_exps"
"""llama.cpp's converter can store the experts' gate and up matrices as the halves of one tensor."""


def is_known_tensor(name: str, rules: TensorRules) -> bool:
    """Return whether the decoder has a place for a tensor of this kind, in some layer."""
    inner = re.sub(r"^blk\.\d+\.", "", name)
    known = _TOP_LEVEL.values() if inner == name else (*_in_a_layer(rules).values(), FUSED_EXPERTS)
    module, _, part = inner.rpartition(".")
    return inner in known or (part in ("weight", "bias") and module in known)


def gguf_name(name: str, rules: TensorRules) -> str:
    """Return `blk.3.attn_q.bias` for `model.layers.3.self_attn.q_proj.bias`."""
    module, _, part = name.rpartition(".")
    if outer := _TOP_LEVEL.get(module) or _AROUND_MTP_LAYER.get(module):
        return f"{outer}.{part}"
    layer, _, inner = module.removeprefix("model.layers.").partition(".")
    names = _in_a_layer(rules)
    # A tensor that is neither a weight nor a bias is listed by its whole name.
    return f"blk.{layer}." + (names.get(f"{inner}.{part}".lstrip(".")) or f"{names[inner]}.{part}")


def _in_a_layer(rules: TensorRules) -> dict[str, str]:
    return {**_IN_A_LAYER, **rules.gguf_names}
