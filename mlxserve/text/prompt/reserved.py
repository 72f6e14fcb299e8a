"""Finds the tokens that only a chat template may write, and keeps a message's text from becoming them."""

import bisect
import functools
import re
import sys
from array import array
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.text import cancellation
from mlxserve.text.calls.format import CallFormat
from mlxserve.text.prompt.escaping import MARK, Escaper, Prompt
from mlxserve.text.prompt.pieces import ByteCache, PieceEncoder
from mlxserve.text.prompt.template_polyfills import RESULT_TAGS, SYSTEM_ROLES, Message
from mlxserve.text.thinking_tags import THINK, ThinkingTags

_TAG = re.compile(r"<.+>|\[.+\]")
# Some templates put these together from a message's role, so their source does not hold them.
_ROLE_TAGS = tuple(f"<|{role}|>" for role in (*SYSTEM_ROLES, "user", "assistant", "tool"))
# Gemma 4's makers tell users to turn thinking on with this token, in the system prompt.
_THINKING_SWITCH = "<|think|>"
_OPENING_QUOTE = re.compile(r"""(?<![^\s(\[])[`'"]\Z""")


class ReservedTokens:
    """A tokenizer's special tokens, and the other added tokens that the template writes as tags.

    The flag alone would not do: Qwen's `</tool_response>` and DeepSeek's turn markers are not special.
    """

    def __init__(
        self,
        assets: TextAssets,
        source: str,
        call_format: CallFormat,
        thinking: ThinkingTags | None,
        cache: ByteCache,
    ) -> None:
        self._tokenizer = assets.tokenizer
        self._cache = cache
        self.encoder = PieceEncoder(assets.tokenizer, cache)
        """For a text in which every reserved token counts."""
        self._added: dict[int, AddedToken] = assets.tokenizer.get_added_tokens_decoder()
        self._unknown = getattr(assets.tokenizer.model, "unk_token", None)
        self._openers = call_format.openers
        self._thinking = thinking = thinking or THINK
        call_tags = call_format.call_tags
        known = {*call_tags, thinking.open, thinking.close, *RESULT_TAGS, *_ROLE_TAGS}
        known.update(assets.special_tokens.values(), call_format.special_tags)
        self._tokens = {
            token: entry.content
            for token, entry in self._added.items()
            if entry.special
            or token in assets.stop_token_ids
            or entry.content in known
            or (entry.content in source and _TAG.fullmatch(entry.content))
        }
        self.escaper = Escaper(set(self._tokens.values()), source)
        special = {entry.content for entry in self._added.values() if entry.special}
        special.update(call_format.special_tags)
        # The tags of the model's own replies. Outside those replies they begin and end nothing.
        self._call_tags = set(call_tags)
        reply_tags = {*self._call_tags, thinking.open, thinking.close}
        self._user_tags = reply_tags - special
        self._system_tags = {*reply_tags, _THINKING_SWITCH}
        self._can_normalise_to_tokens = assets.tokenizer.normalizer is not None and any(
            self._added[token].normalized for token in self._tokens
        )

    def escaped(self, messages: Sequence[Message]) -> list[Message]:
        """Escape all text in the messages, but for the tags that their authors have a use for.

        An assistant keeps the tags of its calls and of thinking at its start. A system message keeps those of
        calls and thinking, to show the model its format, and a user those of them that are not special
        tokens. A tool's result keeps none, since it may come from anyone.
        """
        result: list[Message] = []
        awaits_results, is_leading = False, True
        for message in messages:
            cancellation.check()
            role, content = message["role"], message["content"]
            is_leading = is_leading and role in SYSTEM_ROLES
            fields = {k: v if k in ("role", "content") else self.escaper.value(v) for k, v in message.items()}
            if role == "assistant":
                reasoning = message.get("reasoning_content")
                fields["content"] = (
                    self.escaped_answer(content) if reasoning else self._with_thinking(content)
                )
                if reasoning:
                    fields["reasoning_content"] = self.escaper.text(reasoning, self._call_tags)
                # A client that reads calls from the text itself sends their results as the user's text.
                awaits_results = "tool_calls" not in message and any(tag in content for tag in self._openers)
            elif role == "user":
                kept = self._user_tags.union(RESULT_TAGS if awaits_results else ())
                fields["content"] = self.escaper.text(content, kept)
            elif role == "tool":
                fields["content"] = self.escaper.text(content)
            else:
                # A later system message may be joined to a result, where these tags would begin another.
                kept = self._system_tags.union(RESULT_TAGS if is_leading else ())
                fields["content"] = self.escaper.text(content, kept)
            result.append(fields)
        return result

    def escaped_answer(self, text: str) -> str:
        """Escape what the model wrote after its thinking, which may hold calls."""
        return self.escaper.text(text, self._call_tags)

    def _with_thinking(self, content: str) -> str:
        """Keep the tags of thinking that begins a message. At a later one, templates would cut the text."""
        tags = self._thinking
        thought, close, answer = content.partition(tags.close)
        space, opening, rest = thought.partition(tags.open)
        if opening and not space.strip():
            return space + opening + self.escaped_answer(rest) + close + self.escaped_answer(answer)
        # Where the template opens the block, a reply has only the closing tag.
        if close and not opening and not _is_mention(thought, answer):
            return self.escaped_answer(thought) + close + self.escaped_answer(answer)
        return self.escaped_answer(content)

    def encode(self, prompt: Prompt, add_special_tokens: bool, cache_salt: str | None) -> "array[int]":
        """Tokenise a prompt, in which a reserved token that holds a marked character is ordinary text."""

        def is_genuine(match: re.Match[str]) -> bool:
            return bisect.bisect_left(prompt.marked, match.start()) == bisect.bisect_left(
                prompt.marked, match.end()
            )

        pattern = self.escaper.pattern
        if not prompt.marked or all(map(is_genuine, pattern.finditer(prompt.text))):
            tokens = self.encoder.encode(prompt.text, add_special_tokens, cache_salt)
            if not self._was_forged_by_normalising(prompt.text, tokens, add_special_tokens):
                return tokens
        cancellation.reserve(2 * sys.getsizeof(prompt.text))
        text = pattern.sub(lambda match: MARK + match[0] if is_genuine(match) else match[0], prompt.text)
        return self._renamed.encode(text, add_special_tokens, cache_salt)

    def _was_forged_by_normalising(self, text: str, tokens: Sequence[int], is_wrapped: bool) -> bool:
        """Return whether normalising made a reserved token, as NFKC does of a full-width look-alike."""
        if not self._can_normalise_to_tokens:
            return False
        wrapping = self.encoder.encode("", is_wrapped)
        count = sum(map(self._tokens.__contains__, tokens)) - sum(map(self._tokens.__contains__, wrapping))
        return count > len(self.escaper.pattern.findall(text))

    def _as_text(self, token: int) -> list[int]:
        """Return a reserved token spelled out, for a vocabulary that holds it as an ordinary piece too."""
        if (content := self._tokens[token]) == self._unknown:
            return [token]
        return [piece.id for character in content for piece in self._tokenizer.model.tokenize(character)]

    @functools.cached_property
    def _renamed(self) -> PieceEncoder:
        """An encoder that knows a reserved token only behind a mark.

        With it the text around a token splits as it always does. It shares the vocabulary, and so takes next
        to no memory.
        """
        tokenizer = Tokenizer(self._tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(tokenizer, stage, getattr(self._tokenizer, stage))
        renamed = {
            token: AddedToken(
                MARK + entry.content, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False
            )
            if token in self._tokens
            else entry
            for token, entry in self._added.items()
        }
        tokenizer.add_tokens(list(renamed.values()))
        # No method is kept, since a cycle of references would keep the tokenizer after its model is unloaded.
        real: dict[Any, list[int]] = {token: self._as_text(token) for token in self._tokens}
        real |= {tokenizer.token_to_id(entry.content): [token] for token, entry in renamed.items()}
        return PieceEncoder(tokenizer, self._cache, real)


def _is_mention(before: str, after: str) -> bool:
    """Tell whether a closing tag between these texts is a word of a sentence, and so ends no thinking.

    Both sides count, since GLM writes the tag right behind its thinking, which may end in a quote or a space.
    """
    is_set_off = before.endswith(" ") or _OPENING_QUOTE.search(before[-2:]) is not None
    return is_set_off and after.startswith((before[-1], " "))
