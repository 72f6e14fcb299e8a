"""Prefill and decode speed of mlxserve as a ratio to llama-server's, over HTTP, in alternating rounds.

python scripts/compare_llama_cpp.py MODEL FILE.gguf --llama-server PATH [flags for mlxserve serve]
"""

import argparse
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import httpx

PREFILL_TOKENS = 512
DECODE_TOKENS = 128
SHORT_PROMPT_TOKENS = 16
START_SECONDS = 600


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def seconds_for(client: httpx.Client, prompt: list[int], tokens: int) -> float:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    started_at = time.perf_counter()
    response = client.post("/v1/completions", json=body)
    seconds = time.perf_counter() - started_at
    usage = response.raise_for_status().json()["usage"]
    cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    if (usage["prompt_tokens"], usage["completion_tokens"], cached_tokens) != (len(prompt), tokens, 0):
        sys.exit(f"{client.base_url} did other work than was asked: {json.dumps(usage)}")
    return seconds


def measure(client: httpx.Client, seed: int) -> dict[str, float]:
    """Tokens a second. Every prompt is new to the server, so no cache helps."""
    rng = random.Random(seed)

    def prompt(length: int) -> list[int]:
        return [rng.randrange(1000, 20000) for _ in range(length)]

    prefill = seconds_for(client, prompt(PREFILL_TOKENS), 1)
    first_token = seconds_for(client, prompt(SHORT_PROMPT_TOKENS), 1)
    decode = seconds_for(client, prompt(SHORT_PROMPT_TOKENS), 1 + DECODE_TOKENS) - first_token
    return {"prefill": PREFILL_TOKENS / prefill, "decode": DECODE_TOKENS / decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="what mlxserve serves")
    parser.add_argument("gguf", help="the same model, for llama-server")
    parser.add_argument("--llama-server", default="llama-server", help="a build for this very processor")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, our_flags = parser.parse_known_args()
    threads = ["--threads", arguments.threads]
    with (
        started([sys.executable, "-m", "mlxserve", "serve", arguments.model, *threads, *our_flags]) as ours,
        started([arguments.llama_server, "--model", arguments.gguf, "--ctx-size", "4096", *threads]) as peer,
    ):
        print("back end:", ours.get("/status").json()["models"][0]["backend"])
        # The first round warms both up.
        _, *rounds = [(measure(ours, seed), measure(peer, seed)) for seed in range(arguments.rounds + 1)]
    print(f"{'':8}{'mlxserve':>10}{'llama.cpp':>11}  ratio (lowest to highest)")
    for work in ("prefill", "decode"):
        our_rate, peer_rate = (statistics.median(pair[side][work] for pair in rounds) for side in (0, 1))
        ratios = [our[work] / theirs[work] for our, theirs in rounds]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{work:8}{our_rate:10.1f}{peer_rate:11.1f}  {statistics.median(ratios):.2f}x {spread}")


if __name__ == "__main__":
    main()
