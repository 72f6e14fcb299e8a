"""Keeps the text of a request from being read as the tokens that give a prompt its structure.

A template sees plain strings, and what it writes no longer shows who wrote what. So before rendering, a
mark goes into each place of the request's text that spells such a token, or could with the text beside it.
Afterwards the marks are taken out again, and a token that covers a marked character is tokenised as text.
"""

import functools
import itertools
import re
import secrets
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlxserve.text import cancellation

# Digits pass through `tojson`, `string` and `upper` unchanged. With a single 0, no mark overlaps another.
# A mark follows the character that it marks, and 0 sorts before letters and other digits. So a marked name
# keeps its place in a template that sorts names, as Gemma 4's does.
MARK = "0" + "".join(secrets.choice("123456789") for _ in range(19))
# A string's header and its place in a list, for each of the pieces around a token, and two copies of a mark.
_TOKEN_BYTES = 400


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation."""

    text: str
    marked: Sequence[int] = ()
    """The positions, in order, of the characters that may not be part of a reserved token."""

    @classmethod
    def from_escaped(cls, escaped: str) -> "Prompt":
        pieces = escaped.split(MARK)
        return cls(
            "".join(pieces), array("l", (end - 1 for end in itertools.accumulate(map(len, pieces[:-1]))))
        )


def unescaped(value: Any) -> Any:
    """Return a JSON value as it was before it was escaped."""
    if isinstance(value, str):
        return value.replace(MARK, "")
    if isinstance(value, Mapping):
        return {unescaped(key): unescaped(item) for key, item in value.items()}
    return [*map(unescaped, value)] if isinstance(value, list | tuple) else value


class Escaper:
    """Marks the reserved tokens in text that is on its way to one template."""

    def __init__(self, tokens: Collection[str], template_source: str) -> None:
        self.pattern = re.compile(any_of(tokens))
        """Matches a reserved token, and the longest where several begin in one place."""
        self._longest_chars = max(map(len, tokens), default=1)
        self._beginnings = {token[:end] for token in tokens for end in range(1, len(token))}
        self._endings = {token[start:] for token in tokens for start in range(1, len(token))}
        self._first_characters = _one_of(token[0] for token in tokens)
        self._last_characters = _one_of(token[-1] for token in tokens)
        self._end_characters = {token[end] for token in tokens for end in (0, -1)}
        self._middles = set(_middles(tokens, template_source))

    def text(self, text: str, kept: Collection[str] = ()) -> str:
        """Return the text with its marks. The `kept` tokens get none, and so stay tokens."""
        if not any(map(text.__contains__, self._end_characters)) and text.strip() not in self._middles:
            return text
        pieces, start = [], 0
        for match in self.pattern.finditer(text):
            cancellation.check()
            cancellation.reserve(_TOKEN_BYTES)
            # Templates cut a message at such a tag, which gives the text beside it new neighbours.
            pieces.append(self._with_marked_ends(text[start : match.start()]))
            token, start = match[0], match.end()
            # Within the token, the mark also hides it from a template that searches for it.
            cut = max(len(token) - 1, 1)
            pieces.append(token if token in kept else f"{token[:cut]}{MARK}{token[cut:]}")
        return "".join([*pieces, self._with_marked_ends(text[start:])])

    def value(self, value: Any) -> Any:
        """Return a JSON value with all of its strings and keys escaped."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return [*map(self.value, value)] if isinstance(value, list | tuple) else value

    def _with_marked_ends(self, text: str) -> str:
        """Mark a part of a token at either end, also behind white space, which templates trim."""
        if not (core := text.strip()):
            return text
        start, marked = text.index(core[0]), core
        tails = self._first_characters.finditer(core, max(len(core) - self._longest_chars, 0))
        if core in self._middles or any(core[m.start() :] in self._beginnings for m in tails):
            marked += MARK
        heads = (core[: m.end()] for m in self._last_characters.finditer(core, 0, self._longest_chars))
        if not self._endings.isdisjoint(heads):
            marked = f"{marked[0]}{MARK}{marked[1:]}"
        if marked is core:
            return text
        cancellation.reserve(_TOKEN_BYTES)
        return text[:start] + marked + text[start + len(core) :]


def _one_of(characters: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(characters)))) or "(?!)")


def any_of(choices: Iterable[str]) -> str:
    """Return a regex for the longest choice, shaped as a trie. A flat one would try thousands at `<`."""
    if not (words := sorted(set(choices))):
        return "(?!)"
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(words[0], words[-1], strict=False))
    shared = "".join(character for character, _ in pairs)
    rests = [word[len(shared) :] for word in words if word != shared]
    branches = [any_of(group) for _, group in itertools.groupby(rests, key=lambda rest: rest[0])]
    optional = "?" if len(rests) < len(words) else ""
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")


def _middles(tokens: Iterable[str], source: str) -> Iterator[str]:
    """Yield the texts that a template could make a token of, as Qwen3-Coder's does with `'<' ~ key ~ '>'`."""

    @functools.cache
    def precedes_a_value(text: str) -> bool:
        return any(text + after in source for after in ("'", '"', "{{"))

    @functools.cache
    def follows_a_value(text: str) -> bool:
        return any(before + text in source for before in ("'", '"', "}}"))

    for token in tokens:
        known_chars = len([*itertools.takewhile(source.__contains__, itertools.accumulate(token))])
        for start in filter(lambda start: precedes_a_value(token[:start]), range(1, known_chars + 1)):
            yield from (
                token[start:end] for end in range(start + 1, len(token)) if follows_a_value(token[end:])
            )
