"""What to_gguf.py does differently for Qwen's hybrid models. The names are the gguf package's."""

import gguf
import numpy as np

ARCHITECTURES = {"qwen3_next": "qwen3next", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}


def is_hybrid(config):
    return config["model_type"] in ARCHITECTURES


def write_config(writer, config):
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    rotary_size = int(config["head_dim"] * config["rope"]["partial_rotary_factor"])
    writer.add_rope_dimension_count(rotary_size)
    if config["architecture"] != "qwen3next":
        third = rotary_size // 6
        sections = config["rope"].get("mrope_section", [rotary_size // 2 - 2 * third, third, third])
        writer.add_rope_dimension_sections([*sections, 0])
    if config["experts"]:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def layer_tensors(left, take, layer, config):
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == config["architecture"])
    names, source = gguf.get_tensor_name_map(arch, layer + 1), f"model.layers.{layer}."
    own = tuple(source + part for part in ("linear_attn", "post_attention", "mlp.shared"))
    for stored in [name for name in left if name.startswith(own)]:
        for name, values in converted(stored, take(stored), config):
            yield names.get_name(name, (".weight", ".bias")), values


def converted(name, values, config):
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]

    def tiled(values):
        """Qwen3.5's value heads, along the first axis, in the order in which ggml broadcasts keys."""
        if config["architecture"] == "qwen3next":
            return values
        return values.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(values.shape)

    if "in_proj_qkvz" in name:
        ends = np.cumsum([key_size, key_size, heads // keys * value_size])
        parts = np.split(values.reshape(keys, -1, values.shape[1]), ends, axis=1)
        *qkv, z = (part.reshape(-1, values.shape[1]) for part in parts)
        yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield name.replace("qkvz", "z"), z
    elif "in_proj_qkv" in name or "conv1d" in name:
        queries_and_keys, rest = np.split(values.squeeze(), [2 * keys * key_size])
        yield name, np.concatenate([queries_and_keys, tiled(rest)])
    elif "out_proj" in name:
        yield name, tiled(values.T).T
    elif name.endswith("A_log"):
        yield name, tiled(-np.exp(values))
    elif name.endswith("dt_bias"):
        yield name.replace("dt_bias", "dt_proj.bias"), tiled(values)
    else:
        yield name, tiled(values) if "in_proj" in name else values
