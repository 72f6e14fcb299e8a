"""Checks on the tokens that a client sends."""

from collections.abc import Iterable

from mlxserve.server.errors import ApiError, PromptTooLongError
from mlxserve.text.codec import TextCodec

# Tokenising takes about a hundred times a text's size in memory, so a huge one is judged by its start.
_SAMPLE_CHARS = 1 << 20


def check_token_ids(codec: TextCodec, tokens: Iterable[int], param: str) -> None:
    for token in tokens:
        if not 0 <= token < codec.vocab_size:
            message = f"{param} holds the token id {token}. This model's are 0 to {codec.vocab_size - 1}."
            raise ApiError(message, param=param)


def prompt_tokens(
    codec: TextCodec, prompt: str | list[int], *, add_special_tokens: bool, max_model_len: int, param: str
) -> tuple[int, ...]:
    """The tokens of a prompt that leaves room for a reply."""
    if isinstance(prompt, str):
        sample_chars = _SAMPLE_CHARS
        while sample_chars < len(prompt):
            if (count := len(codec.encode(prompt[:sample_chars], add_special_tokens))) > max_model_len:
                raise PromptTooLongError(f"over {count}", max_model_len, param)
            sample_chars *= 2
        prompt = codec.encode(prompt, add_special_tokens)
    else:
        check_token_ids(codec, prompt, param)
    if not prompt:
        raise ApiError("The prompt is empty. Send at least one token.", param=param)
    if len(prompt) >= max_model_len:
        raise PromptTooLongError(str(len(prompt)), max_model_len, param)
    return tuple(prompt)
