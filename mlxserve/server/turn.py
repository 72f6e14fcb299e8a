"""Turns a conversation, from any API, into a job: renders its prompt and decides its reply's shape."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlxserve.core.request import Tile
from mlxserve.server.http.errors import ApiError
from mlxserve.server.images.reading import read_images
from mlxserve.server.job import Job, build_job, reply_limit_tokens
from mlxserve.server.parsing.options import MAX_MESSAGES, MAX_TOOLS, SamplingOptions
from mlxserve.server.parsing.prompts import (
    MAX_COUNTED_CHARS,
    all_tokens,
    check_countable,
    prompt_tokens,
    refuse_if_huge,
)
from mlxserve.text import cancellation
from mlxserve.text.calls.format import as_json
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import JsonOutput, OutputFormat, ReplyShape
from mlxserve.text.prompt import template_polyfills
from mlxserve.text.prompt.escaping import Prompt
from mlxserve.text.prompt.images import ImagePieces
from mlxserve.text.prompt.message_ends import message_ends
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.reasoning import Reasoning
from mlxserve.text.tools import TOOL_NAME, ToolChoice

# After a result, a small model wants to answer in prose. Barred from that, it would call the tool again.
_OUTPUT_REMINDER = "Give the final answer in JSON, unless you need another tool."


@dataclass(frozen=True)
class Turn:
    """A conversation and how it is to be answered. Every conversational API is translated to this."""

    conversation: Conversation
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning: Reasoning = field(default_factory=Reasoning)
    output: OutputFormat | None = None
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions.model_validate({}))
    max_tokens: int | None = None
    """Lowered to what the context leaves. None takes the model's default, or else all that is left."""
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest tokens."""
    add_special_tokens: bool = False


def turn_tokens(turn: Turn, codec: TextCodec) -> "array[int]":
    """Return the prompt's tokens, even if they overflow the context. Call this in a thread."""
    _check_counts(turn.conversation)
    salt = turn.sampling.cache_salt
    with cancellation.scratch():  # a history that is being shortened is counted many times
        turn, images = _with_images_read(turn, codec, MAX_COUNTED_CHARS)
        check_countable(len(_certain_text(turn.conversation)), "messages")
        rendered = _prompt(_conversation(turn, codec), codec)
        if not images:
            return all_tokens(codec, rendered, turn.add_special_tokens, "messages", salt)
        check_countable(len(rendered.text), "messages")
        return codec.encode_with_images(rendered, images, turn.add_special_tokens, salt)[0]


def turn_job(turn: Turn, codec: TextCodec, max_model_len: int) -> Job:
    """Return the turn's job, or raise ApiError or UserError. Call this in a thread."""
    _check_counts(turn.conversation)
    _check_tools(turn)
    salt = turn.sampling.cache_salt
    turn, images = _with_images_read(turn, codec, max_model_len)
    refuse_if_huge(codec, _certain_text(turn.conversation), max_model_len, "messages", salt)
    conversation = _conversation(turn, codec)
    rendered = _prompt(conversation, codec)
    tokens: Sequence[int] = ()
    tiles: tuple[Tile, ...] = ()
    if images:
        refuse_if_huge(codec, rendered.text, max_model_len, "messages", salt)
        tokens, tiles = codec.encode_with_images(rendered, images, turn.add_special_tokens, salt)
    prompt = prompt_tokens(
        codec,
        tokens or rendered,
        add_special_tokens=turn.add_special_tokens,
        max_model_len=max_model_len,
        param="messages",
        cache_salt=salt,
    )
    max_tokens = reply_limit_tokens(codec, turn.max_tokens, turn.sampling.min_tokens)
    room_tokens = min(max_tokens or max_model_len, max_model_len - len(prompt))
    budget_tokens = _reasoning(turn, codec).limit_tokens(codec.knows_effort)
    shape = ReplyShape(
        thinking=codec.thinking_after(conversation, rendered.text),
        tags=codec.thinking_tags,
        budget_tokens=budget_tokens if budget_tokens is not None and budget_tokens < room_tokens else None,
        output=turn.output,
        call_format=codec.call_format,
        tools=turn.conversation.tools,
        choice=turn.tool_choice,
    )
    if conversation.continue_final_message and codec.call_format.wraps_reply:
        # The message is already within its answer, where only text can follow.
        if turn.tool_choice.mode == "required":
            raise ApiError(
                "This model cannot call a tool in a message that it continues.", param="tool_choice"
            )
        shape = ReplyShape(output=turn.output)
    job = build_job(
        codec,
        turn.sampling,
        [prompt],
        max_model_len=max_model_len,
        max_tokens=turn.max_tokens,
        logprobs=turn.logprobs,
        shape=shape,
        tiles=tiles,
        message_ends=message_ends(
            conversation,
            lambda c: _prompt(c, codec).text,
            rendered.text,
            prompt,
            codec.vocabulary,
            _output_instructions(turn),
        ),
    )
    return job.with_messages(conversation.messages)


