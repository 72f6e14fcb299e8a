"""Renders a conversation with a model's Jinja chat template."""

import contextlib
import functools
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateSyntaxError

from mlxserve.core.errors import UserError
from mlxserve.text import cancellation
from mlxserve.text.calls.format import CallFormat, as_json
from mlxserve.text.prompt import template_polyfills
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.prompt.escaping import Prompt, unescaped
from mlxserve.text.prompt.images import rendered_with_images
from mlxserve.text.prompt.pairing import with_results_in_order
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.prompt.reserved import ReservedTokens
from mlxserve.text.prompt.sandbox import SandboxedTemplate, limited
from mlxserve.text.prompt.template_caps import TemplateCaps, probe_caps
from mlxserve.text.prompt.template_polyfills import Message as Message
from mlxserve.text.prompt.variables import check_variables
from mlxserve.text.reasoning import EFFORTS, Effort, nearest_effort
from mlxserve.text.tools import Tool

_QUOTED_ERROR_CHARS = 300
_ARGUMENTS_STAND_IN = re.compile(r'\{"[0-9a-f]{32}": 0\}')
_TEXT_STAND_IN = re.compile(r"(#[0-9a-f]{32}#)")


@dataclass(frozen=True)
class Conversation:
    """All that a chat template renders into a prompt."""

    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()
    image_placeholder: str = ""
    """What the template writes for an image. This is set if the messages hold stand-ins for any."""


