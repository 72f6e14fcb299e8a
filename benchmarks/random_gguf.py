"""Builds GGUF files with Qwen's sizes and random weights, for timing.

python benchmarks/random_gguf.py KIND FILE

dense        Qwen3.5-0.8B, in Q4_0
moe          The first 4 layers of Qwen3.5-35B-A3B, in Q4_0
mtp          dense, with an MTP head that is right three times in four
useless-mtp  The same, with a head that is never right
a3b          The first 4 layers of Qwen3-30B-A3B, in Q4_K_M
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from mlxserve.checkpoint.layer_spec import DeltaShape

ATTENTION_INTERVAL, EXPERTS_PER_TOKEN = 4, 8
Q4_0, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q4_K", "Q6_K"))
# With an MTP head, each of the first tokens leads to the next, and the last of them back to token 1.
CHAIN_TOKENS = 4000
# llama.cpp gives these 6 bits: the output head, and two matrices in half the layers.
WIDER_IN_Q4_K_M = re.compile(r"output\.|blk\.\d*[13579]\.(attn_v|ffn_down)")
Blocks = NDArray[np.uint8]
# A code of 8 stands for zero. Leaving out 0 centres the rest, as trained weights are.
CODES = np.arange(1, 16, dtype=np.uint8)
CODE_PAIRS = (CODES[:, None] << 4 | CODES).ravel()


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    query_heads: int
    value_heads: int
    """0 for a model whose layers all attend."""
    mlp_width: int
    experts: int = 0
    vocab_size: int = 248320
    kv_heads: int = 2
    head_size: int = 256
    head_is_right: bool | None = None
    """None for a model without an MTP head."""

    @property
    def architecture(self) -> str:
        return "qwen3moe" if not self.value_heads else "qwen35moe" if self.experts else "qwen35"

    @property
    def has_head(self) -> bool:
        return self.head_is_right is not None

    @property
    def delta(self) -> DeltaShape:
        return DeltaShape(key_heads=16, value_heads=self.value_heads, key_size=128, value_size=128, taps=4)


DENSE = Sizes(layers=24, hidden=1024, query_heads=8, value_heads=16, mlp_width=3584)
MOE = Sizes(layers=4, hidden=2048, query_heads=16, value_heads=32, mlp_width=512, experts=256)
MODELS = {
    "dense": DENSE,
    "moe": MOE,
    "mtp": replace(DENSE, head_is_right=True),
    "useless-mtp": replace(DENSE, head_is_right=False),
    "a3b": Sizes(
        4, 2048, 32, value_heads=0, mlp_width=768, experts=128, vocab_size=151936, kv_heads=4, head_size=128
    ),
}


def write_config(writer: gguf.GGUFWriter, sizes: Sizes) -> None:
    writer.add_block_count(sizes.layers + sizes.has_head)
    writer.add_context_length(262144)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.mlp_width)
    writer.add_head_count(sizes.query_heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(EXPERTS_PER_TOKEN)
        writer.add_expert_feed_forward_length(sizes.mlp_width)
    if not sizes.value_heads:
        return
    writer.add_rope_dimension_count(sizes.head_size // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(sizes.delta.taps)
    writer.add_ssm_state_size(sizes.delta.key_size)
    writer.add_ssm_group_count(sizes.delta.key_heads)
    writer.add_ssm_time_step_rank(sizes.value_heads)
    writer.add_ssm_inner_size(sizes.delta.values)
    if sizes.experts:
        writer.add_expert_shared_feed_forward_length(sizes.mlp_width)
    if sizes.has_head:
        writer.add_nextn_predict_layers(1)


def write_tokenizer(writer: gguf.GGUFWriter, vocab_size: int) -> None:
    """Text is read byte by byte. The other ids get a text too, so that any may be sampled and streamed."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ÿÿ"]
    tokens += [f"Ġt{token}" for token in range(len(tokens), vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2" if writer.arch == "qwen3moe" else "qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (vocab_size - 1))
    writer.add_token_merges(["ÿ ÿ"])  # a file must have one, and no text holds this byte
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def layer_shapes(sizes: Sizes, attends: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, delta, queries = sizes.hidden, sizes.delta, sizes.query_heads * sizes.head_size
    is_hybrid = sizes.value_heads > 0
    second_norm = "post_attention_norm" if is_hybrid else "ffn_norm"
    shapes: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), second_norm: (hidden,)}
    if attends:
        shapes |= {"attn_q": ((1 + is_hybrid) * queries, hidden), "attn_output": (hidden, queries)}
        shapes |= dict.fromkeys(("attn_k", "attn_v"), (sizes.kv_heads * sizes.head_size, hidden))
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (sizes.head_size,))
    else:
        shapes |= {"attn_qkv": (delta.channels, hidden), "attn_gate": (delta.values, hidden)}
        shapes |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (delta.value_heads, hidden))
        shapes |= {"ssm_conv1d": (delta.channels, delta.taps), "ssm_norm": (delta.value_size,)}
        shapes |= {"ssm_out": (hidden, delta.values)}
        yield from dict.fromkeys(("ssm_a", "ssm_dt.bias"), (delta.value_heads,)).items()
    stacks: dict[str, tuple[int, ...]] = {"_exps": (sizes.experts,)} if sizes.experts else {"": ()}
    if sizes.experts:
        shapes["ffn_gate_inp"] = (sizes.experts, hidden)
    if sizes.experts and is_hybrid:
        shapes["ffn_gate_inp_shexp"], stacks["_shexp"] = (hidden,), ()
    for suffix, stack in stacks.items():
        shapes[f"ffn_gate{suffix}"] = shapes[f"ffn_up{suffix}"] = (*stack, sizes.mlp_width, hidden)
        shapes[f"ffn_down{suffix}"] = (*stack, hidden, sizes.mlp_width)
    yield from ((f"{name}.weight", shape) for name, shape in shapes.items())


