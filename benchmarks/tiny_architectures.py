"""A tiny config for each of mlx-lm's architectures. A class takes from one list of values what it knows."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_WINDOW, _LAYERS = 16, 4
_SIZES = [
    (320, "vocab_size num_vocab vocab_size_per_layer_input"),
    (512, "max_position_embeddings n_positions n_ctx model_max_length"),
    (64, "hidden_size n_embd d_model model_dim hidden_dim block_dim dim_model_base mamba_d_ssm"),
    (96, "intermediate_size intermediate_size_mlp ff_intermediate_size ffn_hidden_size n_inner"),
    (32, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (
        32,
        "expert_ffn_hidden_size share_expert_dim shared_intermediate_size block_multiple_of ffn_dim_divisor",
    ),
    (32, "kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim"),
    (16, "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim qk_nope_head_dim kv_channels"),
    (16, "hidden_size_per_head hidden_size_per_layer_input index_head_dim mamba_d_head mamba_head_dim"),
    (_WINDOW, "sliding_window sliding_window_size attention_window_size window_size loop_window_size"),
    (_WINDOW, "attention_chunk_size index_topk"),
    (8, "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state time_step_rank"),
    (8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    (4, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads linear_num_value_heads"),
    (4, "mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts"),
    (4, "conv_kernel conv1d_width mamba_d_conv linear_conv_kernel_dim conv_L_cache"),
    (2, "num_key_value_heads n_kv_heads num_kv_heads swa_num_key_value_heads num_attention_groups"),
    (2, "index_n_heads linear_num_key_heads num_experts_per_tok num_experts_per_token moe_topk moe_top_k"),
    (2, "sliding_window_pattern full_attention_interval layer_group_size attn_layer_period"),
    (2, "expert_layer_period conv_window cla_share_factor moe_k"),
    (1, "n_group n_groups topk_group n_shared_experts num_shared_experts num_shared_expert mamba_expand"),
    (1, "decoder_sparse_step first_k_dense_replace num_dense_layers attn_layer_offset expert_layer_offset"),
    (1, "interleave_moe_layer_step mamba_n_groups"),
    # mlx-lm's defaults for these are not always transformers', which our own decoder follows.
    (False, "tie_word_embeddings"),
    (True, "norm_topk_prob"),
    (1e4, "rope_theta"),
]
# These are given only to a class that has no default for them.
_NEEDED = [
    (1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    (1e4, "swa_rope_theta rotary_emb_base"),
    (0.5, "partial_rotary_factor rotary_pct attention_multiplier residual_multiplier"),
    (1.0, "embedding_multiplier logits_scaling routed_scaling_factor scale_depth scale_emb"),
    (1.0, "block_ffn_dim_multiplier"),
    (20.0, "logits_soft_cap gegelu_limit"),
    (1, "group_norm_size moe_layer_freq"),
    (True, "use_conv_bias use_qk_norm qk_norm use_expert_bias use_qkv_bias use_cla"),
    (True, "add_swa_attention_sink_bias mla_scale_kv_lora mla_scale_q_lora linear_allow_neg_eigval"),
    (False, "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias post_norm"),
    (False, "add_full_attention_sink_bias block_auto_adjust_ff_dim use_mixed_mlp_moe"),
    (None, "rope_scaling"),
    ([], "mlp_only_layers"),
    (["sliding_attention", "full_attention"] * 2, "layer_types"),
    ({"rope_type": "default", "rope_theta": 1e4}, "rope_parameters"),
    ("noaux_tc", "topk_method"),
    ("sigmoid", "scoring_func"),
]
_LONGCAT = {"attention_method": "MLA", "zero_expert_num": 1, "zero_expert_type": "identity", "num_layers": 2}
_KIMI = {
    "linear_attn_config": {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4, "kda_layers": [1, 3]}
}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_ROPE_BY_KIND = {"rope_parameters": {kind: {"rope_theta": 1e4} for kind in _WINDOWED["layer_types"]}}
_QWEN3_5 = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_MISTRAL = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2,
        "llama_4_scaling_beta": 0.1,
        "original_max_position_embeddings": 256,
    }
}
_OWN: dict[str, dict[str, Any]] = {
    "afm7": {"num_kv_reuse_layers": 2},
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 256}},
    "deepseek_v41": {
        "head_dim": 32,
        "index_head_dim": 32,
        "o_groups": 2,
        "compress_ratios": [0, 2, 2, 0],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gemma3n": {
        "num_kv_shared_layers": 2,
        "rope_local_base_freq": 1e3,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.0] * 4,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "gemma4_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 2.0}},
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "laguna": _WINDOWED,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama": {"sliding_window": None},
    "lille-130m": {"block_size": 512},
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | {"ngram_vocab_size_ratio": 2},
    "mamba2": {"time_step_limit": [0.0, 100.0]},
    "mellum": _ROPE_BY_KIND,
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 512}},
    "ministral3": _MISTRAL | _WINDOWED,
    "mistral4": _MISTRAL,
    "muse_spark": {
        "post_norm_eps": 1e-5,
        "layer_rope_theta": [1e4] * 4,
        "final_logit_softcapping": 30.0,
        "output_multiplier": 1.0,
        "moe_hidden_size": 32,
        "num_shared_experts": 0,
    },
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 0, 1], "moe_layer_freq": [0, 1, 1, 1]},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron_h": {"hybrid_override_pattern": "M*-E", "routed_scaling_factor": 1.0},
    "nemotron-nas": {"block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * 4},
    "openelm": {"ffn_multipliers": [1] * 4, "num_query_heads": [4] * 4, "num_kv_heads": [2] * 4},
    "phi3small": {"dense_attention_every_n_layers": 2, "vocab_size": 100352},  # it writes to fixed ids
    "plamo": {"n_shared_head": 2},
    "qwen3_5": _QWEN3_5 | {"num_experts": 0},
    "qwen3_5_moe": _QWEN3_5,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "smollm3": {"sliding_window": None},
    "spark2_5": _ROPE_BY_KIND,
}
_DERIVED = ("qk_head_dim", "per_layer_config", "rope_scaling", "layer_types", "partial_rotary_factor")
# What transformers' defaults need beyond tiny sizes.
_OWN_REFERENCE: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}},
    "gemma3": _WINDOWED,
    "gemma3_text": _WINDOWED,
    "exaone4": {"sliding_window_pattern": "LG", **_WINDOWED},
    **{name: {"global_head_dim": 512} for name in ("gemma4", "gemma4_text", "gemma4_unified")},
    "gpt2": {"n_inner": None},
    "gptj": {"n_inner": None},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "longcat_flash": {"norm_topk_prob": False},
    "mamba2": {"num_heads": 8},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
# The language model inside each class that also takes images or sound.
_INNER = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "llama",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5_moe": "qwen3_next",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def tiny_config(name: str) -> dict[str, Any]:
    if name in _INNER:
        values = tiny_config(_INNER[name]) | _OWN.get(name, {})
        return {"model_type": name, "vocab_size": 320, "text_config": values}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    inner = [
        getattr(module, each) for each in ("TextArgs", "TextConfig", "TextModelArgs") if hasattr(module, each)
    ]
    values = _values(inner[0] if inner else module.ModelArgs) | {"model_type": name} | _OWN.get(name, {})
    return {"model_type": name, "text_config": values} if inner else values


def shrunk_config(model_type: str, module: str) -> dict[str, Any]:
    """Returns transformers' defaults for the type, with tiny sizes and other keys that `module` needs."""
    usual = transformers.CONFIG_MAPPING[model_type]().get_text_config().to_dict()
    sizes = {key: value for value, keys in _SIZES if type(value) is int for key in keys.split()}
    # transformers works out the lists with an entry for each layer.
    layers = usual.get("num_hidden_layers")
    values = {
        key: sizes.get(key, value)
        for key, value in usual.items()
        if not (isinstance(value, list) and len(value) == layers) and key not in _DERIVED
    }
    needed = tiny_config(module)
    needed = needed.get("text_config", needed)
    values |= {key: value for key, value in needed.items() if key not in usual and key not in _DERIVED}
    if values.get("kv_lora_rank"):
        values |= {
            "num_key_value_heads": values["num_attention_heads"],
            "head_dim": values["qk_rope_head_dim"],
        }
    return (
        values
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        | _OWN_REFERENCE.get(model_type, {})
    )


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def _values(arguments: Any) -> dict[str, Any]:
    sizes, needed = (
        {key: value for value, keys in rows for key in keys.split()} for rows in (_SIZES, _NEEDED)
    )
    values = {}
    for field in dataclasses.fields(arguments):
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        if field.name in sizes or (field.name in needed and not has_default):
            values[field.name] = (sizes | needed)[field.name]
    return values