class ChatTemplate:
    """Renders conversations with one template, and makes up for what that template cannot show."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        call_format: CallFormat,
        is_native: bool,
        call_cache: ByteCache,
        reserved: ReservedTokens,
    ) -> None:
        """The template's own handling of tools is used only if the call format `is_native` to it."""
        self._call_cache = call_cache
        self._reserved = reserved
        self._format = call_format
        self._is_native = is_native
        self.source = source
        self._special_tokens = special_tokens
        try:
            self._template = SandboxedTemplate(source)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has a syntax error on line {error.lineno}: {error.message} "
                "Pass a corrected one with --chat-template FILE."
            ) from None

    @property
    def _written(self) -> CallTextCache:
        """The calls that the model wrote for the key whose request this thread renders."""
        work = cancellation.current_work.get()
        return CallTextCache(self._call_cache, (work and work.cache_scope) or "")

    @functools.cached_property
    def _caps(self) -> TemplateCaps:
        caps = probe_caps(
            lambda messages, tools: self._probe(Conversation(messages, tools=tools)), self._format.openers
        )
        if self._is_native:
            return caps
        return replace(caps, shows_tools=False, shows_calls=False, shows_results=False)

    @functools.cached_property
    def _efforts(self) -> Sequence[Effort]:
        """The levels of `reasoning_effort` that the template takes, found by trying each."""
        if self._format.efforts:
            return self._format.efforts
        known = []
        for effort in EFFORTS:
            variables = {"enable_thinking": True, "reasoning_effort": effort}
            with contextlib.suppress(UserError):
                self._probe(Conversation([{"role": "user", "content": "Hello"}], variables))
                known.append(effort)
        return known

    def render(self, conversation: Conversation) -> Prompt:
        check_variables(conversation.variables, "chat_template_kwargs")
        with limited(), cancellation.scratch():
            prompt = self._render_with_fallback(self._escaped(conversation))
        cancellation.reserve(sys.getsizeof(prompt.text) + sys.getsizeof(prompt.marked))
        return prompt

    def _render_with_fallback(self, conversation: Conversation) -> Prompt:
        try:
            return self._render_escaped(conversation, self._caps)
        except UserError:
            # A template that takes no arrangement of these calls and results may still take them as text.
            with contextlib.suppress(UserError):
                if any(m["role"] == "tool" or "tool_calls" in m for m in conversation.messages):
                    caps = replace(self._caps, shows_calls=False, shows_results=False)
                    return self._render_escaped(conversation, caps)
            raise

    def _escaped(self, conversation: Conversation) -> Conversation:
        escape = self._reserved.escaper.value
        return replace(
            conversation,
            messages=self._reserved.escaped(conversation.messages),
            variables={name: escape(value) for name, value in conversation.variables.items()},
            tools=[Tool(*escape([t.name, t.description, t.parameters])) for t in conversation.tools],
        )

    def _render_escaped(self, conversation: Conversation, caps: TemplateCaps) -> Prompt:
        spellings: dict[str, str] = {}
        messages: Sequence[Message] = with_results_in_order(
            conversation.messages, caps.shows_lone_results or not caps.shows_results
        )
        messages = self._fit_tools(self._fit_roles(messages), conversation.tools, caps, spellings)
        tools = conversation.tools if caps.shows_tools else ()
        messages, variables = self._fit_systems(messages), self._fit_effort(conversation.variables)
        text = self._render_any(replace(conversation, messages=messages, variables=variables, tools=tools))
        return Prompt.from_escaped(
            _ARGUMENTS_STAND_IN.sub(lambda match: spellings.get(match[0], match[0]), text)
        )

    def _fit_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if (effort := variables.get("reasoning_effort")) not in EFFORTS:
            return variables
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        nearest = nearest_effort(effort, self._efforts)
        return others | {"reasoning_effort": nearest} if nearest else others

    def _fit_roles(self, messages: Sequence[Message]) -> Sequence[Message]:
        # Templates that know the developer role look for it at the top.
        start = 1 if "developer" in self.source and self._caps.shows_developer else 0
        messages = [
            {**message, "role": "system"} if position >= start and message["role"] == "developer" else message
            for position, message in enumerate(messages)
        ]
        return (
            messages if self._caps.keeps_late_systems else template_polyfills.without_late_systems(messages)
        )

    def _fit_tools(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        caps: TemplateCaps,
        spellings: dict[str, str],
    ) -> Sequence[Message]:
        if tools and all(message["role"] != "user" for message in messages):
            # Mistral's templates list the tools beside a user's message.
            messages = template_polyfills.with_user_first(messages)
        if tools and not caps.shows_tools:
            text = f"{template_polyfills.tool_list(tools)}\n\n{template_polyfills.how_to_call(self._format)}"
            messages = template_polyfills.with_instructions(messages, text)
        if not caps.shows_calls:
            messages = [
                template_polyfills.with_calls_as_text(m, self._format, self._whole_answer(m))
                for m in messages
            ]
        elif not caps.shows_parallel_calls:
            messages = template_polyfills.with_single_calls(messages)
        if not caps.shows_results:
            messages = template_polyfills.with_results_as_text(messages)
        return [
            {**m, "tool_calls": [self._as_written(call, spellings) for call in m["tool_calls"]]}
            if "tool_calls" in m
            else m
            for m in map(self._format.for_template, messages)
        ]

    def _fit_systems(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._caps.shows_system:
            return template_polyfills.without_system(messages, in_last_user=False)
        if not self._caps.shows_lone_system and messages[-1]["role"] in template_polyfills.SYSTEM_ROLES:
            messages = template_polyfills.with_user_first(messages)
        if not self._caps.shows_system_after_tools and messages[-1]["role"] != "user":
            return template_polyfills.without_system(messages, in_last_user=True)
        return messages

    def _whole_answer(self, message: Message) -> str | None:
        """Return all that the model wrote for a message with calls, if that is remembered."""
        if not (calls := unescaped(message.get("tool_calls"))):
            return None
        # In the whole text, a tag within an argument could not be told from those around the call.
        arguments = as_json(calls)
        if self._reserved.escaped_answer(arguments) != self._reserved.escaper.text(arguments):
            return None
        text = self._written.recall_answer(calls, unescaped(message["content"]))
        return None if text is None else self._reserved.escaped_answer(text)

    def _as_written(self, call: Message, spellings: dict[str, str]) -> Message:
        """Return the call with its arguments as the model spelled them, if that is remembered.

        The template gets a stand-in for JSON arguments, and `spellings` the text to put in its place.
        """
        if call["id"] not in self._written or not (
            spelling := self._written.recall(call["id"], unescaped(call["function"]["arguments"]))
        ):
            return call
        escape = self._reserved.escaper.value
        if self._caps.writes_json_arguments:
            arguments = {secrets.token_hex(16): 0}
            spellings[as_json(arguments)] = escape(spelling.json_text)
        else:
            arguments = escape(spelling.values)
        return {**call, "function": {**call["function"], "arguments": arguments}} if arguments else call

    def _render_any(self, conversation: Conversation) -> str:
        try:
            return self._render_fitted(conversation)
        except UserError:
            for attempt in _fallbacks(conversation):
                with contextlib.suppress(UserError):
                    return self._render_fitted(attempt)
            raise

    def _render_fitted(self, conversation: Conversation) -> str:
        """Render after the changes that must come last, since joining messages could undo them."""
        caps, messages = self._caps, self._fit_systems(conversation.messages)
        set_aside: dict[str, str] = {}
        if not caps.shows_text_with_calls:
            # Where no tag opens a call, text before it in the same message would make it no call.
            if caps.opens_calls_with_a_tag:
                messages = [_with_text_set_aside(message, set_aside) for message in messages]
            else:
                messages = template_polyfills.with_text_before_calls(messages)
        if caps.takes_thinking_parts:
            messages = [*map(template_polyfills.with_thinking_part, messages)]

        def render(messages: Sequence[Message]) -> str:
            messages = [template_polyfills.with_parts(message, caps.roles_in_parts) for message in messages]
            return self._render(replace(conversation, messages=messages))

        text = None
        if placeholder := conversation.image_placeholder:
            with contextlib.suppress(UserError):
                text = rendered_with_images(messages, render, placeholder)
        text = text or render(messages)
        return _with_text_put_back(text, set_aside, self._format.openers) if set_aside else text

    def _render(self, conversation: Conversation) -> str:
        variables = {
            **self._special_tokens,
            **conversation.variables,
            "tools": [tool.for_template() for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            with cancellation.scratch():
                return self._template.render(
                    conversation.messages, variables, conversation.continue_final_message
                )
        except Exception as error:  # a template is a program, and may raise anything
            reason = unescaped(str(error))[:_QUOTED_ERROR_CHARS]
            raise UserError(f"The model's chat template refuses these messages: {reason}") from None

    def _probe(self, conversation: Conversation) -> str:
        """Render on behalf of all requests, so that one request's pause cannot hold up the others."""
        work = cancellation.current_work.set(None)
        try:
            return self._render(conversation)
        finally:
            cancellation.current_work.reset(work)


def _with_text_set_aside(message: Message, texts: dict[str, str]) -> Message:
    """Move text beside calls, which Mistral's templates drop, to a stand-in in the first call's name."""
    if not message.get("tool_calls") or not message["content"]:
        return message
    stand_in = f"#{secrets.token_hex(16)}#"
    texts[stand_in] = message["content"]
    first, *others = message["tool_calls"]
    first = {**first, "function": {**first["function"], "name": stand_in + first["function"]["name"]}}
    return {**message, "content": "", "tool_calls": [first, *others]}


def _with_text_put_back(prompt: str, texts: Mapping[str, str], openers: Sequence[str]) -> str:
    """Put each text where the model wrote it, before the tag that opens its calls."""
    pieces, waiting = _TEXT_STAND_IN.split(prompt), dict(texts)
    for position, piece in enumerate(pieces):
        if piece in texts:
            before = pieces[position - 1]
            start = max(0, *map(before.rfind, openers))
            pieces[position - 1], pieces[position] = (
                before[:start] + waiting.pop(piece, "") + before[start:],
                "",
            )
    return "".join(pieces)


def _fallbacks(conversation: Conversation) -> Iterator[Conversation]:
    """Yield what to try when a template refuses: each change alone, and then with all before it."""
    changes: list[Callable[[Conversation], Conversation]] = [
        lambda c: replace(c, messages=[template_polyfills.with_short_ids(message) for message in c.messages]),
        lambda c: replace(c, messages=template_polyfills.with_paired_results(c.messages)),
        lambda c: replace(c, messages=template_polyfills.with_user_first(c.messages)),
        lambda c: (
            c
            if c.continue_final_message
            else replace(c, messages=template_polyfills.without_empty_answers(c.messages))
        ),
        lambda c: replace(c, messages=template_polyfills.alternating(c.messages)),
        lambda c: replace(c, tools=[template_polyfills.without_defaults(tool) for tool in c.tools]),
    ]
    combined, tried = conversation, [conversation]
    for change in changes:
        combined = change(combined)
        for attempt in (change(conversation), combined):
            if attempt not in tried:
                tried.append(attempt)
                yield attempt
