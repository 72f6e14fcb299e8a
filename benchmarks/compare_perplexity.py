"""Perplexity of a GGUF file under mlxserve and under llama-perplexity, on the same windows of one text.

python benchmarks/compare_perplexity.py FILE.gguf TEXT [--llama-bin FOLDER] [flags for mlxserve serve]

With --against-plain the other side is mlxserve without those flags, as for --kv-cache-dtype int8.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
from pathlib import Path

import httpx2
from compare_servers import run

from mlxserve.cli.bench.servers import SERVE, Launch, exit_on_signals, started

WINDOW_TOKENS = 512
# llama-perplexity scores what follows the middle token of each window.
FIRST_SCORED = WINDOW_TOKENS // 2 + 1
TOLERANCE = 0.02
TIMEOUT_SECONDS = 3600


def run_peer(program: str, arguments: argparse.Namespace, *flags: str) -> subprocess.CompletedProcess[str]:
    path = Path(arguments.llama_bin, program)
    command = [str(path), "--model", arguments.gguf, "--file", arguments.text, "--no-escape", *flags]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        sys.exit(f"{path} was not found. Install llama.cpp, or name its folder with --llama-bin.")
    if result.returncode:
        sys.exit(f"{program} failed:\n{result.stderr}")
    return result


def token_windows(arguments: argparse.Namespace) -> list[list[int]]:
    """As llama-perplexity cuts them: each begins with BOS, in place of a token, if the model takes one."""

    def tokenize(*flags: str) -> list[int]:
        return json.loads(run_peer("llama-tokenize", arguments, "--ids", "--no-parse-special", *flags).stdout)

    tokens = tokenize()
    bos = tokens[: len(tokens) - len(tokenize("--no-bos"))]
    if len(tokens) <= arguments.windows * WINDOW_TOKENS:
        sys.exit(f"{arguments.text} has only {len(tokens)} tokens. Use a longer text, or fewer --windows.")
    starts = range(0, arguments.windows * WINDOW_TOKENS, WINDOW_TOKENS)
    return [bos + tokens[start + len(bos) : start + WINDOW_TOKENS] for start in starts]


def peer_perplexity(arguments: argparse.Namespace) -> float:
    flags = f"--ctx-size {WINDOW_TOKENS} --chunks {arguments.windows} --threads {arguments.threads}"
    result = run_peer("llama-perplexity", arguments, *flags.split())
    match = re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)
    if match is None:
        sys.exit(f"llama-perplexity gave no estimate:\n{result.stderr}")
    return float(match[1])


def scored_logprobs(client: httpx2.Client, window: list[int]) -> list[float]:
    body = {"prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
    [choice] = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["logprobs"]["token_logprobs"][FIRST_SCORED:]


def our_perplexity(arguments: argparse.Namespace, flags: list[str], windows: list[list[int]]) -> float:
    with (
        started(Launch([*SERVE, arguments.gguf, "--threads", arguments.threads, *flags])) as url,
        httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        return math.exp(-statistics.fmean(v for window in windows for v in scored_logprobs(client, window)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("gguf")
    parser.add_argument("text", help="a file of plain text")
    parser.add_argument("--llama-bin", default="", help="the folder of llama.cpp's programs, if not on PATH")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens each")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--against-plain", action="store_true")
    arguments, our_flags = parser.parse_known_args()
    windows = token_windows(arguments)
    exit_on_signals()
    ours = our_perplexity(arguments, our_flags, windows)
    if arguments.against_plain:
        name, peer = "without the flags", our_perplexity(arguments, [], windows)
    else:
        name, peer = "llama.cpp", peer_perplexity(arguments)
    scored_tokens = len(windows) * (WINDOW_TOKENS - FIRST_SCORED)
    print(f"{scored_tokens} tokens: mlxserve {ours:.4f}, {name} {peer:.4f} ({ours / peer - 1:+.2%})")
    if abs(ours / peer - 1) > TOLERANCE:
        sys.exit(f"They differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    run(main)
