"""Reads what a model's files say about generating, beyond sampling. Each key is obeyed or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json

GENERATION_FILE = "generation_config.json"
# The keys with which transformers decodes in a way that we lack, and the values that leave each one off.
_REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "constraints": (),
    "force_words_ids": (),
    "dola_layers": (),
    "guidance_scale": (1,),
    "watermarking_config": (),
    "token_healing": (False,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "forced_eos_token_id": (),  # a reply that is cut at its limit would pass for a finished one
}
# Older releases of transformers wrote these defaults into config.json, where they are nobody's choice.
_WRITTEN_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}


@dataclass(frozen=True)
class TokenRules:
    """Lists the tokens that a model's files ban, favour or force, in every reply."""

    banned: tuple[tuple[int, ...], ...] = ()
    """The last token of each sequence is banned wherever the others come just before it."""
    biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """Likewise, but the number is added to the last token's logit."""
    banned_at_start: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    """Of the prompt and the reply together."""
    min_new_tokens: int = 0
    forced_bos_token: int | None = None
    """The token that follows a prompt of one token."""


def read_generation_values(folder: Path, config: Mapping[str, Any]) -> tuple[dict[str, Any], Path]:
    """Returns the generation config and its file, which is config.json only if there is no other."""
    if (path := folder / GENERATION_FILE).exists():
        return read_json(path), path
    inner = config.get("text_config")
    values = {
        key: value
        for source in (inner if isinstance(inner, dict) else {}, config)
        for key, value in source.items()
        if value not in (None, _WRITTEN_DEFAULTS.get(key))
    }
    return values, folder / "config.json"


def refuse_other_decoding(generation: Fields) -> None:
    refused = dict(_REFUSED)
    if generation.get("do_sample") is True:
        refused["top_h"] = ()
    elif generation.get("top_k") not in (0, 1):
        refused["penalty_alpha"] = (0,)  # contrastive search
    for key, neutral in refused.items():
        if (value := generation.get(key)) not in (None, *neutral):
            raise generation.unsupported(
                f"{key} = {value!r:.80}", "Remove the key from that file to generate without it."
            )


def read_token_rules(generation: Fields, vocab_size: int) -> TokenRules:
    """Rules about ids beyond the vocabulary are left out, since those are never sampled."""

    def is_known(tokens: tuple[int, ...]) -> bool:
        return all(0 <= token < vocab_size for token in tokens)

    def count(key: str) -> int:
        return generation.count(key) if generation.get(key) else 0

    ends = generation.get("eos_token_id")
    # transformers never bans an end token as a bad word.
    lone_ends = [(end,) for end in (ends if isinstance(ends, list) else [ends])]
    bad_words = [_sequence(generation, "bad_words_ids", each) for each in _list(generation, "bad_words_ids")]
    banned: list[tuple[int, ...]] = [(token,) for token in generation.whole_numbers("suppress_tokens")]
    banned += [words for words in bad_words if words not in lone_ends]
    biases = _read_biases(generation)
    banned += [tokens for tokens, bias in biases.items() if bias == -math.inf]
    forced = generation.get("forced_bos_token_id")
    if forced is not None and not (type(forced) is int and is_known((forced,))):
        raise generation.invalid("forced_bos_token_id", "the id of a token")
    at_start = generation.whole_numbers("begin_suppress_tokens")
    return TokenRules(
        banned=tuple(filter(is_known, banned)),
        biases={tokens: bias for tokens, bias in biases.items() if is_known(tokens) and bias != -math.inf},
        banned_at_start=tuple(token for token in at_start if is_known((token,))),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        # As in transformers, the newer key takes the place of the older.
        min_length=count("min_length") if generation.get("min_new_tokens") is None else 0,
        min_new_tokens=count("min_new_tokens"),
        forced_bos_token=forced,
    )


def read_reply_defaults(generation: Fields) -> dict[str, Any]:
    """Returns the length limit and the stop strings, named as the fields of RequestDefaults."""
    stops = generation.get("stop_strings", [])
    stops = [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, list) or not all(isinstance(stop, str) and stop for stop in stops):
        raise generation.invalid("stop_strings", "a text or a list of texts")
    limit = generation.count("max_new_tokens") if generation.get("max_new_tokens") else None
    return {name: value for name, value in (("max_tokens", limit), ("stop", tuple(stops))) if value}


def _list(generation: Fields, key: str) -> list[Any]:
    if not isinstance(values := generation.get(key, []), list):
        raise generation.invalid(key, "a list")
    return values


def _sequence(generation: Fields, key: str, tokens: object) -> tuple[int, ...]:
    if not isinstance(tokens, list) or not tokens or any(type(token) is not int for token in tokens):
        raise generation.invalid(key, "made of lists of token ids")
    return tuple(tokens)


def _read_biases(generation: Fields) -> dict[tuple[int, ...], float]:
    biases = {}
    for entry in _list(generation, "sequence_bias"):
        match entry:
            case [tokens, int() | float() as bias] if bias == -math.inf or abs(bias) < 1e30:
                biases[_sequence(generation, "sequence_bias", tokens)] = float(bias)
            case _:
                raise generation.invalid("sequence_bias", "a list of [token ids, number] pairs")
    return biases
