"""Reads and enforces the formats whose arguments are JSON: Hermes, Granite, Mistral, Llama 3 and DeepSeek.

Slips with only one possible meaning are accepted: keys in another order, `parameters` for `arguments`,
arguments within a string, and a missing last brace or closing tag.
"""

import json
import re
from collections.abc import Sequence
from types import MappingProxyType

from mlxserve.text.calls.format import CallFormat, CallText, as_json
from mlxserve.text.calls.json_text import JsonText, read_string, sendable
from mlxserve.text.calls.names import deepseek_tag
from mlxserve.text.calls.scanner import MalformedError, Parsing, Scanner
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.tools import Tool

_ARGUMENT_KEYS = ("arguments", "parameters")
# Any other key may be a misplaced argument, which must not vanish.
_LABEL_KEYS = ("id", "type")
_AFTER_OBJECT = ("]", ",", ";", "{")
_MISTRAL_NAME = re.compile(r"[^\s\[\]{}]*")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]*")
_MISTRAL_ID_RULE = "/[A-Za-z0-9]{9}/"
_DEEPSEEK_NAME = re.compile(r"[^\s<{]*")
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    deepseek_tag(words) for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def read_call_object(reply: Transcript, tagged: bool = True) -> Parsing[None]:
    """Read {"name": ..., "arguments": ...}, in either order.

    JSON that is not `tagged` may as well be an answer, so it must have arguments.
    """
    scanner = reply.scanner
    yield from scanner.expect("{")
    reply.has_body |= tagged
    named = has_arguments = False
    while not (named and has_arguments):
        key = yield from _read_key(scanner)
        if key == "name" and not named:
            reply.name((yield from read_string(scanner)))
            named = True
        elif key in _ARGUMENT_KEYS and not has_arguments:
            yield from _read_arguments(reply)
            has_arguments = True
        else:
            yield from _skip_label(scanner, key)
        if not (named and has_arguments) and not (yield from scanner.accept_after_space(",")):
            yield from scanner.space()
            if not (tagged and (yield from scanner.sees("}"))):
                raise MalformedError
            reply.arguments("{}")
            break
    while (yield from scanner.accept_after_space(",")):
        yield from _skip_label(scanner, (yield from _read_key(scanner)))
    # A forgotten brace does no harm, if what follows shows that the call is over.
    if not ((yield from scanner.accept_after_space("}")) and (yield from _calls_go_on(reply))):
        yield from reply.check_arguments_ended()
    reply.finish_call()


def _calls_go_on(reply: Transcript) -> Parsing[bool]:
    """Return whether what follows an object shows that it has ended.

    Before a closing tag, only another one does.
    """
    scanner = reply.scanner
    if not reply.has_closer:
        return (yield from scanner.sees_any(_AFTER_OBJECT))
    with scanner.looking_ahead():
        yield from scanner.accept_after_space(",")
        keys = [f'"{key}"' for key in ("name", *_ARGUMENT_KEYS, *_LABEL_KEYS)]
        return (yield from scanner.accept_after_space("{")) and (yield from scanner.sees_any(keys))


def _read_key(scanner: Scanner) -> Parsing[str]:
    yield from scanner.space()
    key = yield from read_string(scanner)
    yield from scanner.space()
    yield from scanner.expect(":")
    yield from scanner.space()
    return key


def _skip_label(scanner: Scanner, key: str) -> Parsing[None]:
    if key not in _LABEL_KEYS:
        raise MalformedError
    yield from JsonText(scanner, len).value()


def _read_arguments(reply: Transcript) -> Parsing[None]:
    if not (yield from reply.scanner.sees('"')):
        yield from reply.json_arguments()
        return
    # Some models copy OpenAI's own shape, where the object is inside a string.
    text = yield from read_string(reply.scanner)
    try:
        arguments = sendable({**json.loads(text, strict=False)})
    except (ValueError, TypeError, RecursionError):
        raise MalformedError from None
    reply.arguments(arguments)


