"""Brings together all that converts between one model's text and its tokens."""

import functools
import os
from array import array
from collections.abc import Callable, Sequence

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.fill_marks import find_fill_marks
from mlxserve.checkpoint.text.turn_ends import turn_ends
from mlxserve.core.errors import UserError
from mlxserve.core.request import Tile
from mlxserve.core.units import MIB
from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.gemma_calls import FunctionGemma, Gemma
from mlxserve.text.calls.harmony import Harmony
from mlxserve.text.calls.json_calls import DeepSeek, Granite, Hermes, Llama, Mistral
from mlxserve.text.calls.mlx_lm_parsers import MlxLmFormat
from mlxserve.text.calls.names import detect, parser_name
from mlxserve.text.calls.xml_calls import Glm, QwenXml
from mlxserve.text.defaults import RequestDefaults
from mlxserve.text.prompt.escaping import Prompt
from mlxserve.text.prompt.images import ImagePieces, tokens_with_tiles
from mlxserve.text.prompt.infill import Infill
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.prompt.reserved import ReservedTokens
from mlxserve.text.prompt.template import ChatTemplate, Conversation
from mlxserve.text.reasoning import Thinking
from mlxserve.text.thinking_tags import HARMONY_PARSER, OPEN_PARSER, THINK, detect_tags, parser_tags
from mlxserve.text.vocabulary import Vocabulary

_IMAGE_CACHE_BYTES = 256 * MIB
_OWN: dict[str, Callable[[], CallFormat]] = {
    "openai": Harmony,
    "qwen3_coder": QwenXml,
    "granite": Granite,
    "hermes": Hermes,
    "llama3_json": Llama,
    "gemma4": Gemma,
    "function_gemma": FunctionGemma,
    "deepseek_v3": lambda: DeepSeek(is_fenced=True),
    "deepseek_v31": lambda: DeepSeek(is_fenced=False),
}
# Their syntax differs between versions, which only the template tells apart.
_BY_TEMPLATE: dict[str, Callable[[str], CallFormat]] = {"mistral": Mistral, "glm47": Glm}


def call_format(name: str, template: str) -> CallFormat:
    if name in _BY_TEMPLATE:
        return _BY_TEMPLATE[name](template)
    return _OWN[name]() if name in _OWN else MlxLmFormat(name)


def thinks(template: str, reasoning_parser: str | None) -> bool:
    """Tell whether a model with this template has thinking that can be told from its answer."""
    return bool(reasoning_parser or detect_tags(template) or detect(template, lambda token: True) == "openai")


