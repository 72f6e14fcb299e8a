"""Finds the places in a prompt up to which later prompts are likely to be the same."""

import bisect
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlxserve.core.errors import UserError
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.vocabulary import Vocabulary

# A character for private use, with which no real message begins.
_STAND_IN = {"role": "user", "content": "\ue000"}


def message_ends(
    conversation: Conversation,
    render: Callable[[Conversation], str],
    text: str,
    prompt: Sequence[int],
    vocabulary: Vocabulary,
    addition: str = "",
) -> tuple[int, ...]:
    """Return, in tokens, the end of the system messages and tools, and the end of the last message.

    `text` is the rendered conversation, and `prompt` its tokens. Nothing is tokenised again. `addition` is
    text of ours that later prompts will have in another place, so an end goes before it too.
    """
    systems = [*itertools.takewhile(lambda m: m["role"] in ("system", "developer"), conversation.messages)]
    opening = replace(conversation, messages=[*systems, _STAND_IN], continue_final_message=False)
    try:
        bare = render(replace(opening, add_generation_prompt=False))
        asked = render(opening)
    except UserError:
        return ()
    generation_prompt = asked.removeprefix(_shared_start(bare, asked))
    tail_tokens = _tokens_covering(generation_prompt, prompt[::-1], vocabulary)
    # The very same prompt may come again, and its last token is always read.
    ends = {len(prompt) - max(tail_tokens, 1)}
    if addition and (start := text.rfind(addition)) >= 0:
        # The token before it may have taken in the line breaks between them.
        ends.add(
            len(prompt) - _tokens_covering(text[len(text[:start].rstrip()) :], prompt[::-1], vocabulary) - 1
        )
    if systems or conversation.tools:
        # A tokenizer may compose characters, and an end that is too early is still of use.
        shared = unicodedata.normalize("NFC", _shared_start(bare, text))
        # The last of them may run into what follows.
        ends.add(_tokens_covering(shared, prompt, vocabulary) - 1)
    return tuple(sorted(end for end in ends if end > 0))


def _shared_start(one: str, other: str) -> str:
    lengths = range(1, len(one) + 1)
    return one[: bisect.bisect(lengths, False, key=lambda count: not other.startswith(one[:count]))]


def _tokens_covering(text: str, tokens: Sequence[int], vocabulary: Vocabulary) -> int:
    """Return how many of the first tokens it takes to be as long as the text."""
    size_bytes = len(text.encode())
    totals = itertools.accumulate((len(vocabulary.bytes_of(token)) for token in tokens), initial=0)
    return next((count for count, total in enumerate(totals) if total >= size_bytes), len(tokens))
