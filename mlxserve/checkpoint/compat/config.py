"""Decides whether a config goes to mlx-lm, and puts it in the words that mlx-lm's classes read.

Those classes pass over keys that they do not know, so a newer spelling would give a wrong model in silence.
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxserve.checkpoint.compat.quantization import refuse_unreadable
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.families import BY_MODEL_TYPE, parse_config
from mlxserve.checkpoint.fields import Fields, UnsupportedError
from mlxserve.checkpoint.json_config import refuse_on_any_runner
from mlxserve.core.errors import UserError

# These describe the whole model, and mean nothing to its language model or something else.
_OUTER_KEYS = ("model_type", "architectures", "quantization")
_TRAINED_KINDS = ("yarn", "llama3", "longrope")


def mlx_lm_folder() -> Path:
    if (found := importlib.util.find_spec("mlx_lm")) is None or found.origin is None:
        raise UserError("mlx-lm is not installed. Install mlxserve again.")
    return Path(found.origin).parent


@functools.cache
def architectures() -> dict[str, str]:
    """Return the module under mlx_lm/models for each `model_type`."""
    sources = {path.stem: path.read_text("utf-8") for path in (mlx_lm_folder() / "models").glob("*.py")}
    modules = {name: name for name, text in sources.items() if re.search(r"\bModel\b(\(|$)", text, re.M)}
    return modules | _table("MODEL_REMAPPING")


def module_for(model_type: str, class_names: list[Any]) -> str | None:
    """`class_names` is the config's `architectures`, which tells apart models that share a type."""
    for (kind, class_name), module in _table("MODEL_ARCHITECTURE_REMAPPING").items():
        if kind == model_type and class_name in class_names:
            return str(module)
    return architectures().get(model_type)


