"""Prefill and decode of a Qwen3.5 with random Q4_0 weights, against llama-server on the same file.

python benchmarks/compare_hybrid.py dense|moe FOLDER [flags of compare_servers.py]

dense has the sizes of Qwen3.5-0.8B, and moe those of the first 4 layers of Qwen3.5-35B-A3B.
The file is built in FOLDER unless it is there already.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from compare_servers import main, run
from tokenizers.pre_tokenizers import ByteLevel

from mlxserve.checkpoint.layer_spec import DeltaShape

VOCAB_SIZE, KV_HEADS, HEAD_SIZE, ATTENTION_INTERVAL, EXPERTS_PER_TOKEN = 248320, 2, 256, 4, 8
Q4_0 = gguf.GGMLQuantizationType.Q4_0
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q4_0]
# A code of 8 stands for zero. Leaving out 0 centres the rest, as trained weights are.
CODES = np.arange(1, 16, dtype=np.uint8)
CODE_PAIRS = (CODES[:, None] << 4 | CODES).ravel()


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    query_heads: int
    value_heads: int
    mlp_width: int
    experts: int = 0

    @property
    def delta(self) -> DeltaShape:
        return DeltaShape(key_heads=16, value_heads=self.value_heads, key_size=128, value_size=128, taps=4)


MODELS = {
    "dense": Sizes(layers=24, hidden=1024, query_heads=8, value_heads=16, mlp_width=3584),
    "moe": Sizes(layers=4, hidden=2048, query_heads=16, value_heads=32, mlp_width=512, experts=256),
}


def write_config(writer: gguf.GGUFWriter, sizes: Sizes) -> None:
    writer.add_block_count(sizes.layers)
    writer.add_context_length(262144)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.mlp_width)
    writer.add_head_count(sizes.query_heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(sizes.delta.taps)
    writer.add_ssm_state_size(sizes.delta.key_size)
    writer.add_ssm_group_count(sizes.delta.key_heads)
    writer.add_ssm_time_step_rank(sizes.value_heads)
    writer.add_ssm_inner_size(sizes.delta.values)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(EXPERTS_PER_TOKEN)
        writer.add_expert_feed_forward_length(sizes.mlp_width)
        writer.add_expert_shared_feed_forward_length(sizes.mlp_width)


def write_tokenizer(writer: gguf.GGUFWriter) -> None:
    """Text is read byte by byte. The other ids get a text too, so that any may be sampled and streamed."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ÿÿ"]
    tokens += [f"Ġt{token}" for token in range(len(tokens), VOCAB_SIZE)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (VOCAB_SIZE - 1))
    writer.add_token_merges(["ÿ ÿ"])  # a file must have one, and no text holds this byte
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def layer_shapes(sizes: Sizes, attends: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, delta, queries = sizes.hidden, sizes.delta, sizes.query_heads * HEAD_SIZE
    shapes: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    if attends:
        shapes |= {"attn_q": (2 * queries, hidden), "attn_output": (hidden, queries)}
        shapes |= dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD_SIZE, hidden))
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD_SIZE,))
    else:
        shapes |= {"attn_qkv": (delta.channels, hidden), "attn_gate": (delta.values, hidden)}
        shapes |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (delta.value_heads, hidden))
        shapes |= {"ssm_conv1d": (delta.channels, delta.taps), "ssm_norm": (delta.value_size,)}
        shapes |= {"ssm_out": (hidden, delta.values)}
        yield from dict.fromkeys(("ssm_a", "ssm_dt.bias"), (delta.value_heads,)).items()
    if sizes.experts:
        shapes |= {"ffn_gate_inp": (sizes.experts, hidden), "ffn_gate_inp_shexp": (hidden,)}
    for suffix, stack in {"_exps": (sizes.experts,), "_shexp": ()}.items() if sizes.experts else [("", ())]:
        shapes[f"ffn_gate{suffix}"] = shapes[f"ffn_up{suffix}"] = (*stack, sizes.mlp_width, hidden)
        shapes[f"ffn_down{suffix}"] = (*stack, hidden, sizes.mlp_width)
    yield from ((f"{name}.weight", shape) for name, shape in shapes.items())


def add_random(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> None:
    *rows, columns = shape
    if "norm" in name:
        writer.add_tensor(name, np.ones(shape, np.float32))
    elif name.endswith("ssm_a"):
        writer.add_tensor(name, -np.exp(rng.uniform(-6, 0, shape)).astype(np.float32))
    elif not rows or "conv1d" in name or "gate_inp" in name:
        writer.add_tensor(name, rng.normal(0, columns**-0.5, shape).astype(np.float32))
    else:
        blocks_shape = (*rows, columns // BLOCK_WEIGHTS, BLOCK_BYTES)
        blocks = CODE_PAIRS[rng.integers(len(CODE_PAIRS), size=blocks_shape, dtype=np.uint8)]
        # With a head of its own, embeddings are not scaled down, so that the token decides the routing.
        deviation = 1 if name == "token_embd.weight" and writer.arch == "qwen35moe" else columns**-0.5
        blocks.view(np.float16)[..., 0] = deviation / CODES.std()
        writer.add_tensor(name, blocks.reshape(*rows, -1), raw_dtype=Q4_0)


def build(path: Path, sizes: Sizes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished, rng = path.with_suffix(".part"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(unfinished, "qwen35moe" if sizes.experts else "qwen35")
    write_config(writer, sizes)
    write_tokenizer(writer)
    for table in ("token_embd", "output") if sizes.experts else ("token_embd",):
        add_random(writer, f"{table}.weight", (VOCAB_SIZE, sizes.hidden), rng)
    add_random(writer, "output_norm.weight", (sizes.hidden,), rng)
    for layer in range(sizes.layers):
        for name, shape in layer_shapes(sizes, attends=(layer + 1) % ATTENTION_INTERVAL == 0):
            add_random(writer, f"blk.{layer}.{name}", shape, rng)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def compare(kind: str, folder: str, *flags: str) -> bool | None:
    if not (path := Path(folder) / f"hybrid-{kind}.gguf").exists():
        build(path, MODELS[kind])
    return main([str(path), "--peers=llama-server", "--measures=prefill,decode", "--threads=2", *flags])


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in MODELS or sys.argv[2].startswith("-"):
        sys.exit(__doc__)
    run(lambda: compare(*sys.argv[1:]))
