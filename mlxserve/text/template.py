"""Renders a conversation with a model's Jinja chat template."""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateSyntaxError

from mlxserve.core.errors import UserError
from mlxserve.text import fitting
from mlxserve.text.calls.format import CallFormat, as_json
from mlxserve.text.calls.harmony import Harmony
from mlxserve.text.fitting import Message as Message
from mlxserve.text.habits import Habits, find_habits
from mlxserve.text.reasoning import EFFORTS, Effort, nearest_effort
from mlxserve.text.tools import Tool
from mlxserve.text.variables import check_variables
from mlxserve.text.written import WrittenCalls

_QUOTED_ERROR_CHARS = 300
# gpt-oss knows three efforts, and its template passes on any word.
_HARMONY_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_STAND_IN = re.compile(r'\{"[0-9a-f]{32}": 0\}')


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        call_format: CallFormat,
        is_native: bool,
        written: WrittenCalls,
    ) -> None:
        """The template's own handling of tools is used only if the call format `is_native` to it."""
        self._written = written
        self._format = call_format
        self._is_native = is_native
        # Imported late because it takes a second. Without torch it would advise the user to install it.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source = source
        self._special_tokens = special_tokens
        self._render_jinja = render_jinja_template
        try:
            render_jinja_template(conversations=[], chat_template=source)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has a syntax error on line {error.lineno}: {error.message} "
                "Pass a corrected one with --chat-template FILE."
            ) from None

    @functools.cached_property
    def _habits(self) -> Habits:
        habits = find_habits(lambda messages, tools: self._render(Conversation(messages, tools=tools)))
        if self._is_native:
            return habits
        return replace(habits, shows_tools=False, shows_calls=False, shows_results=False)

    @functools.cached_property
    def _efforts(self) -> Sequence[Effort]:
        """The levels of `reasoning_effort` that the template takes, found by trying each."""
        if isinstance(self._format, Harmony):
            return _HARMONY_EFFORTS
        known = []
        for effort in EFFORTS:
            variables = {"enable_thinking": True, "reasoning_effort": effort}
            with contextlib.suppress(UserError):
                self._render(Conversation([{"role": "user", "content": "Hello"}], variables))
                known.append(effort)
        return known

    def render(self, conversation: Conversation) -> str:
        check_variables(conversation.variables, "chat_template_kwargs")
        spellings: dict[str, str] = {}
        messages = self._fit_tools(self._fit_roles(conversation.messages), conversation.tools, spellings)
        tools = conversation.tools if self._habits.shows_tools else ()
        messages, variables = self._fit_systems(messages), self._fit_effort(conversation.variables)
        text = self._render_any(replace(conversation, messages=messages, variables=variables, tools=tools))
        return _STAND_IN.sub(lambda match: spellings.get(match[0], match[0]), text)

    def _fit_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if (effort := variables.get("reasoning_effort")) not in EFFORTS:
            return variables
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        nearest = nearest_effort(effort, self._efforts)
        return others | {"reasoning_effort": nearest} if nearest else others

    def _fit_roles(self, messages: Sequence[Message]) -> Sequence[Message]:
        # Templates that know the developer role look for it at the top.
        start = 1 if "developer" in self.source else 0
        messages = [
            {**message, "role": "system"} if position >= start and message["role"] == "developer" else message
            for position, message in enumerate(messages)
        ]
        return messages if self._habits.keeps_late_systems else fitting.without_late_systems(messages)

    def _fit_tools(
        self, messages: Sequence[Message], tools: Sequence[Tool], spellings: dict[str, str]
    ) -> Sequence[Message]:
        habits = self._habits
        if tools and all(message["role"] != "user" for message in messages):
            # Mistral's templates list the tools beside a user's message.
            messages = fitting.with_user_first(messages)
        if tools and not habits.shows_tools:
            text = f"{fitting.tool_list(tools)}\n\n{fitting.how_to_call(self._format)}"
            messages = fitting.with_instructions(messages, text)
        if not habits.shows_calls:
            messages = [fitting.with_calls_as_text(m, self._format, self._written) for m in messages]
        elif not habits.shows_parallel_calls:
            messages = fitting.with_single_calls(messages)
        if not habits.shows_results:
            messages = fitting.with_results_as_text(messages)
        if isinstance(self._format, Harmony):
            messages = [fitting.with_thinking_field(message) for message in messages]
        return [
            {**m, "tool_calls": [self._as_written(call, spellings) for call in m["tool_calls"]]}
            if "tool_calls" in m
            else m
            for m in messages
        ]

    def _fit_systems(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._habits.shows_system:
            return fitting.without_system(messages, in_last_user=False)
        if not self._habits.shows_system_after_tools and messages[-1]["role"] != "user":
            return fitting.without_system(messages, in_last_user=True)
        return messages

    def _as_written(self, call: Message, spellings: dict[str, str]) -> Message:
        """The template gets a stand-in for JSON arguments, and `spellings` the text to put in its place."""
        if not (spelling := self._written.recall(call["id"], call["function"]["arguments"])):
            return call
        arguments: Mapping[str, Any] | None = spelling.values
        if self._habits.writes_json_arguments:
            arguments = {secrets.token_hex(16): 0}
            spellings[as_json(arguments)] = spelling.json_text
        return {**call, "function": {**call["function"], "arguments": arguments}} if arguments else call

    def _render_any(self, conversation: Conversation) -> str:
        try:
            return self._render_fitted(conversation)
        except UserError:
            for attempt in _concessions(conversation):
                with contextlib.suppress(UserError):
                    return self._render_fitted(attempt)
            raise

    def _render_fitted(self, conversation: Conversation) -> str:
        if self._habits.takes_thinking_parts:
            conversation = replace(
                conversation, messages=[*map(fitting.with_thinking_part, conversation.messages)]
            )
        return self._render(conversation)

    def _render(self, conversation: Conversation) -> str:
        try:
            rendered: Any = self._render_jinja(
                conversations=[[dict(message) for message in conversation.messages]],
                chat_template=self.source,
                tools=[tool.for_template() for tool in conversation.tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **{**self._special_tokens, **conversation.variables},
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error)[:_QUOTED_ERROR_CHARS]
            raise UserError(f"The model's chat template refuses these messages: {reason}") from None
        texts, _ = rendered
        return str(texts[0])


def _concessions(conversation: Conversation) -> Iterator[Conversation]:
    """What to try when a template refuses: each change alone, and then with all before it."""
    changes: list[Callable[[Conversation], Conversation]] = [
        lambda c: replace(c, messages=[fitting.with_short_ids(message) for message in c.messages]),
        lambda c: replace(c, messages=fitting.with_paired_results(c.messages)),
        lambda c: replace(c, messages=fitting.with_user_first(c.messages)),
        lambda c: replace(c, messages=fitting.alternating(c.messages)),
        lambda c: replace(c, tools=[fitting.without_defaults(tool) for tool in c.tools]),
    ]
    combined, tried = conversation, [conversation]
    for change in changes:
        combined = change(combined)
        for attempt in (change(conversation), combined):
            if attempt not in tried:
                tried.append(attempt)
                yield attempt
