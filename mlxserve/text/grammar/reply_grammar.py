"""Builds the llguidance grammar of a whole reply: its thinking, then an answer or calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from mlxserve.core.errors import UserError
from mlxserve.text.calls.format import CallFormat
from mlxserve.text.grammar.enforceable import loosened, with_int64_bounds
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.grammar.schema import (
    ANSWER_SPACING,
    can_begin,
    grammar_fault,
    json_rule,
    schema_fault,
    size_fault,
)
from mlxserve.text.reasoning import Thinking
from mlxserve.text.thinking_tags import THINK, ThinkingTags
from mlxserve.text.tools import Tool, ToolChoice
from mlxserve.text.vocabulary import Vocabulary

_ANY_OBJECT = {"type": "object"}
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "dependentSchemas", "if", "oneOf", "unevaluatedProperties"}
_CHARS_PER_TOKEN = 4
_QUOTED_ERROR_CHARS = 300


@dataclass(frozen=True)
class JsonOutput:
    """An answer in JSON that matches a schema."""

    schema: Mapping[str, Any]
    strict: bool = False
    """A keyword that no grammar can hold is an error. Otherwise it is left unenforced."""


@dataclass(frozen=True)
class GrammarOutput:
    """A grammar in llama.cpp's GBNF, or in llguidance's dialect of Lark."""

    definition: str


@dataclass(frozen=True)
class RegexOutput:
    """An answer that matches a regular expression."""

    pattern: str


@dataclass(frozen=True)
class ChoiceOutput:
    """An answer that is one of these strings."""

    choices: tuple[str, ...]


OutputFormat = JsonOutput | GrammarOutput | RegexOutput | ChoiceOutput


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold, which decides both its grammar and how it is read."""

    thinking: Thinking = Thinking.OFF
    tags: ThinkingTags | None = None
    """The model's, even where `thinking` is off. None for a raw completion."""
    budget_tokens: int | None = None
    output: OutputFormat | None = None
    call_format: CallFormat | None = None
    tools: Sequence[Tool] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)

    @property
    def callable_tools(self) -> list[Tool]:
        names = self.choice.names
        return [t for t in self.tools if self.choice.mode != "none" and (not names or t.name in names)]

    @property
    def restricts_calls(self) -> bool:
        """Whether calls need a grammar. A mask costs time at every token, so a plain offer goes without."""
        return bool(self.tools) and (self.choice != ToolChoice() or any(tool.strict for tool in self.tools))


def reply_grammar(shape: ReplyShape, vocabulary: Vocabulary) -> str | None:
    """Return the reply's grammar, or None if it is free. Compiling takes a while: call this in a thread."""
    wrapper = shape.call_format if shape.call_format and shape.call_format.wraps_reply else None
    has_budget = shape.budget_tokens is not None and (wrapper or shape.thinking is not Thinking.OFF)
    if not (shape.output or shape.restricts_calls or has_budget):
        return None
    tags = shape.tags or THINK
    lark = Lark(vocabulary, None if shape.thinking is Thinking.OFF else tags.open, shape.output is not None)
    thinking = (
        wrapper.thinking_rule(lark, shape.budget_tokens) if wrapper else _thinking_rule(lark, shape, tags)
    )
    options = []
    call_format = shape.call_format if wrapper or shape.output or shape.restricts_calls else None
    # The format is checked even where a required call leaves no room for it.
    answer = _output_rule(lark, shape.output) if shape.output else None
    if shape.choice.mode != "required":
        answer = answer or (call_format.text_rule(lark) if call_format else lark.anything())
        options.append(call_format.answer_rule(lark, answer) if call_format else answer)
    if call_format and (tools := [_as_enforced(tool, shape.choice) for tool in shape.callable_tools]):
        with_text = shape.choice.mode == "auto" and not shape.output
        options.append(call_format.reply_rule(lark, tools, shape.choice.parallel, with_text))
    user_text = repr((shape.output, [tool.parameters for tool in shape.callable_tools]))
    grammar = lark.grammar(f"{thinking} {lark.either(options)}", user_text)
    if fault := grammar_fault(grammar):
        raise UserError(
            f"The tools and the output format cannot be enforced: {fault}. Use fewer or simpler ones."
        )
    return grammar


