"""What requests cost a server's front process: at a usual size, at ten times that, and past each limit.

python benchmarks/measure_limits.py FOLDER

It serves a tiny random model with FOLDER's tokenizer and chat template, and a context of 262,144 tokens. Long
prompts are prepared but not run: they ask for a format and for ignore_eos, which the last check refuses.
"""

import argparse
import functools
import itertools
import json
import pydoc_data.topics
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
import psutil
from compare_moe_to_dense import MOE, dense_twin
from tokenizers import Tokenizer

import mlxserve
from mlxserve.cli.bench.random_model import build
from mlxserve.core.units import MIB

Json = dict[str, Any]
_ROUNDS = 3
# 113,000 tokens with Qwen3's tokenizer and template.
_HISTORY_STEPS, _STEP_CHARS, _LATER_TURNS = 200, 2300, 10
_TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    "max_position_embeddings": 1 << 18,
}
_CHAT = "/v1/chat/completions"
_TEXT = "\n".join(pydoc_data.topics.topics.values())
_HELLO = [{"role": "user", "content": "Hello"}]
_NOT_RUN = {"guided_regex": "a", "ignore_eos": True}
_NOT_RUN_WORDS = "cannot obey ignore_eos"
_RUN = {"max_tokens": 20, "ignore_eos": True, "stream": True}
# Schemas are cached, so no two are alike.
_NUMBERS = itertools.count()


