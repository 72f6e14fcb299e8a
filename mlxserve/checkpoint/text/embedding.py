"""Reads how hidden states become a text's vector, from sentence-transformers' files or GGUF metadata."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mlxserve.checkpoint.families import BY_MODEL_TYPE
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json, read_json_list, read_optional_json
from mlxserve.core.errors import UserError

Pooling = Literal["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean"]
"""The names are those of sentence-transformers. `cls` is the first token."""

MODULES_FILE = "modules.json"
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_MODULE_FOLDER = re.compile(r"\w[\w.-]*")
# Each mode, and the flag by which older pooling configs choose it.
_POOLING_FLAGS: dict[Pooling, str] = {
    "lasttoken": "pooling_mode_lasttoken",
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
# llama.cpp's numbers. 0 names no pooling, as in a chat model.
_GGUF_POOLING: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_REMEDY = "Choose another embedding model, such as Qwen/Qwen3-Embedding-0.6B."


@dataclass(frozen=True)
class Embedding:
    """Says how a model's hidden states are pooled into one vector."""

    pooling: Pooling = "lasttoken"
    normalizes: bool = True
    """Whether the vector is scaled to length 1."""
    prompt: str = ""
    """What goes before every text."""
    max_tokens: int | None = None
    """The longest input that the model's files allow, special tokens included."""
    lowercases: bool = False

    def prepared(self, text: str) -> str:
        """Return a text as the tokenizer is to see it."""
        return (self.prompt + text).lower() if self.lowercases else self.prompt + text

    @property
    def pools_prompt(self) -> bool:
        """Whether positions before the last one count, so that none may come from a prefix cache."""
        return self.pooling != "lasttoken"


def embedding_files(files: Collection[str]) -> list[str]:
    """Returns those of a repository's files that `read_embedding` may read."""
    if MODULES_FILE not in files:
        return []
    module_configs = (name for name in files if re.fullmatch(rf"{_MODULE_FOLDER.pattern}/config\.json", name))
    return sorted({*module_configs, *{MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILE}.intersection(files)})


def read_gguf_embedding(fields: Fields, architecture: str, usual: Pooling = "lasttoken") -> Embedding:
    number = fields.get(key := f"{architecture}.pooling_type", 0)
    if type(number) is not int or number not in (0, *_GGUF_POOLING):
        raise fields.unsupported(f"an embedding model with {key} = {number!r:.40}", _REMEDY)
    return Embedding(_GGUF_POOLING.get(number, usual))


def read_embedding(folder: Path, usual: Embedding | None = None, knows_its_code: bool = False) -> Embedding:
    """Returns what sentence-transformers would do with the folder, or refuses a step that we lack.

    `usual` is for a folder without its files. With `knows_its_code`, the config may name classes of its own.
    """
    if not (folder / MODULES_FILE).exists():
        return usual or Embedding()
    model, transformer = _optional_fields(folder / _MODEL_FILE), _optional_fields(folder / _TRANSFORMER_FILE)
    if model.get("model_type") == "CrossEncoder":  # a language model that ranks by its logits
        return Embedding()
    config = Fields(read_json(folder / "config.json"), str(folder / "config.json"))
    # Such code mostly turns the causal mask off, and the config need not say so.
    if config.section("auto_map").get("AutoModel") and not knows_its_code:
        raise config.unsupported("an embedding model that needs its own Python code (auto_map)", _REMEDY)
    _refuse_other_steps(model, transformer)
    pooling_path, normalizes = _read_modules(folder)
    prompt_name = model.get("default_prompt_name")
    prompt = model.section("prompts").text(str(prompt_name)) if prompt_name else ""
    max_tokens = transformer.count("max_seq_length") if transformer.get("max_seq_length") else None
    lowercases = transformer.flag("do_lower_case")
    # mlx-lm's converter leaves out subfolders, and so mlx-community's Qwen3-Embedding has no pooling config.
    family = BY_MODEL_TYPE.get(model_type := config.text("model_type", ""))
    if not pooling_path.exists() and family and model_type in family.last_token_embedders:
        return Embedding("lasttoken", normalizes, prompt, max_tokens, lowercases)
    pooling = Fields(read_json(pooling_path), str(pooling_path))
    mode = _pooling_mode(pooling)
    if prompt and mode != "lasttoken" and not pooling.flag("include_prompt", True):
        raise pooling.unsupported("include_prompt = false with a default prompt", _REMEDY)
    return Embedding(mode, normalizes, prompt, max_tokens, lowercases)


def _optional_fields(path: Path) -> Fields:
    return Fields(read_optional_json(path), str(path))


def _refuse_other_steps(model: Fields, transformer: Fields) -> None:
    usual: list[tuple[Fields, str, tuple[Any, ...]]] = [
        (model, "model_type", ("SentenceTransformer",)),
        (model, "truncate_dim", ()),
        (transformer, "transformer_task", ("feature-extraction",)),
        (transformer, "processing_kwargs", ({},)),
        *(
            (transformer, f"{part}_{suffix}", ({},))
            for part in ("config", "model")
            for suffix in ("args", "kwargs")
        ),
    ]
    for fields, key, values in usual:
        if fields.get(key) not in (None, *values):
            raise fields.unsupported(f"{key} = {fields.get(key)!r:.80}", _REMEDY)
    if transformer.section("modality_config").get("message"):
        raise transformer.unsupported("embedding a text through the chat template (modality_config)", _REMEDY)


def _read_modules(folder: Path) -> tuple[Path, bool]:
    """Returns the path of the pooling config, and whether a Normalize module follows."""
    path = folder / MODULES_FILE
    modules = [Fields(each if isinstance(each, dict) else {}, str(path)) for each in read_json_list(path)]
    # The package has moved its classes between releases, so only its name and theirs count.
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module.text("type")) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(
            f"{path}: the modules {kinds!r:.300} are not supported, only Transformer, Pooling and Normalize, "
            f"in that order. {_REMEDY}"
        )
    if not _MODULE_FOLDER.fullmatch(subfolder := modules[1].text("path")):
        raise modules[1].invalid("path", "the name of a folder beside it")
    return folder / subfolder / "config.json", "Normalize" in kinds


def _pooling_mode(pooling: Fields) -> Pooling:
    flags = {"max": "pooling_mode_max_tokens", **{str(mode): key for mode, key in _POOLING_FLAGS.items()}}
    chosen = (
        pooling.get("pooling_mode") or [mode for mode, key in flags.items() if pooling.get(key)] or "mean"
    )
    for mode in _POOLING_FLAGS:
        if chosen in (mode, [mode]):
            return mode
    raise pooling.unsupported(f"the pooling {chosen!r:.100}", _REMEDY)
