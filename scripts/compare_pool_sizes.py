"""Memory at rest and decode speed with a huge KV capacity, as ratios to a small one, in alternating rounds.

python scripts/compare_pool_sizes.py MODEL
"""

import argparse
import statistics
import sys

import httpx
import psutil
from compare_llama_cpp import measure, started

HUGE_MB, SMALL_MB = "100000", "256"


def resident_mib(client: httpx.Client) -> float:
    return psutil.Process(client.get("/status").json()["models"][0]["pid"]).memory_info().rss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    serve = [sys.executable, "-m", "mlxserve", "serve", arguments.model, "--pa-gpu-mem"]
    with started([*serve, HUGE_MB]) as huge, started([*serve, SMALL_MB]) as small:
        print(f"engine at rest: {resident_mib(huge):.0f} MiB against {resident_mib(small):.0f} MiB")
        seeds = range(arguments.rounds + 1)
        # The first round warms both up.
        _, *ratios = [measure(huge, seed)["decode"] / measure(small, seed)["decode"] for seed in seeds]
        print(f"engine afterwards: {resident_mib(huge):.0f} MiB against {resident_mib(small):.0f} MiB")
    print(f"decode: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
