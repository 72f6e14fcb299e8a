"""Small random models of Gemma, gpt-oss, GLM and DeepSeek, made by shrinking their makers' configs."""

import json
from collections import namedtuple

import mlx.core as mx
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.support import third_party_data

Quantised = namedtuple("Quantised", ["folder", "rounded"])
WINDOW = 16
_SMALL = {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 128, "max_position_embeddings": 4096}
_SMALL |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": tiny.IM_END}
_S, _F = "sliding_attention", "full_attention"
_GEMMA_4 = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": WINDOW}
_GEMMA_4 |= {"intermediate_size": 96, "final_logit_softcapping": 8.0}
_LATENT = {
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "intermediate_size": 96,
}
_LATENT |= {"kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}
_LATENT |= {"moe_intermediate_size": 64, "n_routed_experts": 12, "num_experts_per_tok": 3}
MODELS = {
    "gemma3": (
        "gemma-3-1b",
        {"num_hidden_layers": 6, "num_attention_heads": 2, "head_dim": 64, "query_pre_attn_scalar": 64}
        | {"intermediate_size": 96, "sliding_window": WINDOW}
        # As the 4B and larger have.
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma-4-26B-A4B",
        _GEMMA_4
        | {"num_hidden_layers": 3, "layer_types": [_S, _S, _F], "num_global_key_value_heads": 1}
        | {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64},
    ),
    # With the options of E2B.
    "gemma4-small": (
        "gemma-4-26B-A4B",
        _GEMMA_4
        | {"num_hidden_layers": 5, "layer_types": [_S, _S, _F, _S, _F], "num_kv_shared_layers": 2}
        | {
            "enable_moe_block": False,
            "num_experts": None,
            "top_k_experts": None,
            "moe_intermediate_size": None,
        }
        | {"attention_k_eq_v": False, "num_global_key_value_heads": None, "global_head_dim": 128}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32}
        | {"vocab_size_per_layer_input": tiny.VOCAB_SIZE},
    ),
    "gpt-oss": (
        "gpt-oss-20b",
        {"num_hidden_layers": 2, "layer_types": [_S, _F], "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"intermediate_size": 64, "num_local_experts": 8, "sliding_window": WINDOW}
        | {"max_position_embeddings": 131072},
    ),
    "glm": ("GLM-4.7-Flash", _LATENT | {"q_lora_rank": 64}),
    # With the options of DeepSeek-V3, and queries of full rank as its smaller relatives have.
    "deepseek": (
        "GLM-4.7-Flash",
        _LATENT
        | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "q_lora_rank": None}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "rope_theta": 10000}
        | {
            "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 128}
            | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
}


def published(name):
    return json.loads(third_party_data(f"configs/{name}.json").read_text())


def config_of(name, **changes):
    """The language model's config, with the maker's own keys."""
    source, sizes = MODELS[name]
    values = published(source)
    values = values.get("text_config", values) | _SMALL | sizes | changes
    return {key: value for key, value in values.items() if key != "quantization_config"}


def write_model(folder, name, dtype=torch.bfloat16, **changes):
    """No tensor is left at a neutral value, and experts' gates are large enough to be clipped."""
    values = config_of(name, **changes)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if "norm" in key or key.endswith(("scale", "scalar")):
            # Gemma 4 does not scale its scores, so its norms do.
            gain = (
                0.4 if name.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")) else 1
            )
            gain = 3 if key == "model.norm.weight" else gain
            tensor.uniform_(0.5 * gain, 1.5 * gain, generator=generator)
            tensor -= float(name == "gemma3")  # it adds that back
        elif key.endswith(("bias", "sinks")):
            tensor.normal_(0, 2 if key.endswith("sinks") else 0.3, generator=generator)
        else:
            is_transposed = name == "gpt-oss" and tensor.ndim == 3
            gain = 4 if is_transposed and "gate_up" in key else 0.2 if is_transposed else 1
            tensor.normal_(0, gain * tensor.shape[-1 - is_transposed] ** -0.5, generator=generator)
    model.to(dtype).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))
    tiny.write_tokenizer(folder)
    return folder


def in_mxfp4(source, folder, rounded):
    """Writes gpt-oss as its maker does, and in `rounded` the same weights as floats."""
    stored, floats = {}, load_file(source / "model.safetensors")
    for name, tensor in floats.items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            stored[name] = tensor
            continue
        words, scales = mx.quantize(mx.array(tensor.float().transpose(1, 2).numpy().copy()), mode="mxfp4")
        stored[f"{name}_blocks"] = torch.tensor(np.array(words.view(mx.uint8)).reshape(*scales.shape, 16))
        stored[f"{name}_scales"] = torch.tensor(np.array(scales))
        values = np.array(mx.dequantize(words, scales, mode="mxfp4", dtype=mx.float32))
        floats[name] = torch.tensor(values).transpose(1, 2).contiguous().to(tensor.dtype)
    config = json.loads((source / "config.json").read_text())
    scheme = {"quantization_config": published("gpt-oss-20b")["quantization_config"]}
    for target, tensors, values in ((folder, stored, config | scheme), (rounded, floats, config)):
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
        (target / "config.json").write_text(json.dumps(values))
        tiny.write_tokenizer(target)
    return Quantised(folder, rounded)
