"""Parses a request to the Messages API, and translates it to a Turn."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from mlxserve.server.anthropic import blocks
from mlxserve.server.anthropic.context_edits import ClearThinking, ClearToolUses, ContextManagement
from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.content import refuse_new_media
from mlxserve.server.parsing.history import History, leave_out_tool
from mlxserve.server.parsing.options import MAX_MESSAGES, Integer, SingleReplyOptions, TokenLimit
from mlxserve.server.parsing.tools import forced_hosted_tool, refuse_if_only_hosted
from mlxserve.server.turn import Turn, turn_tokens
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation, Message
from mlxserve.text.reasoning import Reasoning
from mlxserve.text.tools import Tool, ToolChoice

# Claude Code begins its system prompt with this line. It varies, so nothing after it would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _ThinkingConfig(RequestFields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(default=None, ge=0)
    display: str = "summarized"


class _ToolChoiceField(RequestFields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def translated(self) -> ToolChoice:
        if self.type != "tool":
            mode = "required" if self.type == "any" else self.type
            return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)
        if not self.name:
            raise ApiError('A tool_choice of the type "tool" needs a name.', param="tool_choice.name")
        return ToolChoice("required", (self.name,), parallel=False)


class _OutputConfig(blocks.EffortConfig):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"task_budget": ()}


class CountRequest(SingleReplyOptions):
    """The fields that make a prompt, which are all that counting its tokens needs."""

    messages: list[blocks.InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[
        list[Annotated[blocks.TextBlock, by_type({"text": blocks.TextBlock})]], blocks.AS_BLOCKS
    ] = Field([], fail_fast=True)
    tools: list[blocks.AnyTool] = Field([], fail_fast=True)
    tool_choice: _ToolChoiceField = _ToolChoiceField()
    parallel_tool_calls: bool = True
    thinking: _ThinkingConfig = _ThinkingConfig(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    context_management: ContextManagement = ContextManagement()

    def edited_turn(self, codec: TextCodec, max_tokens: int | None = None) -> Turn:
        """Return the turn after the edits of `context_management` that go by a count of its tokens."""
        turn = self.turn(max_tokens)

        def turn_of(messages: Sequence[Message]) -> Turn:
            return replace(turn, conversation=replace(turn.conversation, messages=messages))

        messages = turn.conversation.messages
        for edit in self.context_management.edits:
            if isinstance(edit, ClearToolUses):
                messages = edit.applied(messages, lambda edited: len(turn_tokens(turn_of(edited), codec)))
        return turn_of(messages)

    def turn(self, max_tokens: int | None = None) -> Turn:
        messages = self._messages()
        is_prefill = messages[-1]["role"] == "assistant"
        if is_prefill and ("tool_calls" in messages[-1] or not messages[-1]["content"]):
            fault = "A last message of the assistant's is continued, so it needs text and no tool_use block."
            raise ApiError(f"{fault} Add a user's message, with any tool_result.", param="messages")
        conversation = Conversation(
            messages,
            self.chat_template_kwargs,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            tools=self._tools(),
        )
        return Turn(
            conversation,
            self._tool_choice(conversation.tools),
            self._reasoning(),
            output=self.output(),
            # Anthropic's SDKs make an input of half a call's JSON, so a call is sent only once it is whole.
            sampling=self.model_copy(update={"stream": False}),
            max_tokens=max_tokens,
        )

    def _messages(self) -> list[Message]:
        refuse_new_media([(message.author, message.content) for message in self.messages], "messages")
        history = History()
        history.say("system", "\n".join(filter(None, (_BILLING_LINE.sub("", b.text) for b in self.system))))
        last_user = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=-1)
        for position, message in enumerate(self.messages):
            if message.clear_at == "never" or position >= last_user:
                blocks.add_message(history, message)
        for edit in self.context_management.edits:
            if isinstance(edit, ClearThinking) and edit.keep.type != "all":
                history.forget_thinking(edit.keep.value)
        if not (messages := history.messages()):
            raise ApiError("The messages are all empty. Send some text.", param="messages")
        return messages

    def _reasoning(self) -> Reasoning:
        """Return how much to think, which is not at all unless the request asks.

        Chat's `reasoning_effort` asks for thinking, but Anthropic's `effort` does not.
        """
        if self.output_config.effort is None and "thinking" not in self.model_fields_set:
            enabled = self.requested_reasoning().wanted
        else:
            enabled = self.enable_thinking
        effort = self.reasoning_effort
        for message in self.messages:
            effort = message.output_config.effort or effort
        return Reasoning(bool(enabled), effort, self.budget_tokens if enabled else None)

    def _tool_choice(self, offered: Sequence[Tool]) -> ToolChoice:
        choice = self.tool_choice.translated()
        hosted = [tool for tool in self.tools if isinstance(tool, blocks.BuiltInTool)]
        own_names = {tool.name for tool in self.tools if isinstance(tool, blocks.ClientTool)}
        own_names.update(tool.name for tool in offered)
        refuse_if_only_hosted([tool.type for tool in hosted], choice, has_other_tools=bool(offered))
        if hosted and choice.names and (name := choice.names[0]) not in own_names:
            raise forced_hosted_tool(next((tool.type for tool in hosted if tool.name == name), name))
        return replace(choice, parallel=choice.parallel and self.parallel_tool_calls)

    def _tools(self) -> list[Tool]:
        """Return the tools to offer. A deferred tool is offered once the conversation has named it."""
        # Without the hosted search that was to find them, deferred tools could never be reached.
        can_defer = not any(isinstance(t, blocks.BuiltInTool) and "tool_search" in t.type for t in self.tools)
        tools, deferred = list(self.tools), set()
        if can_defer:
            deferred = {t.name for t in tools if isinstance(t, blocks.ClientTool) and t.defer_loading}
        for block in (block for message in self.messages for block in message.content):
            match block:
                case blocks.ToolResult():
                    deferred -= {b.tool_name for b in block.content if isinstance(b, blocks.ToolReference)}
                case blocks.ToolAddition(tool=blocks.NamedTool(name=name)):
                    deferred.discard(name)
                case blocks.ToolAddition(tool=blocks.DefinedTool(definition=definition)):
                    tools.append(definition)
                    if isinstance(definition, blocks.ClientTool):
                        deferred.discard(definition.name)
                case blocks.ToolRemoval(tool=blocks.NamedTool(name=name)):
                    deferred.add(name)
        offered = {}
        for tool in tools:
            if isinstance(tool, blocks.BuiltInTool):
                leave_out_tool(tool.type)
            elif tool.name not in deferred:
                offered[tool.name] = _translated(tool)
        return list(offered.values())


class MessageRequest(CountRequest):
    """The fields of a request for a Message."""

    max_tokens: TokenLimit = Field(ge=0)
    """0 only prefills the prompt, into the prefix cache."""


def _translated(tool: blocks.ClientTool) -> Tool:
    examples = [
        f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples
    ]
    return Tool(tool.name, "\n".join([tool.description, *examples]), tool.input_schema, tool.strict)
