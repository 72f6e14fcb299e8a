"""Finds the tokens with which a chat template ends the model's turn.

A conversion may name only the end of a document as its end token, which no chat reaches.
"""

import re
from datetime import datetime

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

# These are known by name, since a plain answer does not show the token that ends a turn with a tool call.
_CLOSERS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),  # Qwen and Llama 3
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
)
# GLM closes no turn, and writes the next role's marker instead.
_NEXT_ROLES = ("<|user|>", "<|observation|>")
_ANSWER = "It is half past four."
# transformers' own tag, which marks text for training and writes nothing.
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")


def turn_ends(template: str | None, tokenizer: Tokenizer, variables: dict[str, str]) -> set[int]:
    """Returns the known markers that the template holds, or else the special token after an answer."""
    if not template:
        return set()
    added = tokenizer.get_added_tokens_decoder()
    written = {token.content: index for index, token in added.items() if token.content in template}
    ends = [written[closer] for closer in _CLOSERS if closer in written]
    if not ends:
        following = tokenizer.encode(_after_an_answer(template, variables), add_special_tokens=False).ids
        ends = [token for token in following if token in added and added[token].special][:1]
    return {*ends, *(written[role] for role in _NEXT_ROLES if role in written)}


def _after_an_answer(template: str, variables: dict[str, str]) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    messages = [{"role": "user", "content": "What time is it?"}, {"role": "assistant", "content": _ANSWER}]
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    for conversation in (messages, as_parts):
        try:
            rendered = environment.from_string(_GENERATION_TAG.sub("", template)).render(
                variables, messages=conversation, strftime_now=datetime.now().strftime
            )
        except Exception:  # a template may fail in any way, and is reported when a chat uses it
            continue
        if _ANSWER in rendered:
            return rendered.rpartition(_ANSWER)[2]
    return ""
