"""Defines the parts of a reply: thinking, answer and calls, in the order that the model wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class ReasoningText:
    """More of the model's thinking."""

    text: str


@dataclass(frozen=True, slots=True)
class AnswerText:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """The beginning of a tool call."""

    index: int
    """Counts a reply's calls from 0."""
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments. No other part comes between a call's start and these.

    They add up to a JSON object, unless the call was streamed and then cut off: then to invalid JSON.
    """

    index: int
    text: str


ReplyPart = ReasoningText | AnswerText | CallStart | CallArguments
"""A part's text is never empty."""


def merged(parts: Iterable[ReplyPart]) -> list[ReplyPart]:
    """Join neighbouring parts of one kind, which makes the list the same however the reply was split."""
    result: list[ReplyPart] = []
    for _, neighbours in groupby(parts, type):
        run = list(neighbours)
        if isinstance(run[0], CallStart):
            result += run
        else:
            result.append(replace(run[0], text="".join(p.text for p in run if not isinstance(p, CallStart))))
    return result
