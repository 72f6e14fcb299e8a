"""Reads all in a checkpoint that concerns text: tokenizer, chat template, stop tokens and sampling."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_optional_json, read_text
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.text.embedding import Embedding
from mlxserve.checkpoint.text.generation import (
    TokenRules,
    read_generation_values,
    read_reply_defaults,
    read_token_rules,
    refuse_other_decoding,
)
from mlxserve.checkpoint.text.sampling import CUTOFF_RANGES, default_sampling, sampling_values
from mlxserve.checkpoint.text.tokenizer import (
    named_tokens,
    read_tokenizer,
    read_tokenizer_settings,
    vocab_size_of,
    without_surplus_tokens,
)
from mlxserve.checkpoint.text.turn_ends import turn_ends
from mlxserve.checkpoint.vision.image_format import ImageFormat
from mlxserve.core.request import Sampling

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"


@dataclass(frozen=True)
class TextSummary:
    """Holds the fields of `TextAssets` that can be read without building its tokenizer."""

    chat_template: str | None
    sampling: Sampling
    sampling_source: str
    reply_defaults: Mapping[str, Any]


class ListedTokens:
    """Tells whether a tokenizer.json has a token by searching its bytes, in a hundredth of the time."""

    def __init__(self, folder: Path) -> None:
        self._data = (folder / "tokenizer.json").read_bytes()

    def __contains__(self, token: object) -> bool:
        return any(json.dumps(token, ensure_ascii=each).encode() in self._data for each in (False, True))


@dataclass(frozen=True)
class TextAssets:
    """Holds what turns a model's text into tokens and back, in whichever format it came."""

    tokenizer: Tokenizer
    chat_template: str | None
    special_tokens: Mapping[str, str]
    """The variables that templates expect, such as `bos_token`."""
    stop_token_ids: frozenset[int]
    sampling: Sampling
    """The model maker's defaults."""
    generates: bool = True
    """False for an embedding model that was saved without an output head."""
    sampling_source: str = ""
    """Where `sampling` is from, in words for the user. Empty if nothing is known of the model."""
    builtin_template: str = ""
    """The name of the format whose built-in template `chat_template` is. Empty if it is the model's own."""
    add_bos_token: bool = False
    """Whether a chat prompt must begin with `bos_token` even if its template writes none.

    Only GGUF files ask for this: llama.cpp adds the token to a rendered chat, and transformers does not.
    """
    embedding: Embedding = field(default_factory=Embedding)
    token_rules: TokenRules = field(default_factory=TokenRules)
    reply_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The maker's `max_tokens` and `stop`, for requests that give none."""
    images: ImageFormat | None = None
    """This is set by whoever knows that the model's vision tower will be loaded."""

    @property
    def vocab_size(self) -> int:
        """Return one more than the highest token id. A model's output may have padding rows beyond it."""
        return vocab_size_of(self.tokenizer)


def read_text_summary(folder: Path, overrides: str | None = None) -> TextSummary:
    template, (config, _) = (
        _chat_template(folder, read_tokenizer_settings(folder)),
        read_model_config(folder, overrides),
    )
    values, path = read_generation_values(folder, config)
    generation = Fields(values, str(path))
    refuse_other_decoding(generation)
    own_values = sampling_values(values, str(path)) | sampling_values(values, str(path), CUTOFF_RANGES)
    sampling, source = default_sampling(own_values, path.name, config.get("model_type"), template)
    return TextSummary(template, sampling, source, read_reply_defaults(generation))


def read_text_assets(folder: Path, overrides: str | None = None) -> TextAssets:
    settings, (config, _) = read_tokenizer_settings(folder), read_model_config(folder, overrides)
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    summary, special = read_text_summary(folder, overrides), named_tokens(settings)
    template = summary.chat_template
    needed_text = " ".join([template or "", special.get("bos_token", ""), special.get("eos_token", "")])
    rows = inner.get("vocab_size", config.get("vocab_size"))
    tokenizer = without_surplus_tokens(read_tokenizer(folder, settings), rows, needed_text)
    vocab_size = vocab_size_of(tokenizer)

    values, path = read_generation_values(folder, config)
    # The files often disagree, and a missed stop token makes a model ramble on: take them all.
    stops: list[Any] = [*turn_ends(template, tokenizer, special)]
    stops += [tokenizer.token_to_id(special["eos_token"])] if "eos_token" in special else []
    for ids in (each.get("eos_token_id") for each in (values, config, inner)):
        stops += ids if isinstance(ids, list) else [ids]
    return TextAssets(
        tokenizer=tokenizer,
        special_tokens=special,
        stop_token_ids=_token_ids(stops, vocab_size),
        token_rules=read_token_rules(Fields(values, str(path)), vocab_size),
        **vars(summary),
    )


def _token_ids(values: Iterable[Any], vocab_size: int) -> frozenset[int]:
    """Return the ids that name a token. No other is ever sampled, so it could stop nothing."""
    numbers = (value for value in values if type(value) in (int, float))
    return frozenset(int(number) for number in numbers if 0 <= number < vocab_size and number == int(number))


def join_templates(default: str | None, for_tools: str | None) -> str | None:
    """Returns one template that chooses between a model's two, as transformers and llama.cpp do."""
    if not default or not for_tools:
        return default or for_tools
    # The empty expressions keep our tags from trimming the spaces beside them. Jinja drops a last newline.
    first, second = ('{{ "" }}' + each.removesuffix("\n") + '{{ "" }}' for each in (for_tools, default))
    return "{% if tools %}" + first + "{% else %}" + second + "{% endif %}"


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    paths = (folder / "chat_template.jinja", folder / TOOL_TEMPLATE_FILE)
    if paths[0].exists():
        return join_templates(*(read_text(path) if path.exists() else None for path in paths))
    template = settings.get("chat_template")
    if template is None:
        template = read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        entries = (entry for entry in template if isinstance(entry, dict))
        named = {
            str(each.get("name")): text for each in entries if isinstance(text := each.get("template"), str)
        }
        return join_templates(named.get("default"), named.get("tool_use"))
    return template if isinstance(template, str) else None
