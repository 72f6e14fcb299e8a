"""Very small GGUF files, written by the gguf package, with any key or tensor changed."""

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType, TokenType
from tokenizers import pre_tokenizers

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError

HIDDEN, HEAD, WIDTH, EXPERTS, ROWS = 32, 8, 4, 3, 272
PLAIN = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "abc", "12", "</s>"]
ADDED = {
    "<|endoftext|>": TokenType.CONTROL,
    "<|im_start|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
}
TOKENS = [*PLAIN, *ADDED]
TYPES = [TokenType.NORMAL] * len(PLAIN) + list(ADDED.values())
IDS = {token: index for index, token in enumerate(TOKENS)}


def base_metadata(arch):
    settings = {
        "block_count": 1,
        "context_length": 512,
        "embedding_length": HIDDEN,
        "feed_forward_length": WIDTH,
        "attention.head_count": HIDDEN // HEAD,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if arch.endswith("moe"):
        settings |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
    return {f"{arch}.{key}": value for key, value in settings.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [int(kind) for kind in TYPES],
        "tokenizer.ggml.merges": ["a b", "1 2"],
        "tokenizer.ggml.eos_token_id": IDS["<|im_end|>"],
    }


def base_tensors(arch):
    """Only those whose shapes are checked on opening."""
    shapes = {
        "token_embd.weight": (ROWS, HIDDEN),
        "blk.0.attn_q.weight": (HIDDEN, HIDDEN),
        "blk.0.attn_k.weight": (HEAD, HIDDEN),
    }
    if arch.endswith("moe"):
        shapes["blk.0.ffn_down_exps.weight"] = (EXPERTS, HIDDEN, WIDTH)
    else:
        shapes["blk.0.ffn_down.weight"] = (HIDDEN, WIDTH)
    generator = np.random.default_rng(0)
    return {name: generator.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}


def write(path, metadata=None, tensors=None, arch="llama", alignment=None, **options):
    """None removes a key or tensor. A key may be (value, type), and a tensor (bytes, GGML type)."""
    writer = gguf.GGUFWriter(path, arch, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (base_metadata(arch) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(
                key, *(value if type(value) is tuple else (value, GGUFValueType.get_type(value)))
            )
    for name, tensor in (base_tensors(arch) | (tensors or {})).items():
        if tensor is not None:
            values, kind = tensor if type(tensor) is tuple else (tensor, None)
            writer.add_tensor(name, values, raw_dtype=kind)
    return finish(writer)


def finish(writer):
    """Returns the path of the first part."""
    first = writer.format_shard_names(writer.path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def refusal(path):
    with pytest.raises(UserError) as caught:
        open_checkpoint(path)
    message = str(caught.value)
    assert str(path.parent) in message
    assert message.isprintable()
    assert len(message) < 800
    return message
