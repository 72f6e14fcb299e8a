"""Defines CallFormat: how one family of models writes tool calls, and how they are read and enforced."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from mlxserve.text.calls.scanner import Parsing
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.reasoning import Effort
from mlxserve.text.tools import Tool

CallText = tuple[str, str]
"""A name, and arguments as JSON text."""


class CallFormat:
    """Reads, writes and constrains calls. Unless overridden, they stand in the reply's text behind an opener.

    Nothing outside this folder asks which format it has. What differs is an attribute or a method here.
    """

    openers: tuple[str, ...] = ()
    closers: Mapping[str, str] = MappingProxyType({})
    """The closing tag of each opener that has one."""
    inner_openers: tuple[str, ...] = ()
    """The openers that belong behind another, which a model may leave out."""
    tags: tuple[str, ...] = ()
    """Other markup, which may be special tokens."""
    special_tags: tuple[str, ...] = ()
    """Tokens that are special in the maker's tokenizer, and so here, though a GGUF file may not say so."""
    end_tags: tuple[str, ...] = ()
    """Tokens that end a reply, though a checkpoint may not list them."""
    gap: str | None = None
    """What templates put between text and a call, if they do not trim the text."""
    wraps_reply = False
    """The thinking and the answer are in this format too, so it applies even to a reply without tools."""
    reasoning_parser: str | None = None
    """The value of --reasoning-parser that stands for this format, if it reads the thinking itself."""
    efforts: tuple[Effort, ...] | None = None
    """The levels of `reasoning_effort` that its models know. None has them found by trying the template."""

    @property
    def call_tags(self) -> tuple[str, ...]:
        """The markup that belongs to calls alone, and so cannot begin or end a turn."""
        return (*self.openers, *self.tags)

    def for_template(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return an earlier message with its fields as the templates of this format expect them."""
        return message

    def read_reply(self, reply: Transcript) -> Parsing[None]:
        openers = self.openers if reply.tools else ()
        if reply.has_output and not (yield from reply.scanner.sees_any(openers)):
            openers = ()
        while opener := (yield from reply.scanner.until(openers, reply.text)):
            # Elsewhere, a name that was not offered shows that this is prose about the syntax.
            takes_any_name = reply.at_line_start and opener not in self.inner_openers
            start = yield from reply.attempt(self._read_from(opener, reply), takes_any_name)
            if start is not None:
                yield from self._pass_malformed(opener, start, reply)

    def _pass_malformed(self, opener: str, start: str, reply: Transcript) -> Parsing[None]:
        """Pass the rest of a malformed call on as text, since a call within it may be only an example."""
        scanner = reply.scanner
        if not (closer := self.closers.get(opener)):
            yield from scanner.until((), reply.text)
            return
        depth = 1 + start.removeprefix(opener).count(opener) - start.count(closer)
        depth = max(depth, 0 if start.endswith(closer) else 1)
        while depth and (tag := (yield from scanner.until((opener, closer), reply.text))):
            reply.text(scanner.take(len(tag)))
            depth += 1 if tag == opener else -1

    def _read_from(self, opener: str, reply: Transcript) -> Parsing[None]:
        reply.scanner.take(len(opener))
        yield from self.read_calls(opener, reply)

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        """Read what follows an opener, or raise MalformedError."""
        raise NotImplementedError

    def write(self, calls: Sequence[CallText]) -> str:
        """Return calls as text: for a template that does not show them, and as an example for the model."""
        raise NotImplementedError

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        """Return the grammar of all that follows an opener."""
        raise NotImplementedError

    def reply_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool, with_text: bool) -> str:
        """Return the grammar of a reply that makes calls, `with_text` before them if the model likes."""
        options = []
        for opener in self.openers:
            start = lark.text_through(opener, self.openers) if with_text else lark.literal(opener)
            options.append(f"{start} {self.calls_rule(lark, opener, tools, parallel)}")
        return lark.either(options)

    def thinking_rule(self, lark: Lark, budget_tokens: int | None) -> str:
        """Return the grammar of the thinking. Only a format that `wraps_reply` is asked for it."""
        raise NotImplementedError

    def answer_rule(self, lark: Lark, answer: str) -> str:
        """Return the grammar of an answer with whatever the format puts around it."""
        return answer

    def text_rule(self, lark: Lark) -> str:
        """Return the grammar of a reply that makes no call."""
        return f"{lark.text_without(self.openers)}?"


def as_json(value: Any) -> str:
    """Return the JSON text that transformers' `tojson` would write."""
    return json.dumps(value, ensure_ascii=False)
