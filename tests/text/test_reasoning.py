import random
import re

import pytest

from mlxserve.text.reasoning import ReasoningSplitter, Thinking
from mlxserve.text.thinking_tags import GEMMA4, MISTRAL, THINK
from tests.text.support import random_split


def split_whole(text, thinking, tags):
    opening = re.match(rf"\s*{re.escape(tags.open)}", text)
    if thinking is Thinking.OFF or (thinking is Thinking.OPTIONAL and not opening):
        return "", text
    if opening:
        text = text[opening.end() :]
        text = "" if tags.label.startswith(text) else text.removeprefix(tags.label)
    thought, closed, answer = text.partition(tags.close)
    return (thought.strip("\n") if closed else thought.lstrip("\n")), answer.lstrip("\n")


@pytest.mark.parametrize("tags", [THINK, GEMMA4, MISTRAL], ids=lambda tags: tags.open)
@pytest.mark.parametrize("thinking", Thinking)
def test_every_split_gives_the_same_parts(thinking, tags):
    rng = random.Random(0)
    halves = [tags.open[0], tags.close[:4], tags.open[:4], tags.open[3:], tags.label[:3]]
    pieces = [tags.open, tags.open + tags.label, tags.close, tags.close, *halves, "\n", "\n\n", " ", "word"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        *chunks, last = random_split(rng, text)
        splitter = ReasoningSplitter(thinking, tags)
        parts = [*map(splitter.push, chunks), splitter.push(last, last=True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == split_whole(text, thinking, tags), (
            chunks,
            last,
        )


def test_text_is_released_as_soon_as_it_is_certain():
    parts = map(ReasoningSplitter(Thinking.OPEN).push, ["So", "\n", "yes\n</", "think>", "\n\nA", "\n"])
    assert list(parts) == [("So", ""), ("", ""), ("\nyes", ""), ("", ""), ("", "A"), ("", "\n")]
