"""Writes a Qwen3 checkpoint with random 4-bit weights, for measuring speed without a download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlxserve.cli.bench.results import Json
from mlxserve.core.errors import UserError

BYTE_TOKENS = 256
_BITS, _GROUP_SIZE = 4, 64
_LARGEST_CODE = 2**_BITS - 1
_CODE_DEVIATION = np.arange(2**_BITS).std()
BASE_CONFIG = {
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": BYTE_TOKENS,
    "torch_dtype": "float16",
    "quantization": {"bits": _BITS, "group_size": _GROUP_SIZE},
}
"""What every such config holds, beside its sizes."""


def shapes(config: Json) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each module of a Qwen3 or a Qwen3-MoE, by its name in mlx-lm."""
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    stack: tuple[int, ...]
    mlp, stack, width = "mlp", (), config["intermediate_size"]
    if "num_experts" in config:
        mlp, stack, width = "mlp.switch_mlp", (config["num_experts"],), config["moe_intermediate_size"]
        layer["mlp.gate"] = (*stack, hidden)
    layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = (*stack, width, hidden)
    layer[f"{mlp}.down_proj"] = (*stack, hidden, width)
    table = (config["vocab_size"], hidden)
    return {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)} | {
        f"model.layers.{index}.{name}": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def build(folder: Path, config: Json) -> None:
    """Writes random codes as mlx-lm lays out 4 bits, so nothing is ever quantised."""
    config_path, text = folder / "config.json", json.dumps(config, indent=2)
    if config_path.exists():
        if config_path.read_text() != text:
            raise UserError(f"{folder} holds another model. Remove it, or name another FOLDER.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    tensors: dict[str, NDArray[Any]] = {}
    for name, (*rows, columns) in shapes(config).items():
        if not rows:
            tensors[f"{name}.weight"] = np.ones(columns, np.float16)
            continue
        # Embeddings are not scaled down, so that the token decides the routing and all experts are used.
        deviation = 1 if name == "model.embed_tokens" else columns**-0.5
        scales = np.full((*rows, columns // _GROUP_SIZE), deviation / _CODE_DEVIATION, np.float16)
        tensors[f"{name}.weight"] = rng.integers(0, 2**32, (*rows, columns * _BITS // 32), np.uint32)
        tensors[f"{name}.scales"] = scales
        tensors[f"{name}.biases"] = np.full_like(scales, -_LARGEST_CODE / 2 * deviation / _CODE_DEVIATION)
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    _write_tokenizer(folder, config["vocab_size"])
    # Last, so that a folder with a config is whole.
    config_path.write_text(text)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Write a tokenizer of bytes. The other ids get a text too, so that any may be sampled and streamed."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    symbols += [f"Ġt{token}" for token in range(len(symbols), vocab_size)]
    tokenizer = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([symbols[BYTE_TOKENS]])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = {"eos_token": symbols[BYTE_TOKENS], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
