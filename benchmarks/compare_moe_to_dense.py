"""The cliff measure to 32,000 tokens at Qwen3-30B-A3B's widths, and that MoE's speed against a dense twin.

Both have 2 layers of random 4-bit weights, and are built in FOLDER unless they are there already.
Flags that are not listed here go to `mlxserve serve`.
"""

import sys
from pathlib import Path

from compare_servers import checked_plan, compare, parser_for, publish, run
from contenders import KEEP_CACHE

from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.random_model import BASE_CONFIG, BYTE_TOKENS, build
from mlxserve.cli.bench.results import has_failures
from mlxserve.cli.bench.servers import NO_SPECULATION, SERVE, Launch
from mlxserve.core.errors import UserError

PLAN = BenchPlan(
    measures="decode,depth", depths="256,1000,2000,4000,8000,16000,24000,32000", decode_tokens=64
)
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
    **BASE_CONFIG,
}


def dense_twin(moe: dict) -> dict:
    """Its one MLP is as wide as the experts that a token uses."""
    routing = ("num_experts", "moe_", "norm_topk", "decoder_sparse", "mlp_only")
    width = moe["num_experts_per_tok"] * moe["moe_intermediate_size"]
    kept = {name: value for name, value in moe.items() if not name.startswith(routing)}
    return kept | {"model_type": "qwen3", "intermediate_size": width}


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
