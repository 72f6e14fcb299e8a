"""What a GGUF file calls the modules that the decoder asks for."""

import re

_TOP_LEVEL = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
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
}
_IN_A_HYBRID_LAYER = _IN_A_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_WITHOUT_A_MODULE = {"A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
FUSED_EXPERTS = "ffn_gate_up_exps"
"""llama.cpp's converter can store the experts' gate and up matrices as the halves of one tensor."""


def is_known_tensor(name: str, is_hybrid: bool) -> bool:
    """Whether the decoder has a place for a tensor of this kind, in some layer."""
    inner = re.sub(r"^blk\.\d+\.", "", name)
    if inner in _WITHOUT_A_MODULE.values():
        return is_hybrid
    module, _, part = inner.rpartition(".")
    in_a_layer = (*(_IN_A_HYBRID_LAYER if is_hybrid else _IN_A_LAYER).values(), FUSED_EXPERTS)
    return part in ("weight", "bias") and module in (_TOP_LEVEL.values() if inner == name else in_a_layer)


def gguf_name(name: str, is_hybrid: bool) -> str:
    """`blk.3.attn_q.bias` for `model.layers.3.self_attn.q_proj.bias`."""
    module, _, part = name.rpartition(".")
    if module in _TOP_LEVEL:
        return f"{_TOP_LEVEL[module]}.{part}"
    layer, _, inner = module.removeprefix("model.layers.").partition(".")
    if part in _WITHOUT_A_MODULE:
        return f"blk.{layer}.{_WITHOUT_A_MODULE[part]}"
    return f"blk.{layer}.{(_IN_A_HYBRID_LAYER if is_hybrid else _IN_A_LAYER)[inner]}.{part}"