@functools.cache
def _table(name: str) -> dict[Any, Any]:
    for node in ast.parse((mlx_lm_folder() / "utils.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return dict(ast.literal_eval(node.value))
    return {}


@dataclass(frozen=True)
class CompatConfig:
    """Holds the config of a model that runs on one of mlx-lm's classes."""

    module: str
    """Under mlx_lm/models."""
    values: Mapping[str, Any]
    origin: str
    reason: str
    """What our own decoder lacks."""
    has_own_head: bool = False
    """Whether its files hold an output head that differs from the embedding."""
    is_long_context: bool = False
    """Whether it is served past `short_context_tokens`, and so with LongRoPE's long factors."""

    def untied(self) -> "CompatConfig":
        """Returns the config for files with a head of their own, which a class would drop if told to tie."""
        change = {"tie_word_embeddings": False}
        values = {**self.values, **change}
        if inner := self.values.get("text_config"):
            values["text_config"] = inner | change
        return replace(self, values=values, has_own_head=True)

    @property
    def text_values(self) -> Mapping[str, Any]:
        """A model that also sees or hears keeps its language model's settings apart."""
        return {**self.values, **(self.values.get("text_config") or {})}

    @property
    def short_context_tokens(self) -> int | None:
        """Return the length up to which LongRoPE takes its short factors, or None if they never change."""
        values = self.text_values
        scaling = values.get("rope_scaling")
        if not isinstance(scaling, dict) or all(
            scaling.get(f"short_{name}") == scaling.get(f"long_{name}") for name in ("factor", "mscale")
        ):
            return None
        key = "original_max_position_embeddings"
        return Fields({key: values.get(key) or scaling.get(key)}, self.origin).count(key)

    def for_context(self, tokens: int | None) -> "CompatConfig":
        """Cached keys cannot change their rotation, so one set of LongRoPE's factors serves all requests."""
        short_tokens = self.short_context_tokens
        return replace(self, is_long_context=bool(tokens and short_tokens and tokens > short_tokens))

    @property
    def decoder(self) -> str:
        """Return the module that holds the language model. Mistral's class for images wraps several."""
        inner = self.text_values.get("model_type")
        return (
            str(inner) if self.module == "mistral3" and inner in ("ministral3", "mistral4") else self.module
        )


def parse_any_config(values: Mapping[str, Any], origin: str) -> ModelConfig | CompatConfig:
    fields = Fields(values, origin)
    refuse_on_any_runner(fields)
    try:
        # A file that brings its own classes may mean something else by a name that we know.
        if not fields.get("model_file"):
            return parse_config(values, origin)
    except UnsupportedError as refusal:
        return _compat_config(fields, values, refusal.what)
    raise fields.unsupported("a model that needs its own Python code (model_file)")


def _compat_config(fields: Fields, values: Mapping[str, Any], reason: str) -> CompatConfig:
    model_type, class_names = fields.text("model_type"), fields.get("architectures")
    module = module_for(model_type, class_names if isinstance(class_names, list) else [class_names])
    if module is None:
        raise fields.unsupported(
            reason, "Neither mlxserve nor mlx-lm has it: choose a model of a type in docs/models.md."
        )
    config = CompatConfig(module, _translated(fields, values, module), fields.origin, reason)
    refuse_unreadable(fields, config.decoder)
    if (family := BY_MODEL_TYPE.get(model_type)) and model_type in family.compat_options:
        _refuse_ignored_options(config, model_type, family.compat_options[model_type])
    return config


def _refuse_ignored_options(config: CompatConfig, model_type: str, options: tuple[str, ...]) -> None:
    """Whatever our decoder still refuses once the served options are gone, mlx-lm's class would ignore."""
    served = {*options, "text_config", "quantization", "quantization_config"}
    rest = {key: value for key, value in config.text_values.items() if key not in served}
    parse_config(rest | {"model_type": model_type}, config.origin)


def _translated(fields: Fields, values: Mapping[str, Any], module: str) -> dict[str, Any]:
    rope = fields.section("rope_parameters")
    added: dict[str, Any] = {}
    if module in ("gemma3", "gemma3_text"):
        added["rope_local_base_freq"] = rope.section("sliding_attention").get("rope_theta")
        added["sliding_window_pattern"] = _window_pattern(fields)
        added["max_position_embeddings"] = 131072  # Google's configs leave out transformers' default
        rope = rope.section("full_attention")
    if module == "cohere2":
        added["sliding_window_pattern"] = _window_pattern(fields)
    if module == "gpt2":
        added["n_ctx"] = fields.get("n_positions")
    if module in ("qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe"):
        added["num_experts"] = fields.get("num_local_experts")
    if module == "qwen3_vl_moe":
        added["norm_topk_prob"] = True  # transformers always normalises, and no longer saves the key
    added |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        scaling = values["rope_parameters"]
        scaling = scaling.get("full_attention", scaling)
        added["rope_scaling"] = {"type": rope.get("rope_type"), **scaling}
    elif rope.get("rope_theta"):
        values = {"rope_scaling": None, **values}  # some classes require the key
    if fields.get("text_config"):
        inner = fields.section("text_config")
        # A class hands its language model only `text_config`, yet makers leave some of its keys at the top.
        shared = {
            key: value
            for key, value in values.items()
            if key not in _OUTER_KEYS and not key.endswith("_config") and value is not None
        }
        values = {**values, "text_config": shared | _translated(inner, values["text_config"], module)}
        added["vocab_size"] = inner.get("vocab_size")
    values = {**values, **{k: v for k, v in added.items() if v is not None and values.get(k) is None}}
    return _with_trained_context(values)


def _with_trained_context(values: dict[str, Any]) -> dict[str, Any]:
    """Gives RoPE scaling the trained length that transformers takes. mlx-lm would assume 4,096 or 8,192."""
    scaling, key = values.get("rope_scaling"), "original_max_position_embeddings"
    if not isinstance(scaling, dict) or scaling.get("rope_type", scaling.get("type")) not in _TRAINED_KINDS:
        return values
    if tokens := values.get(key) or scaling.get(key) or values.get("max_position_embeddings"):
        return values | {key: tokens, "rope_scaling": scaling | {key: tokens}}
    return values


def _window_pattern(fields: Fields) -> int | None:
    """The classes of Gemma 3 and Cohere 2 know only that every nth layer sees the whole context."""
    if not isinstance(kinds := fields.get("layer_types"), list):
        return None
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    if not full or full != list(range(full[0], len(kinds), full[0] + 1)):
        raise fields.unsupported("layer_types without full attention at regular intervals")
    return full[0] + 1
