"""Reads gpt-oss's replies: a row of messages, whose headers say what is reasoning, answer or call.

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlxserve.text.calls.format import CallFormat, CallText
from mlxserve.text.calls.scanner import MalformedError, Parsing
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.thinking_tags import HARMONY_PARSER
from mlxserve.text.tools import Tool

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_NEXT = "<|end|><|start|>assistant"
_RECIPIENT = re.compile(r"\bto=([^\s<]*)")
# What a header can be before it has said anything.
_BARE_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


class Harmony(CallFormat):
    """gpt-oss's format, in which a call is a message like the thinking and the answer."""

    tags = (*_HEADER_STARTS, "<|message|>", "<|constrain|>", *_ENDS)
    special_tags = tags
    end_tags = ("<|call|>", "<|return|>")
    wraps_reply = True
    reasoning_parser = HARMONY_PARSER
    efforts = ("low", "medium", "high")  # its template passes on any word

    @property
    def call_tags(self) -> tuple[str, ...]:
        """Empty, because calls are messages, so their tags are the turn markers."""
        return ()

    def for_template(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rename the reasoning to `thinking`, which the template refuses beside both text and a call."""
        if not (reasoning := message.get("reasoning_content")):
            return message
        if message.get("tool_calls") and message["content"]:
            return {**message, "thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
        return {**message, "thinking": reasoning}

    def read_reply(self, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        if (yield from scanner.sees(" to=")):
            yield from self._attempt_message(reply)
        while marker := (yield from scanner.until((*_HEADER_STARTS, *_ENDS), reply.text)):
            if marker in _ENDS:
                scanner.take(len(marker))
            else:
                yield from self._attempt_message(reply)

    def _attempt_message(self, reply: Transcript) -> Parsing[None]:
        """Read a message. After a malformed call the rest is text, as a header there may be an example."""
        if (yield from reply.attempt(self._read_message(reply), takes_any_name=True)) is not None:
            yield from reply.scanner.until(_ENDS, reply.text)

    def _read_message(self, reply: Transcript) -> Parsing[None]:
        """Read a message, but leave an answer's text and every message's end to the caller."""
        scanner = reply.scanner
        pieces: list[str] = []
        marker = yield from scanner.until(("<|message|>", *_ENDS), pieces.append)
        header = "".join(pieces)
        if marker != "<|message|>":
            if _BARE_HEADER.fullmatch(header):
                return
            raise MalformedError
        scanner.take(len(marker))
        if recipient := _RECIPIENT.search(header):
            reply.has_body = True
            reply.name(recipient[1].removeprefix("functions."))
            yield from scanner.space()
            yield from reply.json_arguments()
            yield from reply.check_arguments_ended()
            reply.finish_call()
        elif "<|channel|>analysis" in header:
            yield from scanner.until((*_HEADER_STARTS, *_ENDS), reply.reasoning)
        elif reply.has_output:
            yield from scanner.until((), reply.text)

    def write(self, calls: Sequence[CallText]) -> str:
        return _NEXT.join(
            f"<|channel|>commentary to=functions.{name}<|message|>{text}" for name, text in calls
        )

    def thinking_rule(self, lark: Lark, budget_tokens: int | None) -> str:
        if budget_tokens == 0:
            return ""
        thought = lark.limited(lark.text_without(self.tags), budget_tokens)
        return f"({lark.literal('<|channel|>analysis<|message|>')} {thought}? {lark.literal(_NEXT)})?"

    def answer_rule(self, lark: Lark, answer: str) -> str:
        constraint = f"({lark.literal(' <|constrain|>json')})?" if lark.has_output else ""
        return f"{lark.literal('<|channel|>final')} {constraint} {lark.literal('<|message|>')} {answer}"

    def reply_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool, with_text: bool) -> str:
        """Return the grammar of one call. The model stops after it, so there are no parallel ones."""
        channel = lark.literal("<|channel|>commentary")
        named = [(lark.literal(f" to=functions.{t.name}"), lark.arguments(t.parameters)) for t in tools]
        kind = f'(" " {lark.literal("<|constrain|>")}? "json")? {lark.literal("<|message|>")}'
        call = lark.either(
            f"({channel} {name} | {name} {channel}) {kind} {arguments}" for name, arguments in named
        )
        preamble = f"{channel} {lark.literal('<|message|>')} {self.text_rule(lark)} {lark.literal(_NEXT)}"
        return f"({preamble})? {call}" if with_text else call

    def text_rule(self, lark: Lark) -> str:
        return f"{lark.text_without(self.tags)}?"
