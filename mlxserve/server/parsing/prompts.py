"""Tokenises a client's prompt, and checks that it is valid and fits the context."""

from array import array
from collections.abc import Iterable, Sequence
from typing import TypeVar

from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.parsing.options import SamplingOptions
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.escaping import Prompt

MAX_COUNTED_CHARS = 1 << 22
# A huge text is first counted in slices, since it may have no place where it can be cut exactly.
_PIECE_CHARS = 1 << 16
_PLAIN_PIECES = 4
_USUAL_TOKEN_CHARS = 5
# The most that a cut adds, by splitting a word or a special token.
_CUT_TOKENS = 16

_OptionsT = TypeVar("_OptionsT", bound=SamplingOptions)


def check_token_ids(codec: TextCodec, tokens: Iterable[int], param: str) -> None:
    for token in tokens:
        if not 0 <= token < codec.vocab_size:
            message = f"{param} holds the token id {token}. This model's are 0 to {codec.vocab_size - 1}."
            raise ApiError(message, param=param)


def all_tokens(
    codec: TextCodec, text: str | Prompt, add_special_tokens: bool, param: str, cache_salt: str | None = None
) -> "array[int]":
    """Return the tokens of a text that need not fit the context."""
    check_countable(len(text if isinstance(text, str) else text.text), param)
    return codec.encode_packed(text, add_special_tokens, cache_salt)


def check_countable(size_chars: int, param: str) -> None:
    if size_chars > MAX_COUNTED_CHARS:
        message = f"The text has {size_chars:,} characters. Send at most {MAX_COUNTED_CHARS:,} at once."
        raise ApiError(message, param=param, code="request_too_large", status=413)


def refuse_if_huge(
    codec: TextCodec, text: str, max_model_len: int, param: str, cache_salt: str | None = None
) -> None:
    """Raise PromptTooLongError for a text far beyond the context, without tokenising all of it.

    A text that may well fit is not looked at.
    """
    if len(text) <= max(_PLAIN_PIECES * _PIECE_CHARS, _USUAL_TOKEN_CHARS * max_model_len):
        return
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        with cancellation.scratch():
            count += (
                len(codec.encode_packed(text[start : start + _PIECE_CHARS], False, cache_salt)) - _CUT_TOKENS
            )
        if count > max_model_len:
            raise PromptTooLongError(f"over {count}", max_model_len, param)


def fill_prompt(
    codec: TextCodec,
    options: _OptionsT,
    prefix: str,
    suffix: str,
    max_model_len: int,
    files: Sequence[tuple[str, str]] = (),
) -> tuple["array[int]", _OptionsT]:
    """Return the prompt for the text between these two, and the options with the tokens that end it."""
    if codec.infill is None:
        message = (
            "This model has no tokens for filling in the middle, so it cannot take a suffix. "
            "Use a code model, such as Qwen2.5-Coder."
        )
        raise ApiError(message, param="suffix", code="unsupported_parameter")
    texts = (prefix, suffix, *(text for _, text in files))
    refuse_if_huge(codec, "".join(texts), max_model_len, "prompt", options.cache_salt)
    tokens = codec.infill.tokens(prefix, suffix, files, options.cache_salt)
    if len(tokens) >= max_model_len:
        raise PromptTooLongError(str(len(tokens)), max_model_len, "prompt")
    ends = [*options.stop_token_ids, *(() if options.ignore_eos else codec.infill.end_tokens)]
    return tokens, options.model_copy(update={"stop_token_ids": ends})


def prompt_tokens(
    codec: TextCodec,
    prompt: str | Prompt | Sequence[int],
    *,
    add_special_tokens: bool,
    max_model_len: int,
    param: str,
    cache_salt: str | None = None,
) -> "array[int]":
    """Return the tokens of a prompt that leaves room for a reply."""
    if isinstance(prompt, str | Prompt):
        refuse_if_huge(
            codec, prompt if isinstance(prompt, str) else prompt.text, max_model_len, param, cache_salt
        )
        prompt = codec.encode_packed(prompt, add_special_tokens, cache_salt)
    else:
        check_token_ids(codec, prompt[:max_model_len], param)
    if not prompt:
        raise ApiError("The prompt is empty. Send at least one token.", param=param)
    if len(prompt) >= max_model_len:
        raise PromptTooLongError(str(len(prompt)), max_model_len, param)
    return array("I", prompt)
