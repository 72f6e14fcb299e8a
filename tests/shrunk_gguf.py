"""Converts the models of shrunk.py to GGUF. The `gguf` package names the tensors, as for llama.cpp."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests import to_gguf

ARCHITECTURES = {
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "glm4_moe_lite": gguf.MODEL_ARCH.DEEPSEEK2,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
}
SAME_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
}


def convert(folder, out, experts_type="F32"):
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(out, name := gguf.MODEL_ARCH_NAMES[architecture])
    keys = {key: config.get(source) for key, source in SAME_KEYS.items()} | rope_keys(config)
    for key, value in (keys | OWN_KEYS[name](config)).items():
        if type(value) is int:
            writer.add_uint32(f"{name}.{key}", value)
        elif value is not None:
            writer.add_key_value(f"{name}.{key}", value, gguf.GGUFValueType.get_type(value))
    to_gguf.write_tokenizer(writer, folder, config, None)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for source, values in tensors(folder, config):
        target = names.get_name(source, try_suffixes=(".weight", ".bias", ".scale"))
        kind = gguf.GGMLQuantizationType[experts_type if target.endswith("exps.weight") else "F32"]
        writer.add_tensor(
            target, gguf.quants.quantize(values.float().contiguous().numpy(), kind), raw_dtype=kind
        )
    if name == "gemma4":
        pairs = np.arange(config["global_head_dim"] // 2)
        writer.add_tensor("rope_freqs.weight", np.where(pairs < len(pairs) / 4, 1, 1e30).astype(np.float32))
    to_gguf.save(writer)
    return out


def rope_keys(config):
    scaling = config.get("rope_scaling") or {}
    floats = {"freq_base": config.get("rope_theta", 1e6), "scaling.factor": scaling.get("factor")}
    floats |= {f"scaling.yarn_{name}": scaling.get(name) for name in ("beta_fast", "beta_slow")}
    floats |= {"scaling.yarn_log_multiplier": scaling.get("mscale_all_dim", 0) / 10}
    return {f"rope.{key}": float(value) for key, value in floats.items() if value} | {
        "rope.scaling.type": scaling.get("rope_type", scaling.get("type")),
        "rope.scaling.original_context_length": scaling.get("original_max_position_embeddings"),
    }


def gemma_4_keys(config):
    has_window = [kind == "sliding_attention" for kind in config["layer_types"]]
    full_heads = config["num_global_key_value_heads"] or config["num_key_value_heads"]
    shared, width = config["num_kv_shared_layers"], config["intermediate_size"]
    sizes = {
        f"{name}{kind}": config[source]
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        for kind, source in (("", "global_head_dim"), ("_swa", "head_dim"))
    }
    return sizes | {
        "rope.freq_base_swa": 1e4,
        "attention.head_count_kv": [
            config["num_key_value_heads"] if each else full_heads for each in has_window
        ],
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": shared,
        "feed_forward_length": [width] * (len(has_window) - shared) + [2 * width] * shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["top_k_experts"],
    }


def latent_keys(config):
    rotary_size = config["qk_rope_head_dim"]
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + rotary_size,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotary_size,
        "attention.value_length_mla": config["v_head_dim"],
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "rope.dimension_count": rotary_size,
        "expert_count": config["n_routed_experts"],
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
    }


OWN_KEYS = {
    "gemma3": lambda config: {"rope.freq_base_swa": float(config["rope_local_base_freq"])},
    "gemma4": gemma_4_keys,
    "gpt-oss": lambda config: {
        "expert_count": config["num_local_experts"],
        "expert_feed_forward_length": config["intermediate_size"],
    },
    "deepseek2": latent_keys,
}


def tensors(folder, config):
    """Yields each tensor in GGUF's shape, under a name that the `gguf` package can translate."""
    stored, kind = load_file(folder / "model.safetensors"), config["model_type"]
    for name, values in stored.items():
        if kind == "gemma3_text" and name.endswith("norm.weight"):
            yield name, values.float() + 1
        elif kind == "gpt_oss" and ".experts." in name:
            module, part = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
            values = values if part == "bias" else values.transpose(1, 2)
            if "gate_up" in name:
                yield f"{module.replace('gate_up', 'gate')}.{part}", values[:, ::2]
                yield f"{module.replace('gate_up', 'up')}.{part}", values[:, 1::2]
            else:
                yield f"{module}.{part}", values
        elif ".experts.0." in name:
            each = [
                stored[name.replace("experts.0.", f"experts.{n}.")] for n in range(config["n_routed_experts"])
            ]
            yield name.replace("experts.0.", "experts."), torch.stack(each)
        elif "kv_b_proj" in name:
            by_head = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
            yield name.replace("kv_b", "k_b"), by_head[:, : config["qk_nope_head_dim"]].transpose(1, 2)
            yield name.replace("kv_b", "v_b"), by_head[:, config["qk_nope_head_dim"] :]
        elif name.endswith("router.scale"):
            yield name.replace("router.", "router.proj."), values
        elif name.endswith("per_expert_scale"):
            yield name.replace("router.per_expert_", "experts.down_proj."), values
        elif name.endswith("correction_bias"):
            yield name.replace("_bias", ".bias"), values
        elif not name.partition(".experts.")[2][:1].isdigit():
            yield name if name.endswith((".weight", ".bias")) else f"{name}.weight", values
