"""`truncation: "auto"`, with which a conversation that overflows the context loses its beginning."""

import bisect
from dataclasses import replace

from mlxserve.server.errors import PromptTooLongError
from mlxserve.server.job import Job
from mlxserve.server.turn import Turn, turn_job, turn_tokens
from mlxserve.text.codec import TextCodec

# The part of the context that is freed for the reply, unless the request asks for a shorter one.
_REPLY_SHARE = 1 / 4


def truncated_job(turn: Turn, codec: TextCodec, max_model_len: int) -> Job:
    """Build the job of a turn, without as few of its first messages as will make it fit.

    The system prompt and the last message always stay, and a tool's result stays with its call.
    """
    try:
        return turn_job(turn, codec, max_model_len)
    except PromptTooLongError:
        messages = turn.conversation.messages
        head = messages[:1] if messages[0]["role"] == "system" else []
        starts = [
            i for i in range(len(head) + 1, len(messages)) if messages[i]["role"] in ("user", "assistant")
        ]
        if not starts:
            raise

    def starting_at(start: int) -> Turn:
        return replace(turn, conversation=replace(turn.conversation, messages=[*head, *messages[start:]]))

    reply_tokens = min(turn.max_tokens or max_model_len, max(int(max_model_len * _REPLY_SHARE), 1))

    def fits(start: int) -> bool:
        return len(turn_tokens(starting_at(start), codec)) + reply_tokens <= max_model_len

    # If none leaves that room, the shortest is taken, which may still fit.
    first_fitting = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return turn_job(starting_at(starts[first_fitting]), codec, max_model_len)
