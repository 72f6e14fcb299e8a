"""The cliff measure to 32,000 tokens at Qwen3-30B-A3B's widths, and that MoE's speed against a dense twin.

Both have 2 layers of random 4-bit weights, and are built in FOLDER unless they are there already.
Flags that are not listed here go to `mlxserve serve`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from compare_servers import checked_plan, compare, parser_for, publish, run
from contenders import KEEP_CACHE
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlxserve.cli.bench.plan import Plan
from mlxserve.cli.bench.results import has_failures
from mlxserve.cli.bench.servers import NO_SPECULATION, SERVE, Launch
from mlxserve.core.errors import UserError

PLAN = Plan(measures="decode,depth", depths="256,1000,2000,4000,8000,16000,24000,32000", decode_tokens=64)
BITS, GROUP_SIZE = 4, 64
LARGEST_CODE = 2**BITS - 1
CODE_DEVIATION = np.arange(2**BITS).std()
BYTE_TOKENS = 256
MOE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 8 * 768,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": BYTE_TOKENS,
    "torch_dtype": "float16",
    "quantization": {"bits": BITS, "group_size": GROUP_SIZE},
}


def dense_twin(moe: dict) -> dict:
    """Its one MLP is as wide as the experts that a token uses."""
    routing = ("num_experts", "moe_", "norm_topk", "decoder_sparse", "mlp_only")
    width = moe["num_experts_per_tok"] * moe["moe_intermediate_size"]
    kept = {name: value for name, value in moe.items() if not name.startswith(routing)}
    return kept | {"model_type": "qwen3", "intermediate_size": width}


def shapes(config: dict) -> dict[str, tuple[int, ...]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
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


def build(folder: Path, config: dict) -> None:
    """Writes random codes as mlx-lm lays out 4 bits, so nothing is ever quantised."""
    config_path, text = folder / "config.json", json.dumps(config, indent=2)
    if config_path.exists():
        if config_path.read_text() != text:
            raise UserError(f"{folder} holds another model. Remove it, or name another FOLDER.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    tensors = {}
    for name, (*rows, columns) in shapes(config).items():
        if not rows:
            tensors[f"{name}.weight"] = np.ones(columns, np.float16)
            continue
        # Embeddings are not scaled down, so that the token decides the routing and all experts are used.
        deviation = 1 if name == "model.embed_tokens" else columns**-0.5
        scales = np.full((*rows, columns // GROUP_SIZE), deviation / CODE_DEVIATION, np.float16)
        tensors[f"{name}.weight"] = rng.integers(0, 2**32, (*rows, columns * BITS // 32), np.uint32)
        tensors[f"{name}.scales"] = scales
        tensors[f"{name}.biases"] = np.full_like(scales, -LARGEST_CODE / 2 * deviation / CODE_DEVIATION)
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    write_tokenizer(folder, config["vocab_size"])
    # Last, so that a folder with a config is whole.
    config_path.write_text(text)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Text is read byte by byte. The other ids get a text too, so that any may be sampled and streamed."""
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


def main(words: list[str]) -> bool:
    parser = parser_for(__doc__, PLAN)
    add = parser.add_argument
    add("folder", type=Path)
    add("--build-only", action="store_true", help="Measure nothing.")
    add("--only", choices=("moe", "dense"), help="Leave the other model out.")
    add(
        "--vocab-size",
        type=int,
        default=MOE["vocab_size"],
        help="Fewer rows make the output head count less.",
    )
    arguments, our_flags = parser.parse_known_args(words)
    plan = checked_plan(arguments)
    if arguments.vocab_size <= BYTE_TOKENS:
        raise UserError(f"--vocab-size must be above {BYTE_TOKENS}.")
    moe = MOE | {"vocab_size": arguments.vocab_size}
    launches = {}
    for name, config in {"moe": moe, "dense": dense_twin(moe)}.items():
        if arguments.only in (None, name):
            folder = arguments.folder.absolute() / f"a3b-{name}-{arguments.vocab_size}"
            build(folder, config)
            print(f"{name}: {folder}", file=sys.stderr)
            launch = Launch([*SERVE, str(folder), *our_flags], NO_SPECULATION | KEEP_CACHE)
            launches[name] = lambda _, launch=launch: launch
    if arguments.build_only:
        return False
    report = compare(plan, launches, [] if arguments.only else [("moe", "dense")])
    publish(report, arguments)
    return has_failures(report)


if __name__ == "__main__":
    run(lambda: main(sys.argv[1:]))