def _with_images_read(turn: Turn, codec: TextCodec, max_model_len: int) -> tuple[Turn, list[ImagePieces]]:
    conversation, images = read_images(turn.conversation, codec, turn.sampling.cache_salt, max_model_len)
    return replace(turn, conversation=conversation), images


def _check_counts(conversation: Conversation) -> None:
    for name, items, most in (
        ("messages", conversation.messages, MAX_MESSAGES),
        ("tools", conversation.tools, MAX_TOOLS),
    ):
        if len(items) > most:
            raise ApiError(f"There are {len(items):,} {name}. Send at most {most:,}.", param=name)


def _certain_text(conversation: Conversation) -> str:
    """Return the text that any template will show, so that its size can be judged before rendering.

    An assistant's text is left out, since templates may drop its thinking.
    """
    return "\n".join(
        message["content"] for message in conversation.messages if message["role"] != "assistant"
    )


def _check_tools(turn: Turn) -> None:
    offered = Counter(tool.name for tool in turn.conversation.tools)
    for name, count in offered.items():
        if not TOOL_NAME.fullmatch(name):
            message = f"Names of tools are 1 to 256 letters, digits, _, -, ., : or /. Rename {name[:128]!r}."
            raise ApiError(message, param="tools")
        if count > 1:
            raise ApiError(f"{count} tools are named {name!r}. Give each its own name.", param="tools")
    if turn.tool_choice.mode == "required" and not offered:
        raise ApiError("tool_choice asks for a call, but there are no tools. Add some.", param="tool_choice")
    if missing := [name for name in turn.tool_choice.names if name not in offered]:
        message = f"tool_choice names {missing[0][:128]!r}, which is not among the tools. Add it."
        raise ApiError(message, param="tool_choice")


def _reasoning(turn: Turn, codec: TextCodec) -> Reasoning:
    """Return how much to think. The template's own variable wins, and the server's default comes last."""
    variables = turn.conversation.variables
    if turn.reasoning.wanted is None and "thinking" not in variables:
        variables = {**codec.defaults.template_variables, **variables}
    enabled = variables.get("enable_thinking")
    return replace(turn.reasoning, enabled=enabled) if isinstance(enabled, bool) else turn.reasoning


def _conversation(turn: Turn, codec: TextCodec) -> Conversation:
    reasoning = _reasoning(turn, codec)
    conversation = turn.conversation
    # A model that sees tools tries to call one and, barred from that, writes nonsense. Once it has made
    # calls they stay, since the prefix cache has them.
    if turn.tool_choice.mode == "none" and not any("tool_calls" in m for m in conversation.messages):
        conversation = replace(conversation, tools=())
    messages, defaults = conversation.messages, codec.defaults
    if defaults.system_prompt and messages[0]["role"] not in template_polyfills.SYSTEM_ROLES:
        messages = template_polyfills.with_instructions(messages, defaults.system_prompt)
    if instructions := _output_instructions(turn):
        messages = template_polyfills.with_request_extended(messages, instructions, _OUTPUT_REMINDER)
    variables = {**defaults.template_variables, **reasoning.variables(), **conversation.variables}
    return replace(conversation, messages=messages, variables=variables)


def _output_instructions(turn: Turn) -> str:
    """Return the words that show the model its output schema. A grammar alone tells it nothing beforehand."""
    if not isinstance(turn.output, JsonOutput) or turn.output.schema in ({}, {"type": "object"}):
        return ""
    schema = as_json(turn.output.schema)
    if turn.conversation.tools and turn.tool_choice.mode != "none":
        return f"Call tools first if you need them. Give the final answer in JSON with this schema:\n{schema}"
    return f"Answer in JSON with this schema:\n{schema}"


def _prompt(conversation: Conversation, codec: TextCodec) -> Prompt:
    prompt = codec.prompt(conversation)
    unwanted = conversation.variables.get("enable_thinking") is False and conversation.add_generation_prompt
    if unwanted and (tags := codec.thinking_tags) and tags.is_opened_by(prompt.text):
        # Some templates open the block whatever they are told. Closing it here spares the reply a grammar.
        return replace(prompt, text=prompt.text + (tags.empty_end or tags.close))
    return prompt
