"""Carries images through a chat template, which sees only text, and then puts their tiles in the prompt.

Within a message, an image is a stand-in that no request can spell, since it holds a secret of this process.
"""

import bisect
import re
import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlxserve.core.request import Tile
from mlxserve.text.prompt.escaping import Prompt
from mlxserve.text.prompt.template_polyfills import Message

# Digits pass through a template's filters unchanged. Without a 0, no `escaping.MARK` is mistaken for them.
_SECRET = "".join(secrets.choice("123456789") for _ in range(20))
_NUMBER_DIGITS = 6
_STAND_IN = re.compile(rf"{_SECRET}(\d{{{_NUMBER_DIGITS}}})")

ImagePieces = Sequence[str | Tile]
"""What one image becomes in a prompt: its tiles, and the model's own marks around them."""


def stand_in(number: int) -> str:
    return f"{_SECRET}{number:0{_NUMBER_DIGITS}}"


def rendered_with_images(
    messages: Sequence[Message], render: Callable[[Sequence[Message]], str], placeholder: str
) -> str | None:
    """Render with each image as a part of its message, as the template's authors meant it.

    Returns None unless the template writes a placeholder for each. The stand-ins then stay in the text.
    """
    stand_ins: list[str] = []

    def with_parts(message: Message) -> Message:
        content = message["content"]
        if not isinstance(content, str) or len(pieces := _STAND_IN.split(content)) == 1:
            return message
        stand_ins.extend(_SECRET + number for number in pieces[1::2])
        parts = [
            {"type": "image"} if at % 2 else {"type": "text", "text": text}
            for at, text in enumerate(pieces)
            if text
        ]
        return {**message, "content": parts}

    first, *rest = render([*map(with_parts, messages)]).split(placeholder)
    if len(rest) != len(stand_ins):
        return None
    return first + "".join(image + text for image, text in zip(stand_ins, rest, strict=True))


def tokens_with_tiles(
    prompt: Prompt,
    images: Sequence[ImagePieces],
    image_token: int,
    encode: Callable[[Prompt, bool], "array[int]"],
) -> tuple["array[int]", tuple[Tile, ...]]:
    """Return a prompt's tokens and its placed tiles. `encode` is also told whether a text begins the prompt.

    A tile stands between special tokens, so the texts around it can be tokenised apart.
    """
    tokens, tiles = array("I"), list[Tile]()
    text, marked, done = "", array("l"), 0
    for match in (*_STAND_IN.finditer(prompt.text), None):
        end = match.start() if match else len(prompt.text)
        own = prompt.marked[bisect.bisect_left(prompt.marked, done) : bisect.bisect_left(prompt.marked, end)]
        marked.extend(len(text) + position - done for position in own)
        text, done = text + prompt.text[done:end], match.end() if match else end
        for piece in images[int(match[1])] if match else ():
            if isinstance(piece, str):
                text += piece
                continue
            tokens += encode(Prompt(text, marked), not tiles)
            tiles.append(replace(piece, start=len(tokens)))
            tokens += array("I", [image_token]) * piece.tokens
            text, marked = "", array("l")
    return tokens + encode(Prompt(text, marked), not tiles), tuple(tiles)
