"""The one request that every conversational API is translated to."""

from dataclasses import dataclass, field, replace

from mlxserve.server.job import Job, build_job
from mlxserve.server.options import SamplingOptions
from mlxserve.server.prompts import prompt_tokens
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar import OutputFormat
from mlxserve.text.reasoning import Reasoning
from mlxserve.text.template import Conversation
from mlxserve.text.tools import ToolChoice


@dataclass(frozen=True)
class Turn:
    conversation: Conversation
    """With its tools, each of which may be strict."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning: Reasoning = field(default_factory=Reasoning)
    output: OutputFormat | None = None
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions.model_validate({}))
    max_tokens: int | None = None
    """Lowered to what the context leaves, which is also the default."""
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest tokens."""
    add_special_tokens: bool = False


def turn_tokens(turn: Turn, codec: TextCodec) -> list[int]:
    """The prompt, however long. Call this in a thread."""
    return codec.encode(codec.render(_conversation(turn)), turn.add_special_tokens)


def turn_job(turn: Turn, codec: TextCodec, max_model_len: int) -> Job:
    """Raises ApiError or UserError for a turn that cannot be served. Call this in a thread."""
    conversation = _conversation(turn)
    text = codec.render(conversation)
    prompt = prompt_tokens(
        codec, text, add_special_tokens=turn.add_special_tokens, max_model_len=max_model_len, param="messages"
    )
    return build_job(
        codec,
        turn.sampling,
        [prompt],
        max_model_len=max_model_len,
        max_tokens=turn.max_tokens,
        logprobs=turn.logprobs,
        output=turn.output,
        thinking=codec.thinking_after(conversation, text),
    )


def _conversation(turn: Turn) -> Conversation:
    return replace(turn.conversation, variables={**turn.reasoning.variables(), **turn.conversation.variables})
