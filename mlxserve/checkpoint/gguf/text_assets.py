"""Reads the tokenizer, chat template, stop tokens and sampling defaults in a GGUF file's metadata."""

from collections.abc import Container
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, processors

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.byte_level import build_byte_level, read_pre_tokenizer
from mlxserve.checkpoint.gguf.header import Array, Header
from mlxserve.checkpoint.gguf.sentencepiece import build_sentencepiece
from mlxserve.checkpoint.gguf.vocabulary import (
    END_MARKERS,
    GgufVocabulary,
    has_merges,
    read_list,
    read_vocabulary,
)
from mlxserve.checkpoint.text.assets import TextAssets, TextSummary, join_templates
from mlxserve.checkpoint.text.chat_formats import GEMMA4, ChatFormat, find_chat_format
from mlxserve.checkpoint.text.embedding import read_gguf_embedding
from mlxserve.checkpoint.text.generation import TokenRules
from mlxserve.checkpoint.text.sampling import LLAMA_CPP_PENALTY_WINDOW, default_sampling, sampling_values
from mlxserve.checkpoint.text.turn_ends import turn_ends
from mlxserve.core.request import Sampling

_TEMPLATE_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_STOP_ROLES = ("eos", "eot", "eom")
# Where Ollama's converter puts the list of generation_config.json.
_OLLAMA_STOPS = "tokenizer.ggml.eos_token_ids"
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# llama.cpp's samplers that we lack. Each is off at zero.
_OTHER_SAMPLERS = ("mirostat", "xtc_probability", "sequence")
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# What converters write for a token that the model does not have.
_NO_TOKEN = (None, -1, 2**32 - 1)


def require_known_tokenizer(fields: Fields) -> None:
    """Refuses a kind of tokenizer or pre-tokenizer that we lack, without building it."""
    if _tokenizer_model(fields) == "gpt2":
        read_pre_tokenizer(fields)


def listed_tokens(fields: Fields) -> Container[str]:
    return tokens if isinstance(tokens := fields.get("tokenizer.ggml.tokens"), Array) else ()


def read_text_summary(fields: Fields) -> TextSummary:
    template, _ = _template(fields, find_chat_format(listed_tokens(fields)))
    return TextSummary(template, *_sampling(fields, template), reply_defaults={})


def _template(fields: Fields, known: ChatFormat | None) -> tuple[str | None, str]:
    """Return the chat template, and the name of its format if it is a built-in one."""
    own = _own_template(fields)
    if not own and known and fields.text("general.architecture") in known.architectures:
        return _builtin_template(fields, known), known.name
    return own, ""


def _sampling(fields: Fields, template: str | None) -> tuple[Sampling, str]:
    return default_sampling(
        _own_sampling(fields), "the GGUF file", fields.text("general.architecture"), template
    )


def read_text_assets(header: Header, embedding_rows: int | None = None) -> TextAssets:
    """Added tokens beyond the `embedding_rows` are left out, unless the chat template writes them."""
    fields = header.fields
    model, architecture = _tokenizer_model(fields), fields.text("general.architecture")
    own_template = _own_template(fields)
    vocabulary = read_vocabulary(fields, embedding_rows, own_template or "")
    if model == "gpt2":
        pre = read_pre_tokenizer(fields)
        tokenizer, add_bos = build_byte_level(fields, vocabulary, pre), pre.add_bos
    else:
        tokenizer, add_bos = build_sentencepiece(fields, vocabulary, lists_merges=model == "gemma4"), True
    roles = _read_roles(fields, vocabulary, _SENTENCEPIECE_IDS if model == "llama" else {})
    _add_tokens(tokenizer, vocabulary)
    # Gemma 4 needs its BOS, and llama.cpp too overrules the early files that say otherwise.
    add_bos = _wrap_texts(tokenizer, fields, roles, add_bos, needs_bos=model == "gemma4" and "bos" in roles)
    template, builtin = _template(fields, vocabulary.chat_format)
    sampling, source = _sampling(fields, template)
    special = {
        name: vocabulary.tokens[roles[role]] for role, name in _TEMPLATE_VARIABLES.items() if role in roles
    }
    suppressed = [] if fields.get(_SUPPRESSED) is None else read_list(fields, _SUPPRESSED, int)
    return TextAssets(
        tokenizer=tokenizer,
        chat_template=template,
        special_tokens=special,
        stop_token_ids=_stop_tokens(fields, vocabulary, roles, turn_ends(template, tokenizer, special)),
        sampling=sampling,
        sampling_source=source,
        builtin_template=builtin,
        add_bos_token=add_bos,
        embedding=read_gguf_embedding(fields, architecture),
        token_rules=TokenRules(
            tuple((token,) for token in suppressed if 0 <= token < len(vocabulary.tokens))
        ),
    )


def refuse_other_samplers(fields: Fields) -> None:
    for key in (f"general.sampling.{name}" for name in _OTHER_SAMPLERS):
        if value := fields.get(key):
            raise fields.unsupported(
                f"{key} = {value!r:.80}", f"Use a copy without it: gguf-new-metadata --remove-metadata {key}."
            )


