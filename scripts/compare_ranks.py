"""Speed of several local ranks as a ratio to one rank with as many threads as each, in alternating rounds.

A model with experts is also measured with --enable-expert-parallel.
Flags that are not listed here go to `mlxserve serve`.
"""

import sys

from compare_servers import checked_plan, compare, parser_for, publish, run
from contenders import KEEP_CACHE

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.cli.bench.command import find_model
from mlxserve.cli.bench.plan import Plan
from mlxserve.cli.bench.results import has_failures
from mlxserve.cli.bench.servers import NO_SPECULATION, SERVE, Launch
from mlxserve.core.errors import UserError

PLAN = Plan(measures="decode,depth", depths="4096", decode_tokens=64, rounds=7)
ONE = "1 rank"


def main(words: list[str]) -> bool:
    parser = parser_for(__doc__, PLAN)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=2, help="Default: %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="Of each rank. Default: %(default)s")
    arguments, our_flags = parser.parse_known_args(words)
    plan = checked_plan(arguments)
    if arguments.ranks < 2:
        raise UserError("--ranks must be 2 or more.")
    model = find_model(arguments.model).absolute()
    several, split = f"{arguments.ranks} ranks", ["--tensor-parallel-size", str(arguments.ranks)]
    variants = {ONE: [], several: split}
    if open_checkpoint(model).config.moe:
        variants[f"{several}, whole experts"] = [*split, "--enable-expert-parallel"]
    launches = {}
    for name, flags in variants.items():
        command = [*SERVE, str(model), "--threads", str(arguments.threads), *flags, *our_flags]
        launch = Launch(command, NO_SPECULATION | KEEP_CACHE)
        launches[name] = lambda _, launch=launch: launch
    report = compare(plan, launches, [(name, ONE) for name in variants if name != ONE])
    publish(report, arguments)
    return has_failures(report)


if __name__ == "__main__":
    run(lambda: main(sys.argv[1:]))
