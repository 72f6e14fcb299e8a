"""Memory at rest and decode speed with a huge KV capacity, as ratios to a small one, in alternating rounds.

python scripts/compare_pool_sizes.py MODEL
"""

import argparse

import httpx
import psutil
from compare_servers import run

from mlxserve.cli.bench.client import Endpoint
from mlxserve.cli.bench.plan import Plan
from mlxserve.cli.bench.results import document, has_failures, ratios
from mlxserve.cli.bench.servers import NO_SPECULATION, SERVE, Launch, exit_on_signals, started
from mlxserve.cli.bench.sweep import Contender, run_plan
from mlxserve.cli.bench.tables import as_text
from mlxserve.cli.bench.target import probe

HUGE_MB, SMALL_MB = "100000", "256"


def resident_mib(url: str) -> float:
    pid = httpx.get(f"{url}/status", trust_env=False).json()["models"][0]["pid"]
    return psutil.Process(pid).memory_info().rss / 2**20


def contender(url: str, plan: Plan) -> Contender:
    target = probe(Endpoint(url, None, plan.timeout), None)
    return lambda _: target


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    plan = Plan(measures="decode", rounds=arguments.rounds)
    serve = [*SERVE, arguments.model, "--pa-gpu-mem"]
    exit_on_signals()
    with (
        started(Launch([*serve, HUGE_MB], NO_SPECULATION)) as huge,
        started(Launch([*serve, SMALL_MB], NO_SPECULATION)) as small,
    ):
        print(f"engine at rest: {resident_mib(huge):.0f} MiB against {resident_mib(small):.0f} MiB")
        results = run_plan(plan, {"huge": contender(huge, plan), "small": contender(small, plan)})
        print(f"engine afterwards: {resident_mib(huge):.0f} MiB against {resident_mib(small):.0f} MiB")
    report = document(plan, results, list(results)) | {"ratios": ratios(results, [("huge", "small")])}
    print(as_text(report))
    return has_failures(report)


if __name__ == "__main__":
    run(main)