class TextCodec:
    """One model's tokenizer, chat template and call format.

    It is safe to use from several threads. Long texts belong in one, away from the event loop.
    """

    def __init__(
        self,
        assets: TextAssets,
        chat_template: str | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
        defaults: RequestDefaults | None = None,
    ) -> None:
        # Its thread pool would compete with the engine, and queue short prompts behind long ones.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        source = assets.chat_template if chat_template is None else chat_template
        self.vocabulary = Vocabulary(assets.tokenizer)
        detected = detect(source or "", self.vocabulary.added.__contains__)
        name = parser_name(tool_call_parser) if tool_call_parser else detected or "hermes"
        self.call_format = call_format(name, source or "")
        self.call_cache = ByteCache()
        """What each key's `CallTextCache` keeps."""
        if reasoning_parser == HARMONY_PARSER and self.call_format.reasoning_parser != HARMONY_PARSER:
            raise UserError(
                f"--reasoning-parser {HARMONY_PARSER} reads gpt-oss's format, which this model's "
                "template does not have. Leave the flag out, or add --tool-call-parser openai."
            )
        self.thinking_tags = parser_tags(reasoning_parser) if reasoning_parser else detect_tags(source or "")
        """None for a model that does not think, or not between tags."""
        self.token_cache = ByteCache()
        self.image_cache = ByteCache(_IMAGE_CACHE_BYTES)
        """The tiles of recent images, so that those in a history are not decoded again."""
        self.has_tower: Callable[[], bool] = lambda: True
        """Says False once the engine is known to have left the vision tower out."""
        self.caches = {"tokens": self.token_cache, "calls": self.call_cache, "images": self.image_cache}
        """All that grows with use, for the server to put in its memory budget."""
        self._reserved = ReservedTokens(
            assets, source or "", self.call_format, self.thinking_tags, self.token_cache
        )
        self._template = None
        if source is not None:
            # Naming a parser vouches for a template whose marks are not known.
            is_native = name == detected if detected else tool_call_parser is not None
            self._template = ChatTemplate(
                source, assets.special_tokens, self.call_format, is_native, self.call_cache, self._reserved
            )
        self.has_template = source is not None
        self._assumed_thinking = Thinking.OPEN if reasoning_parser == OPEN_PARSER else Thinking.OPTIONAL
        self.knows_effort = "reasoning_effort" in (source or "")
        self.assets = assets
        # A GGUF file's template may leave the BOS to the tokenizer, as llama.cpp lets it.
        bos = assets.special_tokens.get("bos_token", "")
        self._chat_bos: int | None = assets.tokenizer.token_to_id(bos) if assets.add_bos_token else None
        self.defaults = defaults or RequestDefaults(assets.sampling)
        self.vocab_size = assets.vocab_size
        self.control_tokens = frozenset(
            token
            for tag, token in self.vocabulary.added.items()
            if (token in self.vocabulary.special or tag in self.call_format.special_tags)
            and tag not in (THINK.open, THINK.close)
        )
        """The special tokens that replies leave out. <think> and </think> stay, to be read as text."""
        markup = (*self.call_format.openers, *self.call_format.tags)
        self.call_tokens = frozenset(
            token for tag, token in self.vocabulary.added.items() if any(tag in part for part in markup)
        )
        ends = (self.vocabulary.added.get(tag) for tag in self.call_format.end_tags)
        self.end_tokens = assets.stop_token_ids.union(token for token in ends if token is not None)
        if chat_template is not None:
            self.end_tokens |= turn_ends(chat_template, assets.tokenizer, dict(assets.special_tokens))

    @functools.cached_property
    def infill(self) -> Infill | None:
        """None for a model without the marks for filling in the middle."""
        marks = find_fill_marks(self.vocabulary.added)
        return marks and Infill(self.assets, marks, self.call_format, self.token_cache)

    def encode(self, text: str | Prompt, add_special_tokens: bool) -> list[int]:
        """Tokenise a short text. A list takes ten times the memory of what `encode_packed` returns."""
        return self.encode_packed(text, add_special_tokens).tolist()

    def encode_packed(
        self, text: str | Prompt, add_special_tokens: bool, cache_salt: str | None = None
    ) -> "array[int]":
        """Tokenise a raw text, whose special tokens all count, or a prompt, where the template's do.

        With a salt, which may be empty, it reuses the tokens of earlier texts of that salt and key.
        """
        if isinstance(text, Prompt):
            tokens = self._reserved.encode(text, add_special_tokens, cache_salt)
        else:
            tokens = self._reserved.encoder.encode(text, add_special_tokens, cache_salt)
        bos = self.vocabulary.added.get(self.assets.special_tokens.get("bos_token", ""))
        if add_special_tokens and [*tokens[:2]] == [bos, bos] and self.encode("", True)[:1] == [bos]:
            del tokens[0]  # the text brought its own
        elif isinstance(text, Prompt) and self._chat_bos is not None and self._chat_bos not in tokens[:1]:
            tokens.insert(0, self._chat_bos)
        return tokens

    def encode_with_images(
        self, prompt: Prompt, images: Sequence[ImagePieces], add_special_tokens: bool, cache_salt: str | None
    ) -> tuple["array[int]", tuple[Tile, ...]]:
        """Tokenise a prompt with stand-ins for these images, and return its tiles too."""
        assert self.assets.images is not None

        def encode(text: Prompt, is_first: bool) -> "array[int]":
            if is_first:
                return self.encode_packed(text, add_special_tokens, cache_salt)
            return self._reserved.encode(text, False, cache_salt)

        # Some of Gemma's GGUF files lack the token. Any will do, since its embedding is replaced.
        return tokens_with_tiles(
            prompt, images, self.assets.tokenizer.token_to_id(self.assets.images.token) or 0, encode
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.assets.tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def prompt(self, conversation: Conversation) -> Prompt:
        if self._template is None:
            raise UserError(
                "This model has no chat template. Start the server with --chat-template FILE, giving the "
                "chat_template.jinja of its maker's repository on Hugging Face, or use /v1/completions."
            )
        return self._template.render(conversation)

    def thinking_after(self, conversation: Conversation, rendered: str) -> Thinking:
        if (tags := self.thinking_tags) is None:
            return Thinking.OFF
        if tags.is_opened_by(rendered):
            return Thinking.OPEN
        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"]
            return Thinking.OPEN if tags.open in begun and tags.close not in begun else Thinking.OFF
        return Thinking.OFF if rendered.rstrip().endswith(tags.close) else self._assumed_thinking
