"""Converts a Hugging Face checkpoint with a byte-level BPE tokenizer to GGUF, laid out as llama.cpp's own.

python -m tests.to_gguf FOLDER OUT.gguf [--type F16]
"""

import argparse
import json
import math
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from tests import to_gguf_hybrid

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl_text": "qwen3vl",
    "granitemoe": "granitemoe",
} | to_gguf_hybrid.ARCHITECTURES
INTERLEAVED = ("llama", "granitemoe", "mistral3")
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
}
PROJECTIONS = ("gate", "up", "down")
FUSED_EXPERTS = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)


def convert(folder, out, dtype="F16", pre=None):
    """`pre` names the pre-tokenizer, and is guessed when absent. Returns `out`."""
    folder, dtype = Path(folder), dtype.upper()
    config = read_config(folder)
    writer = gguf.GGUFWriter(out, config["architecture"])
    writer.add_name(Path(out).stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_config(writer, config)
    write_tokenizer(writer, folder, config, pre)
    for name, values in tensors(folder, config):
        is_small = values.ndim == 1 or "ffn_gate_inp" in name or "conv1d" in name
        kind = gguf.GGMLQuantizationType["F32" if is_small else dtype]
        writer.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    save(writer)
    return out


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_config(folder):
    """config.json, with one spelling for what transformers 4 and 5 spell differently."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {"rope_theta": config.get("rope_theta", 1e4), "rope_type": rope.get("type", "default")}
    return config | {
        "architecture": ARCHITECTURES[config["model_type"]],
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "experts": config.get("num_experts") or config.get("num_local_experts"),
        "rope": defaults | rope,
    }


def write_config(writer, config):
    architecture = config["architecture"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    if "intermediate_size" in config:
        writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    write_rope(writer, config["rope"])
    if architecture in INTERLEAVED:
        writer.add_vocab_size(config["vocab_size"])
        writer.add_rope_dimension_count(config["head_dim"])
    if config["experts"]:
        writer.add_expert_count(config["experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if architecture == "qwen3vl":
        writer.add_rope_dimension_sections([*config["rope"]["mrope_section"], 0])
    if architecture == "qwen3moe":
        all_sparse = not config.get("mlp_only_layers") and config.get("decoder_sparse_step", 1) == 1
        if not (config.get("norm_topk_prob") and all_sparse):
            raise ValueError("GGUF's qwen3moe needs norm_topk_prob and experts in every layer")
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if to_gguf_hybrid.is_hybrid(config):
        to_gguf_hybrid.write_config(writer, config)
    if architecture == "mistral3":
        rope = config["rope"]
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if architecture == "granitemoe":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def write_rope(writer, rope):
    kind = rope["rope_type"]
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if kind not in ("default", "llama3"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def write_tokenizer(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    tokens, kinds = token_table(tokenizer, config["vocab_size"])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    if not merges:
        # A file must have one. This joins two 0xFF bytes, which no text holds, into a row of padding.
        spare = kinds.index(gguf.TokenType.UNUSED)
        merges, tokens[spare], kinds[spare] = ["ÿ ÿ"], "ÿÿ", gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre or guess_pre(tokenizer["pre_tokenizer"]))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    ids = {text: index for index, text in enumerate(tokens)}
    for role in ("bos", "eos", "unk", "pad"):
        text = settings.get(f"{role}_token")
        token = ids.get(text["content"] if isinstance(text, dict) else text, config.get(f"{role}_token_id"))
        if isinstance(token, int):
            getattr(writer, f"add_{role}_token_id")(token)
    adds_bos = '"SpecialToken"' in json.dumps(tokenizer.get("post_processor"))
    writer.add_add_bos_token(bool(settings.get("add_bos_token", adds_bos)))
    jinja = folder / "chat_template.jinja"
    if template := jinja.read_text("utf-8") if jinja.exists() else settings.get("chat_template"):
        writer.add_chat_template(template)


def token_table(tokenizer, rows):
    tokens = [f"[PAD{index}]" for index in range(rows)]
    kinds = [gguf.TokenType.UNUSED] * rows
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        text = tokens[added["id"]] = added["content"]
        is_control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    return tokens, kinds


def guess_pre(pre_tokenizer):
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step["type"] for step in steps]
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    regex = steps[0].get("pattern", {}).get("Regex", "")
    if r"\p{L}+|\p{N}{1,3}|" in regex:
        return "llama-bpe"
    if r"\p{L}+|\p{N}|" in regex:
        return "qwen2"
    raise ValueError("unknown pre-tokenizer: name it with `pre`")


def tensors(folder, config):
    """(GGUF name, float32 values) for every tensor."""
    left, is_hybrid = {}, to_gguf_hybrid.is_hybrid(config)
    for path in folder.glob("*.safetensors"):
        left |= load_file(path)

    def take(name):
        is_centred = is_hybrid and name.endswith("norm.weight") and "linear_attn" not in name
        return left.pop(name).float().numpy() + is_centred

    if config["rope"]["rope_type"] == "llama3":
        yield "rope_freqs.weight", llama3_divisors(config["rope"], config["head_dim"])
    yield "token_embd.weight", take("model.embed_tokens.weight")
    for layer in range(config["num_hidden_layers"]):
        source, target = f"model.layers.{layer}", f"blk.{layer}"
        if is_hybrid:
            yield from to_gguf_hybrid.layer_tensors(left, take, layer, config)
        for old, new in LAYER_NAMES.items():
            for part in (part for part in ("weight", "bias") if f"{source}.{old}.{part}" in left):
                values = take(f"{source}.{old}.{part}")
                if config["architecture"] in INTERLEAVED and new in ("attn_q", "attn_k"):
                    values = interleave(values, config["head_dim"])
                yield f"{target}.{new}.{part}", values
        if config["experts"]:
            stacks = take_experts(left, take, source, config["experts"])
            for kind, values in zip(PROJECTIONS, stacks, strict=True):
                yield f"{target}.ffn_{kind}_exps.weight", values
    yield "output_norm.weight", take("model.norm.weight")
    if config.get("tie_word_embeddings"):
        left.pop("lm_head.weight", None)
    else:
        yield "output.weight", take("lm_head.weight")
    if left:
        raise ValueError(f"unconverted tensors: {sorted(left)[:5]}")


def take_experts(left, take, layer, count):
    for gate_up, down in FUSED_EXPERTS:
        if f"{layer}.{gate_up}" in left:
            return *np.split(take(f"{layer}.{gate_up}"), 2, axis=1), take(f"{layer}.{down}")
    return [
        np.stack([take(f"{layer}.mlp.experts.{expert}.{kind}_proj.weight") for expert in range(count)])
        for kind in PROJECTIONS
    ]


def interleave(values, head_size):
    """transformers rotates rows i and i + head_size / 2 of a head, and ggml's llama rows 2i and 2i + 1."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def llama3_divisors(rope, head_size):
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("out")
    parser.add_argument("--type", default="F16", type=str.upper, choices=TYPES)
    parser.add_argument("--pre", help="tokenizer.ggml.pre; guessed from tokenizer.json when absent")
    arguments = parser.parse_args()
    convert(arguments.folder, arguments.out, arguments.type, arguments.pre)