def read_call_objects(reply: Transcript) -> Parsing[None]:
    """Read one call object, or a list of them."""
    scanner = reply.scanner
    yield from scanner.space()
    is_list = yield from scanner.accept("[")
    while True:
        yield from scanner.space()
        yield from read_call_object(reply)
        if not (is_list and (yield from scanner.accept_after_space(","))):
            break
    if is_list:
        yield from scanner.accept_after_space("]")


def call_object(call: CallText, key: str = "arguments") -> str:
    return f'{{"name": {as_json(call[0])}, "{key}": {call[1]}}}'


def object_rule(lark: Lark, tools: Sequence[Tool], key: str = "arguments", extra: str = "") -> str:
    named = lark.either(
        lark.literal(f'{as_json(tool.name)}, "{key}": ') + " " + lark.arguments(tool.parameters)
        for tool in tools
    )
    opening = lark.literal('{"name": ')
    return lark.rule(f'{opening} {named} {extra} "}}"')


def _list_rule(item: str, parallel: bool) -> str:
    return f'"[" {item} (", " {item})* "]"' if parallel else f'"[" {item} "]"'


class Hermes(CallFormat):
    """The format of Qwen2.5, Qwen3 and Granite 4. A model that knows no format is taught this one."""

    openers = ("<tool_call>",)
    tags = ("</tool_call>",)
    closers = MappingProxyType({"<tool_call>": "</tool_call>"})
    gap = "\n"

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        yield from read_call_objects(reply)
        yield from reply.scanner.accept_after_space("</tool_call>")

    def write(self, calls: Sequence[CallText]) -> str:
        return "\n".join(f"<tool_call>\n{call_object(call)}\n</tool_call>" for call in calls)

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(f'"\\n" {object_rule(lark, tools)} "\\n" {lark.literal("</tool_call>")}')
        return f'{call} ("\\n" {lark.literal(opener)} {call})*' if parallel else call


class Granite(CallFormat):
    """Granite 3's format, a list of calls. Models write the opener as its token or in plain letters."""

    openers = ("<|tool_call|>", "<tool_call>")
    gap = ""

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        return read_call_objects(reply)

    def write(self, calls: Sequence[CallText]) -> str:
        return f"{self.openers[0]}[{', '.join(map(call_object, calls))}]"

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        return _list_rule(object_rule(lark, tools), parallel)


class Mistral(CallFormat):
    """Reads both of Mistral's syntaxes: a list of objects, and `name[CALL_ID]id[ARGS]{...}` for each call."""

    openers = ("[TOOL_CALLS]",)
    tags = ("[CALL_ID]", "[ARGS]")

    def __init__(self, template: str) -> None:
        self._is_list = "[ARGS]" not in template
        self._has_id = "[CALL_ID]" in template

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        yield from scanner.space()
        if not (name := (yield from scanner.run(_MISTRAL_NAME))):
            yield from read_call_objects(reply)
            return
        own_id = (yield from scanner.run(_MISTRAL_ID)) if (yield from scanner.accept("[CALL_ID]")) else ""
        yield from scanner.accept("[ARGS]")
        yield from scanner.space()
        reply.has_body = yield from scanner.sees("{")
        reply.name(name, own_id)
        yield from reply.json_arguments()
        yield from reply.check_arguments_ended()
        reply.finish_call()

    def write(self, calls: Sequence[CallText]) -> str:
        return f"[TOOL_CALLS][{', '.join(map(call_object, calls))}]"

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        if self._is_list:
            own_id = f'(", \\"id\\": \\"" {_MISTRAL_ID_RULE} "\\"")?'
            return '" "? ' + _list_rule(object_rule(lark, tools, extra=own_id), parallel)
        own_id = f"{lark.literal('[CALL_ID]')} {_MISTRAL_ID_RULE}" if self._has_id else ""
        call = lark.either(
            f"{lark.literal(tool.name)} {own_id} {lark.literal('[ARGS]')} {lark.arguments(tool.parameters)}"
            for tool in tools
        )
        return f"{call} ({lark.literal(opener)} {call})*" if parallel else call