def random_blocks(
    kind: gguf.GGMLQuantizationType, shape: tuple[int, ...], deviation: float, rng: np.random.Generator
) -> Blocks:
    """Returns [..., blocks, bytes]. Every block has the same scales."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    size = (*shape[:-1], shape[-1] // block_weights, block_bytes)
    if kind == Q6_K:  # 192 bytes of codes, 16 small scales, and the block's scale
        blocks = rng.integers(256, size=size, dtype=np.uint8)
        blocks[..., 192:208] = 1
        blocks.view(np.float16)[..., -1] = deviation / np.arange(64).std()
        return blocks
    blocks = CODE_PAIRS[rng.integers(len(CODE_PAIRS), size=size, dtype=np.uint8)]
    scales = blocks.view(np.float16)
    scales[..., 0] = deviation / CODES.std()
    if kind == Q4_K:  # a scale, an offset, and 12 bytes that give each of 8 parts a factor of 1 for both
        scales[..., 1] = 8 * scales[..., 0]
        blocks[..., 4:16] = [1] * 8 + [0x11] * 4
    return blocks


def add_blocks(writer: gguf.GGUFWriter, name: str, kind: gguf.GGMLQuantizationType, blocks: Blocks) -> None:
    writer.add_tensor(name, blocks.reshape(*blocks.shape[:-2], -1), raw_dtype=kind)


def add_random(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> None:
    *rows, columns = shape
    if "norm" in name:
        writer.add_tensor(name, np.ones(shape, np.float32))
    elif name.endswith("ssm_a"):
        writer.add_tensor(name, -np.exp(rng.uniform(-6, 0, shape)).astype(np.float32))
    elif not rows or "conv1d" in name or "gate_inp" in name:
        writer.add_tensor(name, rng.normal(0, columns**-0.5, shape).astype(np.float32))
    else:
        # With a head of its own, embeddings are not scaled down, so that the token decides the routing.
        deviation = 1 if name == "token_embd.weight" and writer.arch != "qwen35" else columns**-0.5
        kind = Q4_0 if writer.arch != "qwen3moe" else Q6_K if WIDER_IN_Q4_K_M.match(name) else Q4_K
        add_blocks(writer, name, kind, random_blocks(kind, shape, deviation, rng))


def add_chain_and_head(writer: gguf.GGUFWriter, sizes: Sizes, rng: np.random.Generator) -> None:
    """Makes each token lead to the next. Three embeddings in four lie in the half that a right head sees."""
    hidden, tokens = sizes.hidden, np.arange(sizes.vocab_size)
    embedding = random_blocks(Q4_0, (sizes.vocab_size, hidden), 8, rng)
    first, second = np.split(embedding.view(np.float16)[..., 0], 2, axis=1)
    is_hard = rng.random(sizes.vocab_size) < 1 / 4
    first[is_hard] = second[~is_hard] = 0
    output = embedding[np.where(tokens == 1, CHAIN_TOKENS, tokens - 1)]
    output.view(np.float16)[..., 0] *= np.where((tokens > 0) & (tokens <= CHAIN_TOKENS), 0.5 / hidden, 0)[
        :, None
    ]
    add_blocks(writer, "token_embd.weight", Q4_0, embedding)
    add_blocks(writer, "output.weight", Q4_0, output)
    joining = rng.normal(0, hidden**-0.5, (hidden, 2 * hidden)).astype(np.float32)
    joining[: hidden // 2, : hidden // 2] += (
        8 * bool(sizes.head_is_right) * np.eye(hidden // 2, dtype=np.float32)
    )
    writer.add_tensor(
        f"blk.{sizes.layers}.nextn.eh_proj.weight", gguf.quantize(joining, Q4_0), raw_dtype=Q4_0
    )
    for name in ("enorm", "hnorm", "shared_head_norm"):
        add_random(writer, f"blk.{sizes.layers}.nextn.{name}.weight", (hidden,), rng)


def build(path: Path, sizes: Sizes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished, rng = path.with_suffix(".part"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(unfinished, sizes.architecture)
    write_config(writer, sizes)
    write_tokenizer(writer, sizes.vocab_size)
    if sizes.has_head:
        add_chain_and_head(writer, sizes, rng)
    else:
        for table in ("token_embd", "output") if sizes.experts else ("token_embd",):
            add_random(writer, f"{table}.weight", (sizes.vocab_size, sizes.hidden), rng)
    add_random(writer, "output_norm.weight", (sizes.hidden,), rng)
    for layer in range(sizes.layers + sizes.has_head):
        attends = not sizes.value_heads or (layer + 1) % ATTENTION_INTERVAL == 0 or layer == sizes.layers
        for name, shape in layer_shapes(sizes, attends):
            add_random(writer, f"blk.{layer}.{name}", shape, rng)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODELS:
        sys.exit(__doc__)
    if (file := Path(sys.argv[2])).exists():
        sys.exit(f"error: {file} exists. Name another file, or delete it first.")
    build(file, MODELS[sys.argv[1]])
