"""Small random models, built and saved by transformers, and transformers' logprobs for any model."""

import functools
import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# One token a byte, then these. The model's output is padded beyond them, as Qwen's is.
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>"]
IM_END = 258
TOKENS = 256 + len(SPECIAL) + len(ADDED)
VOCAB_SIZE = 320
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MOE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GRANITE = {
    "model_type": "granitemoe",
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "hidden_size": 256,
    "intermediate_size": 64,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}

HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
HYBRID_MOE = MOE | HYBRID | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 96}
NEXT = HYBRID_MOE | {"model_type": "qwen3_next"}


def write_tokenizer(folder, template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    tokenizer.save(str(folder / "tokenizer.json"))
    # model_max_length is wrong on purpose: the context limit must come from config.json.
    config = {"eos_token": "<|im_end|>", "chat_template": template, "model_max_length": 131072}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, model_type="qwen3", dtype=torch.bfloat16, rope=None, template=TEMPLATE, **overrides):
    """Weights are scaled so that a wrong RoPE, norm, bias or head mapping moves the logits a lot."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | (rope or {}),
        "bos_token_id": None,
        "eos_token_id": IM_END,
        "tie_word_embeddings": False,
    }
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            gain = 3 if name == "model.norm.weight" else 1.2
            parameter.data.uniform_(0.5 * gain, 1.5 * gain, generator=generator)
            if hasattr(config, "linear_key_head_dim") and "linear_attn" not in name:
                parameter.data -= 1  # these models add it back
        elif name.endswith("A_log"):  # heads that remember for a few tokens, and for hundreds
            parameter.data.uniform_(-6, 0, generator=generator)
        else:
            std = 0.5 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            parameter.data.normal_(0, std, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size="300KB")
    write_tokenizer(folder, template)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    for path in folder.glob("*.safetensors"):
        save_file({name: change(name, old) for name, old in load_file(path).items()}, path, {"format": "pt"})


@functools.lru_cache(maxsize=2)
def _reference_model(folder):
    sees = transformers.AutoConfig.from_pretrained(folder).model_type == "mistral3"
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logprobs(folder, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after tokens[i]."""
    with torch.no_grad():
        logits = _reference_model(folder)(torch.tensor([list(tokens)])).logits[0]
    return logits.log_softmax(-1).numpy()


def random_tokens(seed, count, below=256):
    return tuple(np.random.default_rng(seed).integers(0, below, count).tolist())