def text(size_chars: int) -> str:
    return (_TEXT * (size_chars // len(_TEXT) + 1))[:size_chars]


def prompt(size_chars: int) -> Json:
    return {"messages": [{"role": "user", "content": text(size_chars)}]}


def schema(properties: int) -> Json:
    names = [f"field_{next(_NUMBERS)}" for _ in range(properties)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def messages(count: int) -> Json:
    call = {"id": "1", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    pair = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text(200)}]
    return {"messages": [*_HELLO, *pair * (count // 2)]}


def history(steps: int) -> Json:
    """Return an agent's conversation, in which each step reads another part of a text."""
    said: list[Json] = [{"role": "user", "content": "Fix it."}]
    for step in range(steps):
        call = {"id": f"call{step}", "function": {"name": "read", "arguments": f'{{"path": "{step}.py"}}'}}
        part = text((step + 1) * _STEP_CHARS)[-_STEP_CHARS:]
        said.append({"role": "assistant", "content": "Let me look.", "tool_calls": [call]})
        said.append({"role": "tool", "tool_call_id": call["id"], "content": part})
    return {"messages": said}


def tools(count: int) -> Json:
    functions = ({"name": f"f{i}", "description": text(400), "parameters": schema(5)} for i in range(count))
    return {"tools": [{"function": function} for function in functions]}


def stops(count: int) -> Json:
    return {"stop": [f"END {number}" for number in range(count)]}


# Each with its usual size.
SCALED: dict[str, tuple[int, Callable[[int], Json]]] = {
    "characters of prompt": (80_000, lambda size: prompt(size) | _NOT_RUN),
    "messages": (200, lambda size: messages(size) | _NOT_RUN),
    "tools": (50, lambda size: tools(size) | _NOT_RUN),
    "properties of a schema": (50, lambda size: {"guided_json": schema(size), "ignore_eos": True}),
    "choices (n)": (8, lambda size: {"n": size} | _RUN),
    "stop strings": (6, lambda size: stops(size) | _RUN | {"max_tokens": 100}),
    "tokens of reply": (100, lambda size: _RUN | {"max_tokens": size}),
}
# Each with words of its refusal.
EXCESSES: dict[str, tuple[str, Callable[[], Json]]] = {
    "body of 64 MiB": ("16 MiB", lambda: prompt(64 * MIB)),
    "prompt of 15 MiB": ("context length", lambda: prompt(15 * MIB)),
    "prompt of 1.2 MiB": ("context length", lambda: prompt(1_300_000)),
    "4 million empty lists": ("262,144 objects", lambda: {"other": [[]] * 4_000_000}),
    "500 levels": ("200 levels", lambda: {"other": json.loads("[" * 500 + "]" * 500)}),
    "50,000 messages": ("at most 10000", lambda: messages(50_000)),
    "10,000 tools": ("at most 1024", lambda: tools(10_000)),
    "n of a million": ("256", lambda: {"n": 1_000_000}),
    "a million stop strings": ("at most 64", lambda: stops(1_000_000)),
    "schema of 200 KiB": ("131,072", lambda: {"guided_json": schema(4_000)}),
}


class Meter:
    def __init__(self, url: str) -> None:
        self._http = httpx2.Client(base_url=url, timeout=600, trust_env=False)
        self._front = psutil.Process(self._http.get("/status").raise_for_status().json()["pid"])

    def row(self, label: str, fields: Callable[[], Json], words: str, copies: int = 1) -> None:
        """The median of each figure. `words` must be in the answer."""
        rounds = [self._round({"messages": _HELLO} | fields(), words, copies) for _ in range(_ROUNDS)]
        seconds, cpu_seconds, rise_bytes, wait_seconds = map(statistics.median, zip(*rounds, strict=True))
        figures = (seconds * 1000, cpu_seconds * 1000, rise_bytes / MIB, wait_seconds * 1000)
        print(f"{label:<32}" + "".join(f"{figure:>12.0f}" for figure in figures), flush=True)

    def long_history(self) -> None:
        """Print the processor time of an agent's first turn, and of the turns that each add a step to it."""

        def cpu_seconds(steps: int, salt: str) -> float:
            before = sum(self._front.cpu_times()[:2])
            fields = history(steps) | _NOT_RUN | {"cache_salt": salt}
            if _NOT_RUN_WORDS not in (answer := self._http.post(_CHAT, json=fields).text):
                raise SystemExit(f"The long history was not prepared: {answer[-300:]}")
            return sum(self._front.cpu_times()[:2]) - before

        first, later = [], []
        for salt in map(str, range(_ROUNDS)):
            first.append(cpu_seconds(_HISTORY_STEPS, salt))
            later += [cpu_seconds(_HISTORY_STEPS + turn + 1, salt) for turn in range(_LATER_TURNS)]
        count = self._http.post("/tokenize", json=history(_HISTORY_STEPS)).json()["count"]
        first_ms, later_ms = (1000 * statistics.median(times) for times in (first, later))
        print(f"A history of {count:,} tokens: {first_ms:.0f} ms of CPU at its first turn,", end=" ")
        print(f"and {later_ms:.0f} ms at later ones (at most {1000 * max(later):.0f}).", flush=True)

    def _round(self, fields: Json, words: str, copies: int) -> tuple[float, ...]:
        """Twice, since the other client's requests take processor time too."""
        body = json.dumps(fields, separators=(",", ":")).encode()

        def ask() -> float:
            # With a new salt, no tokens of an earlier request are reused.
            salted = b'{"cache_salt":"%d",' % next(_NUMBERS) + body[1:]
            began_at = time.perf_counter()
            answer = self._http.post(_CHAT, content=salted).text
            if words not in answer:
                raise SystemExit(f"Expected {words!r} in the answer, which ends: {answer[-300:]}")
            return time.perf_counter() - began_at

        time.sleep(1.1)  # the front gives freed memory back to the system once a second
        sizes, waits = [self._front.memory_info().rss], [0.0]
        cpu_seconds = -sum(self._front.cpu_times()[:2])
        with ThreadPoolExecutor(copies) as pool:
            asked = [pool.submit(ask) for _ in range(copies)]
            while not all(each.done() for each in asked):
                sizes.append(self._front.memory_info().rss)
                time.sleep(0.002)
            cpu_seconds += sum(self._front.cpu_times()[:2])
            again = [pool.submit(ask) for _ in range(copies)]
            while not all(each.done() for each in again):
                began_at = time.perf_counter()
                self._http.post("/tokenize", json={"messages": _HELLO}).raise_for_status()
                waits.append(time.perf_counter() - began_at)
                time.sleep(0.005)
        return max(each.result() for each in asked), cpu_seconds, max(sizes) - sizes[0], max(waits)


def write_model(folder: Path, source: Path) -> None:
    vocab_size = Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab_size()
    build(folder, dense_twin(MOE) | _TINY | {"vocab_size": vocab_size})
    for path in (*source.glob("tokenizer*.json"), *source.glob("chat_template.jinja")):
        shutil.copyfile(path, folder / path.name)


def measure(meter: Meter) -> None:
    meter.long_history()
    print(f"{'':<32}{'answer, ms':>12}{'CPU, ms':>12}{'rise, MiB':>12}{'others, ms':>12}")
    for name, (usual, make) in SCALED.items():
        words = "[DONE]" if make(usual).get("stream") else _NOT_RUN_WORDS
        for size in (usual, 10 * usual):
            meter.row(f"{size:,} {name}", functools.partial(make, size), words)
    for name, (words, fields) in EXCESSES.items():
        meter.row(name, fields, words)
    meter.row("8 prompts of 15 MiB at once", lambda: prompt(15 * MIB), "context length", copies=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    source = parser.parse_args().folder
    if not (source / "tokenizer.json").is_file():
        parser.error(f"{source} has no tokenizer.json. Name a model's folder.")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), source)
        with mlxserve.Server(folder, swap_space=0, threads=1) as server:
            measure(Meter(server.url.removesuffix("/v1")))


if __name__ == "__main__":
    main()