def _tokenizer_model(fields: Fields) -> str:
    if (model := fields.text("tokenizer.ggml.model")) not in ("gpt2", "llama", "gemma4"):
        raise fields.unsupported(f"the tokenizer {model!r:.100}", "Use the model's safetensors.")
    # Ollama calls Gemma 4's tokenizer llama, although its scores are only the tokens' ids.
    names = (fields.text("general.architecture", ""), fields.text("tokenizer.ggml.pre", ""))
    return "gemma4" if model == "llama" and "gemma4" in names and has_merges(fields) else model


def _own_template(fields: Fields) -> str | None:
    default, for_tools = (
        fields.text(f"tokenizer.chat_template{name}", "").removeprefix("\ufeff").replace("\r\n", "\n")
        for name in ("", ".tool_use")
    )
    return join_templates(default, for_tools) or None


def _builtin_template(fields: Fields, chat_format: ChatFormat) -> str:
    # E2B and E4B, which alone have embeddings for each layer, get no empty thought when thinking is off.
    is_edge_model = chat_format is GEMMA4 and fields.get("gemma4.embedding_length_per_layer_input")
    return ("{% set is_edge_model = true %}" if is_edge_model else "") + chat_format.template()


def _own_sampling(fields: Fields) -> dict[str, Any]:
    given = {name: fields.get(f"general.sampling.{key}") for key, name in _SAMPLING_NAMES.items()}
    values = sampling_values(given, fields.origin)
    if values.get("repetition_penalty", 1) != 1:
        window = fields.get(key := "general.sampling.penalty_last_n", LLAMA_CPP_PENALTY_WINDOW)
        if type(window) is not int or window < -1:
            raise fields.invalid(key, "a number of tokens, or -1 for all")
        values |= {"repetition_window": max(window, 0)} if window else {"repetition_penalty": 1.0}
    return values


def _read_roles(fields: Fields, vocabulary: GgufVocabulary, defaults: dict[str, int]) -> dict[str, int]:
    """Return the ids of the tokens that the file names as bos, eos and so on."""
    roles = {}
    for role in (*_TEMPLATE_VARIABLES, *_STOP_ROLES):
        key = f"tokenizer.ggml.{role}_token_id"
        if (token := fields.get(key, defaults.get(role))) in _NO_TOKEN:
            continue
        if type(token) is int and 0 <= token < len(vocabulary.tokens):
            roles[role] = token
        elif role in ("bos", *_STOP_ROLES):  # the others change nothing, and are often wrong
            raise fields.invalid(key, f"the id of one of the {len(vocabulary.tokens):,} tokens")
    return roles


def _stop_tokens(
    fields: Fields, vocabulary: GgufVocabulary, roles: dict[str, int], in_template: set[int]
) -> frozenset[int]:
    # Qwen has </s> too, but as a piece of HTML.
    markers = [vocabulary.ids[marker] for marker in (*END_MARKERS, "</s>") if marker in vocabulary.ids]
    stops = {token for token in markers if vocabulary.types[token] == TokenType.CONTROL}
    if fields.get(_OLLAMA_STOPS) is not None:
        stops |= {
            token for token in read_list(fields, _OLLAMA_STOPS, int) if 0 <= token < len(vocabulary.tokens)
        }
    stops |= in_template | {roles[role] for role in _STOP_ROLES if role in roles}
    if known := vocabulary.chat_format:
        stops |= {vocabulary.ids[marker] for marker in known.stops}
        stops -= {vocabulary.ids[marker] for marker in known.never_stops}
    return frozenset(stops)


def _add_tokens(tokenizer: Tokenizer, vocabulary: GgufVocabulary) -> None:
    """These are matched whole, before any splitting. Tags such as <think> are added but not special."""
    is_special: dict[int, bool] = {
        TokenType.CONTROL: True,
        TokenType.UNKNOWN: True,
        TokenType.USER_DEFINED: False,
    }
    tokenizer.add_tokens(
        [
            AddedToken(token, special=is_special[kind], normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in is_special
        ]
    )


def _wrap_texts(
    tokenizer: Tokenizer, fields: Fields, roles: dict[str, int], add_bos: bool, needs_bos: bool
) -> bool:
    """Makes the tokenizer add what the file asks for around a text, and tells whether that includes BOS."""

    def wanted(role: str, default: bool) -> list[str]:
        if not fields.flag(f"tokenizer.ggml.add_{role}_token", default and role in roles):
            return []
        if role not in roles:
            raise fields.invalid(
                f"tokenizer.ggml.{role}_token_id", f"a token's id, as add_{role}_token is set"
            )
        return [role]

    before, after = ["bos"] if needs_bos else wanted("bos", add_bos), wanted("eos", False)
    if before or after:
        # Named by role, because a template cannot hold a token with a space or a colon in it.
        tokens = [
            {"id": role, "ids": [roles[role]], "tokens": [tokenizer.id_to_token(roles[role])]}
            for role in before + after
        ]
        tokenizer.post_processor = processors.TemplateProcessing(
            [*before, "$A", *after], special_tokens=tokens
        )
    return bool(before)
