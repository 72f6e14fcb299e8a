import random
import re

import pytest

from mlxserve.text.reasoning import ReasoningSplitter, Thinking
from tests.text.support import random_split

PARTS = ["<think>", "</think>", "<think>", "</think>", "<", "</th", "<thi", "ink>", "\n", "\n\n", " ", "word"]


def split_whole(text, thinking):
    opening = re.match(r"\s*<think>", text)
    if thinking is Thinking.OFF or (thinking is Thinking.OPTIONAL and not opening):
        return "", text
    thought, closed, answer = text[opening.end() if opening else 0 :].partition("</think>")
    return (thought.strip("\n") if closed else thought.lstrip("\n")), answer.lstrip("\n")


@pytest.mark.parametrize("thinking", Thinking)
def test_every_split_gives_the_same_parts(thinking):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(PARTS, k=rng.randrange(8)))
        *chunks, last = random_split(rng, text)
        splitter = ReasoningSplitter(thinking)
        parts = [*map(splitter.push, chunks), splitter.push(last, last=True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == split_whole(text, thinking), (chunks, last)


def test_text_is_released_as_soon_as_it_is_certain():
    parts = map(ReasoningSplitter(Thinking.OPEN).push, ["So", "\n", "yes\n</", "think>", "\n\nA", "\n"])
    assert list(parts) == [("So", ""), ("", ""), ("\nyes", ""), ("", ""), ("", "A"), ("", "\n")]