def _as_enforced(tool: Tool, choice: ToolChoice) -> Tool:
    """Return the tool with the schema that the grammar is to hold its arguments to."""
    schema = {**tool.parameters, **_ANY_OBJECT}
    if tool.strict:
        schema = with_int64_bounds(schema)
        if fault := schema_fault(schema):
            raise UserError(
                f"The schema of the tool {tool.name!r} cannot be enforced: {fault}. "
                "Change or remove that part, or turn strict off."
            )
        return replace(tool, parameters=schema)
    # A model that is forced to call needs guidance. One that chose to may order its arguments as it likes.
    if choice.mode == "required":
        closed = "properties" in schema and not schema.keys() & _ADDS_PROPERTIES
        lenient = loosened({"additionalProperties": not closed, **schema})
        if not schema_fault(lenient):
            return replace(tool, parameters=lenient)
    return replace(tool, parameters=_ANY_OBJECT)


def _output_rule(lark: Lark, output: OutputFormat) -> str:
    match output:
        case JsonOutput(schema, strict):
            schema = with_int64_bounds(schema)
            if (fault := schema_fault(schema)) and not strict:
                fault = schema_fault(schema := loosened(schema))
            if fault:
                remedy = "Change or remove that part" + (", or turn strict off" if strict else "")
                raise UserError(f"The JSON schema cannot be enforced: {fault}. {remedy}.")
            return lark.rule(json_rule(schema, ANSWER_SPACING))
        case GrammarOutput(definition):
            return lark.rule(f"%lark {{\n{_as_lark(definition)}\n}}")
        case RegexOutput(pattern):
            if fault := size_fault(len(pattern)):
                raise UserError(f"The regex cannot be enforced: {fault}. Shorten it.")
            regex = f"/{regex_to_lark(pattern, 'd') or '(?:)'}/"
            fault = grammar_fault(f"start: {regex}")
            if fault or not can_begin(f'start: {regex} "."'):
                reason = fault or "no text matches it"
                raise UserError(f"The regex cannot be enforced: {reason}. Change or remove that part.")
            return lark.terminal(regex)
        case ChoiceOutput(choices):
            if fault := size_fault(sum(map(len, choices)) + len(choices)):
                raise UserError(f"The list of choices cannot be enforced: {fault}. Shorten it.")
            return lark.terminal(" | ".join(map(json.dumps, choices)))


def _as_lark(definition: str) -> str:
    """Return a client's grammar in llguidance's dialect, or raise UserError."""
    fault = size_fault(len(definition))
    if not fault and not is_lark_syntax(definition):
        try:
            definition = gbnf_to_lark(definition)
        except Exception as error:  # the converter raises plain Exceptions
            fault = f"it is not valid GBNF ({str(error)[:_QUOTED_ERROR_CHARS]})"
        else:
            # llguidance's lexer is greedy, so that `[a-z]+ "x"` never ends. One terminal has no such trap,
            # and any grammar without recursion can be one.
            whole = re.sub(r"(?m)^start:", "start: WHOLE_REPLY\nWHOLE_REPLY:", definition, count=1)
            definition = definition if grammar_fault(whole) else whole
    fault = fault or grammar_fault(definition) or (None if can_begin(definition) else "no text matches it")
    if fault:
        raise UserError(f"The grammar cannot be enforced: {fault}. Change or remove that part.")
    return definition


def _thinking_rule(lark: Lark, shape: ReplyShape, tags: ThinkingTags) -> str:
    if shape.thinking is Thinking.OFF:
        return ""
    opening = lark.literal(f"{tags.open}{tags.label}\n" if tags.label else tags.open)
    budget, closing = shape.budget_tokens, lark.token(tags.close)
    if closing and lark.token(tags.open):
        # A closing tag spelled in pieces would end the thinking for the reader, but not for the grammar.
        barred = [tags.close]
        if shape.call_format and shape.tools:
            # A model that is about to call must close its thinking first, or its call would go unchecked.
            barred += filter(lark.token, shape.call_format.openers)
        text = lark.terminal(f"ANY & ~(ANY ({' | '.join(map(json.dumps, barred))}) ANY)")
        thought = closing if budget == 0 else f"{lark.limited(text, budget)} {closing}"
        # A model that is only assumed to be thinking may still write the opening tag itself.
        rest_of_block = f"{opening}? {thought}"
    else:
        # llguidance can count tokens only in text that no letters need to end.
        text = "ANY" if budget is None else f"/(?s:.{{0,{budget * _CHARS_PER_TOKEN}}})/"
        rest_of_block = thought = lark.rule(f'{text} "{tags.close}"', "lazy")
    gap = r"/\n{1,2}/?"
    return (
        f"({opening} {thought} {gap})?" if shape.thinking is Thinking.OPTIONAL else f"{rest_of_block} {gap}"
    )