class DeepSeek(CallFormat):
    """Reads both of DeepSeek's syntaxes: V3.1's, and that of V3 and R1, whose arguments are a code block."""

    openers = (_CALLS_BEGIN,)
    tags = (_CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)
    closers = MappingProxyType({_CALLS_BEGIN: _CALLS_END})
    gap = ""

    def __init__(self, is_fenced: bool) -> None:
        self._head = _CALL_BEGIN + (
            f"function{_SEPARATOR}{{}}\n```json\n" if is_fenced else f"{{}}{_SEPARATOR}"
        )
        self._tail = "\n```" * is_fenced + _CALL_END
        self._between = "\n" * is_fenced

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        if not (yield from scanner.sees_any((_CALL_BEGIN,))):
            raise MalformedError
        while (yield from scanner.accept_after_space(_CALL_BEGIN)):
            reply.has_body = True
            name = yield from scanner.run(_DEEPSEEK_NAME)
            yield from scanner.expect(_SEPARATOR)
            if name == "function":
                name = (yield from scanner.run(_DEEPSEEK_NAME)) or name
            reply.name(name)
            yield from scanner.accept_after_space("```json")
            yield from scanner.space()
            yield from reply.json_arguments()
            yield from scanner.accept_after_space("```")
            yield from reply.check_arguments_ended()
            reply.finish_call()
            yield from scanner.accept_after_space(_CALL_END)
        yield from scanner.accept_after_space(_CALLS_END)

    def write(self, calls: Sequence[CallText]) -> str:
        each = (self._head.format(name) + arguments + self._tail for name, arguments in calls)
        return _CALLS_BEGIN + self._between.join(each) + _CALLS_END

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        named = lark.either(
            f"{lark.literal(self._head.format(tool.name))} {lark.arguments(tool.parameters)}"
            for tool in tools
        )
        call = lark.rule(f"{named} {lark.literal(self._tail)}")
        more = f'("\\n"? {call})*' if parallel else ""
        return f"{call} {more} {lark.literal(_CALLS_END)}"


class Llama(CallFormat):
    """Llama 3's format: the whole reply is an object, with or without the opener. Semicolons join several."""

    openers = ("<|python_tag|>",)
    end_tags = ("<|eom_id|>",)

    def read_reply(self, reply: Transcript) -> Parsing[None]:
        reply.text((yield from reply.scanner.space()))
        if reply.tools and not reply.has_output and (yield from reply.scanner.sees("{")):
            start = yield from reply.attempt(self.read_calls("", reply), takes_any_name=False)
            if start is not None:
                yield from self._pass_malformed("", start, reply)
        yield from super().read_reply(reply)

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        while True:
            yield from reply.scanner.space()
            yield from read_call_object(reply, tagged=bool(opener))
            yield from reply.scanner.accept_after_space(";")
            if not (yield from reply.scanner.accept_after_space("{")):
                return
            reply.scanner.put_back("{")

    def write(self, calls: Sequence[CallText]) -> str:
        return "; ".join(call_object(call, "parameters") for call in calls)

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        call = object_rule(lark, tools, "parameters")
        return f'{call} ("; " {call})*' if parallel else call

    def reply_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool, with_text: bool) -> str:
        # Beside a JSON answer, only the opener can tell the two apart.
        opener = lark.literal(self.openers[0]) + ("" if lark.has_output else "?")
        return f"{opener} {self.calls_rule(lark, '', tools, parallel)}"

    def text_rule(self, lark: Lark) -> str:
        keys = "|".join(("name", "type", *_ARGUMENT_KEYS))
        return lark.text_without(self.openers, not_first=rf'/\{{\s*"({keys})"/') + "?"
