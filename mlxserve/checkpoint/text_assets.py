"""Everything in a checkpoint that concerns text: tokenizer, chat template, stop tokens, sampling."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mlxserve.checkpoint.files import explain_impostor, read_json, read_optional_json, read_text
from mlxserve.checkpoint.sampling import default_sampling, sampling_values
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# The tokens with which each family hands the turn to the user or to a tool.
_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),  # Qwen and Llama 3
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<|user|>", "<|observation|>"),  # GLM
)


@dataclass(frozen=True)
class TextAssets:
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

    @property
    def vocab_size(self) -> int:
        """One more than the highest token id. A model's output may have padding rows beyond it."""
        return _vocab_size(self.tokenizer)


def _vocab_size(tokenizer: Tokenizer) -> int:
    added = tokenizer.get_added_tokens_decoder()
    return int(max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1))


def read_text_assets(folder: Path) -> TextAssets:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    tokenizer_config = read_optional_json(folder / "tokenizer_config.json")
    generation = read_optional_json(folder / "generation_config.json")
    special = _special_tokens(read_optional_json(folder / "special_tokens_map.json"))
    special |= _special_tokens(tokenizer_config)
    # The three files often disagree, and a missed stop token makes a model ramble on: take them all.
    stops = [tokenizer.token_to_id(special["eos_token"])] if "eos_token" in special else []
    config = read_json(folder / "config.json")
    for source in (generation, config, config.get("text_config")):
        ids = source.get("eos_token_id") if isinstance(source, dict) else None
        stops += ids if isinstance(ids, list) else [ids]
    template = _chat_template(folder, tokenizer_config)
    # A conversion without generation_config.json may name only the end of a document, which no chat reaches.
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    stops += [added.get(end) for end in _TURN_ENDS if end in (template or "")]
    own_values = sampling_values(generation, str(folder / "generation_config.json"))
    sampling, source = default_sampling(
        own_values, "generation_config.json", config.get("model_type"), template
    )
    return TextAssets(
        tokenizer=tokenizer,
        chat_template=template,
        special_tokens=special,
        stop_token_ids=_token_ids(stops, _vocab_size(tokenizer)),
        sampling=sampling,
        sampling_source=source,
    )


def _token_ids(values: Iterable[Any], vocab_size: int) -> frozenset[int]:
    """Those that name a token. No other is ever sampled, so it could stop nothing."""
    numbers = (value for value in values if type(value) in (int, float))
    return frozenset(int(number) for number in numbers if 0 <= number < vocab_size and number == int(number))


def _read_tokenizer(path: Path) -> Tokenizer:
    # Read directly: AutoTokenizer may run a repository's code, and splits SmolLM2's digits differently.
    text = read_text(path)
    if impostor := explain_impostor(text[:256].encode()):
        raise UserError(f"{path} {impostor}")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"{path} is not a valid tokenizer ({error}). Download it again.") from None
    # Some files keep the settings of training, which would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {name: config.get(name) for name in _SPECIAL_TOKENS}
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _chat_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = tokenizer_config.get("chat_template")
    if template is None:
        template = read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None
