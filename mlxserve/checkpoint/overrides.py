"""Reads a model's config with the user's changes to it, which `--hf-overrides` gives."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.json_config import parse_rope
from mlxserve.checkpoint.layer_spec import AttentionConfig, RopeConfig
from mlxserve.core.errors import UserError

_FLAG = "--hf-overrides"
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_GGUF_KEYS = (*_ROPE_KEYS, "max_position_embeddings")


def read_model_config(folder: Path, overrides: str | None = None) -> tuple[dict[str, Any], str]:
    """Return the values of config.json under `overrides`, a JSON object, and what errors call them."""
    path = folder / "config.json"
    if not overrides:
        return read_json(path), str(path)
    return _overridden(read_json(path), json.loads(overrides)), f"{path} with {_FLAG}"


def _yarn_tokens(changes: Mapping[str, Any]) -> int:
    """Return the context that an overriding YaRN reaches, or 0. Model cards count on it, as vLLM does."""
    fields, trained = Fields(changes, _FLAG), "original_max_position_embeddings"
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor") and rope.get(trained):
        return int(rope.number("factor") * rope.number(trained))
    return 0


def _overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` so that no other spelling of a setting, left over from the file, can outrank them."""
    result = {**values, **changes}
    if isinstance(tokens := values.get(key := "max_position_embeddings"), int) and key not in changes:
        result[key] = max(tokens, _yarn_tokens(changes))
    if isinstance(inner := values.get("text_config"), dict):
        inner_changes = changes.get("text_config") or {}
        if not isinstance(inner_changes, dict):
            raise UserError(f"{_FLAG}: text_config must be a JSON object. Put its settings in braces.")
        # A model with a vision tower reads the language model's settings from here.
        outer = {key: value for key, value in changes.items() if key in inner or key in _GGUF_KEYS}
        result["text_config"] = _overridden(inner, outer | inner_changes)
    stored = values.get("rope_parameters")
    if isinstance(given := changes.get("rope_parameters"), dict):
        result["rope_scaling"] = changes.get("rope_scaling")
        if isinstance(stored, dict):
            kinds = ("rope_type", "type") if "type" in given else ()
            result["rope_parameters"] = {key: stored[key] for key in stored if key not in kinds} | given
    if "rope_theta" in changes and isinstance(result.get("rope_parameters"), dict):
        parameters, theta = result["rope_parameters"], {"rope_theta": changes["rope_theta"]}
        # Where each kind of layer has its own, this key stands for that of the layers without a window.
        full = parameters.get("full_attention")
        result["rope_parameters"] = parameters | (
            {"full_attention": full | theta} if isinstance(full, dict) else theta
        )
    return result


def override_gguf(config: ModelConfig, overrides: str | None) -> ModelConfig:
    """Apply the overrides that a GGUF model can take, since its tensors fix the rest."""
    changes = json.loads(overrides or "{}")
    if others := [key for key in changes if key not in _GGUF_KEYS]:
        raise UserError(
            f"{_FLAG} cannot set {others[0]!r:.60} in a GGUF model. It takes {', '.join(_GGUF_KEYS)}."
        )
    reach_tokens = max(config.max_position_embeddings, _yarn_tokens(changes))
    context_tokens = Fields(changes, _FLAG).count("max_position_embeddings", reach_tokens)

    def overridden_rope(attention: AttentionConfig) -> RopeConfig:
        rope = parse_rope(Fields({"rope_theta": attention.rope.theta} | changes, _FLAG), context_tokens)
        if not changes.keys() & {"rope_scaling", "rope_parameters"}:
            return replace(attention.rope, theta=rope.theta)
        # The file keeps its scaling in other terms than a config's, so the two cannot be merged.
        if attention.rope != RopeConfig(attention.rope.theta) or attention.query_scaling:
            raise UserError(
                f"{_FLAG} cannot change the RoPE scaling of a GGUF model that has its own. Leave it out, or "
                "use the model's safetensors."
            )
        return rope

    return replace(config.with_rope(overridden_rope), max_position_embeddings=context_tokens)
