"""Time to the first token of a long prompt: cold, and from the disk cache after `kill -9` and a restart.

python benchmarks/measure_disk_cache.py MODEL [--tokens 4000] [flags of serve]
"""

import argparse
import contextlib
import json
import os
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil

_WRITING_SECONDS = 5


@contextlib.contextmanager
def killed_afterwards(home: str, arguments: list[str]) -> Iterator[httpx2.Client]:
    command = [sys.executable, "-m", "mlxserve", "serve", *arguments, "--port", "0"]
    with psutil.Popen(command, env=os.environ | {"MLXSERVE_HOME": home}, stdout=subprocess.PIPE) as server:
        try:
            found = (re.search(rb"Endpoint +(\S+)/v1", line) for line in server.stdout)
            if not (match := next(filter(None, found), None)):
                sys.exit("The server did not start.")
            with httpx2.Client(base_url=match[1].decode(), timeout=900, trust_env=False) as client:
                yield client
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (*server.children(recursive=True), server):
                    process.kill()


def ask(client: httpx2.Client, tokens: list[int]) -> tuple[float, str, int]:
    """Seconds to the first token, the text, and the cached tokens."""
    body = {"model": "any", "prompt": tokens, "max_tokens": 32, "temperature": 0, "stream": True}
    began_at, chunks = time.perf_counter(), []
    with client.stream(
        "POST", "/v1/completions", json=body | {"stream_options": {"include_usage": True}}
    ) as r:
        for line in r.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunks.append((time.perf_counter() - began_at, json.loads(line[6:])))
    text = "".join(choice["text"] for _, chunk in chunks for choice in chunk["choices"])
    return chunks[0][0], text, chunks[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def forget_pages(home: str) -> None:
    """Out of the system's memory, where it allows that, so that the disk is really read."""
    for path in Path(home).rglob("*"):
        if path.is_file() and hasattr(os, "posix_fadvise"):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4000)
    options, arguments = parser.parse_known_args()
    text = "\n".join(pydoc_data.topics.topics.values())[: 8 * options.tokens]
    with tempfile.TemporaryDirectory() as home:
        with killed_afterwards(home, arguments) as client:
            tokens = client.post("/tokenize", json={"prompt": text}).json()["tokens"][: options.tokens]
            cold_seconds, cold_text, _ = ask(client, tokens)
            time.sleep(_WRITING_SECONDS)
        forget_pages(home)
        with killed_afterwards(home, arguments) as client:
            seconds, text, cached_tokens = ask(client, tokens)
    print(f"cold {cold_seconds:.2f} s, restarted {seconds:.2f} s: {cold_seconds / seconds:.1f}x sooner")
    print(f"{cached_tokens} of {len(tokens)} tokens cached; the same text: {text == cold_text}")


if __name__ == "__main__":
    main()
