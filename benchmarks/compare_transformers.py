"""Times an encoder, or a vision model's first token on a picture, beside transformers on the same cores.

python benchmarks/compare_transformers.py embed sentence-transformers/all-MiniLM-L6-v2
python benchmarks/compare_transformers.py rerank cross-encoder/ms-marco-MiniLM-L6-v2
python benchmarks/compare_transformers.py picture HuggingFaceTB/SmolVLM-256M-Instruct

mlxserve is called over HTTP, and transformers within this process. Both start from texts or from a PNG file,
which are new in each round so that no cache helps.
"""

import argparse
import base64
import functools
import io
import pydoc_data.topics
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import httpx2
import torch
import transformers
from PIL import Image, ImageDraw

import mlxserve

_TEXTS, _BATCH = 128, 32
_QUERY, _QUESTION = "How are exceptions handled?", "What is in this picture?"


def texts(rng: random.Random) -> list[str]:
    """Return passages of 10 to 100 words from Python's help."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    words = [word for word in words if word.isalpha()]
    starts = (rng.randrange(len(words) - 100) for _ in range(_TEXTS))
    return [" ".join(words[start : start + rng.randint(10, 100)]) for start in starts]


def picture(rng: random.Random) -> bytes:
    """Return a picture of 640 by 480 pixels, no part of which is like another's."""
    image = Image.new("RGB", (640, 480), tuple(rng.randbytes(3)))
    for _ in range(40):
        ImageDraw.Draw(image).circle((rng.randrange(640), rng.randrange(480)), 40, tuple(rng.randbytes(3)))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ours(task: str, client: httpx2.Client, given: Any) -> int:
    """Do the task, and return the number of tokens that were read."""
    if task == "picture":
        url = f"data:image/png;base64,{base64.b64encode(given).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]
        path, body = "chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    elif task == "embed":
        path, body = "embeddings", {"input": given, "encoding_format": "base64"}
    else:
        path, body = "rerank", {"query": _QUERY, "documents": given}
    return client.post(path, json=body).raise_for_status().json()["usage"]["prompt_tokens"]


def peer(task: str, name: str, dtype: torch.dtype) -> Callable[[Any], int]:
    """Load the model in transformers, and return a function like `ours`."""
    if task == "picture":
        processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}
        prompt = processor.apply_chat_template([message], add_generation_prompt=True)

        def first_token(png: bytes) -> int:
            inputs = processor(text=prompt, images=[Image.open(io.BytesIO(png))], return_tensors="pt")
            model.generate(**inputs.to(dtype), max_new_tokens=1)
            return inputs.input_ids.numel()

        return first_token
    kind = transformers.AutoModel if task == "embed" else transformers.AutoModelForSequenceClassification
    tokenizer, encoder = (
        transformers.AutoTokenizer.from_pretrained(name),
        kind.from_pretrained(name, dtype=dtype),
    )

    def encode(passages: list[str]) -> int:
        """Batches are of like lengths, as in sentence-transformers, so little of them is padding."""
        passages, tokens = sorted(passages, key=len), 0
        for start in range(0, len(passages), _BATCH):
            batch = passages[start : start + _BATCH]
            sides = [batch] if task == "embed" else [[_QUERY] * len(batch), batch]
            inputs = tokenizer(*sides, padding=True, return_tensors="pt")
            encoder(**inputs)
            tokens += int(inputs.attention_mask.sum())
        return tokens

    return encode


@torch.inference_mode()
def compare(task: str, contenders: dict[str, Callable[[Any], int]], rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    rng = random.Random()
    for number in range(rounds + 1):  # the first only warms up
        given, counts = (picture if task == "picture" else texts)(rng), set()
        for name, work in list(contenders.items())[:: 1 if number % 2 else -1]:
            time.sleep(0.5)  # for the other's threads to go to sleep
            began_at = time.perf_counter()
            counts.add(work(given))
            seconds[name] += [time.perf_counter() - began_at] * bool(number)
        if len(counts) > 1:
            raise SystemExit(f"The contenders read different numbers of tokens: {sorted(counts)}.")
    print(f"{counts.pop():,} tokens in the last round")
    for name, each in seconds.items():
        ratios = [theirs / own for theirs, own in zip(each, seconds["mlxserve"], strict=True)]
        lead = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:<24}{statistics.median(each):7.3f} s   {lead * (name != 'mlxserve')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["embed", "rerank", "picture"])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with (
        mlxserve.Server(arguments.model, swap_space="0") as server,
        httpx2.Client(base_url=server.url, timeout=900, trust_env=False) as client,
    ):
        contenders = {"mlxserve": functools.partial(ours, arguments.task, client)}
        for dtype in ("float32", "bfloat16"):
            contenders[f"transformers, {dtype}"] = peer(
                arguments.task, arguments.model, getattr(torch, dtype)
            )
        compare(arguments.task, contenders, arguments.rounds)


if __name__ == "__main__":
    main()
