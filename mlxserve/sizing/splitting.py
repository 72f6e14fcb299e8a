"""Splits a model's layer specs over ranks, into the smaller model that each rank runs."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.encoder import EncoderConfig
from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.checkpoint.layer_spec import AttentionConfig, LayerSpec, MoeConfig
from mlxserve.checkpoint.opening import needs_own_decoder
from mlxserve.checkpoint.shard import Shard
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.sizing.weight_sizes import group_size_for

_ONE_RANK = "Leave out --tensor-parallel-size and --hostfile."


def cannot_split_compat(config: CompatConfig | EncoderConfig) -> UserError:
    return needs_own_decoder("Running on several ranks", config, _ONE_RANK)


def rank_config(
    config: ModelConfig, tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings, rank: int
) -> ModelConfig:
    """Return one rank's model, which is the whole one unless the settings ask for several ranks."""
    if settings.ranks is None:
        return config
    size, whole_experts = settings.ranks.size, settings.ranks.expert_parallel
    if lacking := next(filter(None, map(_unsplittable, config.layers)), None):
        raise UserError(f"Several ranks cannot share a model with {lacking}. {_ONE_RANK}")
    if whole_experts and not config.moes:
        raise UserError("This model has no experts. Leave out --enable-expert-parallel.")
    _require_divisible(config, size, whole_experts, _group_size(config, tensors, settings))
    layers = tuple(_split(layer, size, whole_experts) for layer in config.layers)
    return replace(config, layers=layers, shard=Shard(rank, size, whole_experts))


def _unsplittable(layer: LayerSpec) -> str | None:
    """Name what a layer has that the ranks' sum does not serve."""
    attention = layer.mixer
    if not isinstance(attention, AttentionConfig):
        return "recurrent layers"
    features = {
        "sliding windows": attention.window_tokens,
        "latent attention": attention.latent,
        "attention sinks": attention.sinks,
        "norms after its blocks": layer.output_norms,
    }
    return next((name for name, is_present in features.items() if is_present), None)


def _split(layer: LayerSpec, size: int, whole_experts: bool) -> LayerSpec:
    attention, mlp = layer.mixer, layer.mlp
    assert isinstance(attention, AttentionConfig)
    kv_parts = min(size, attention.kv_heads)
    attention = replace(
        attention,
        query_heads=attention.query_heads // size,
        kv_heads=attention.kv_heads // kv_parts,
        kv_parts=kv_parts,
    )
    if not (whole_experts and isinstance(mlp, MoeConfig)):
        mlp = replace(mlp, width=mlp.width // size)
    return replace(layer, mixer=attention, mlp=mlp)


def _require_divisible(config: ModelConfig, size: int, whole_experts: bool, group_size: int) -> None:
    if (obstacle := _obstacle(config, size, whole_experts, group_size)) is None:
        return

    def sizes(whole_experts: bool) -> list[int]:
        candidates = range(1, min(attention.query_heads for attention in config.attentions) + 1)
        return [each for each in candidates if not _obstacle(config, each, whole_experts, group_size)]

    advice = f"The sizes that divide it are {', '.join(map(str, sizes(whole_experts)))}."
    if config.moes and size in sizes(not whole_experts):
        advice += f" Or {'leave out' if whole_experts else 'add'} --enable-expert-parallel."
    raise UserError(f"This model cannot be split over {size} ranks, because of {obstacle}. {advice}")


def _obstacle(config: ModelConfig, size: int, whole_experts: bool, group_size: int) -> str | None:
    """Return what keeps the first layer that cannot be split from being split."""
    obstacles = (_layer_obstacle(layer, size, whole_experts, group_size) for layer in config.layers)
    return next(filter(None, obstacles), None)


def _layer_obstacle(layer: LayerSpec, size: int, whole_experts: bool, group_size: int) -> str | None:
    attention, mlp = layer.mixer, layer.mlp
    assert isinstance(attention, AttentionConfig)
    if attention.query_heads % size:
        return f"its {attention.query_heads} attention heads"
    if attention.kv_heads % size and size % attention.kv_heads:
        return f"its {attention.kv_heads} KV heads"
    widths = {"attention": attention.query_size}
    if not isinstance(mlp, MoeConfig):
        widths["MLP"] = mlp.width
    elif not whole_experts:
        widths["expert"] = mlp.width
    elif mlp.experts % size:
        return f"its {mlp.experts} experts"
    for name, width in widths.items():
        unit = math.gcd(width, group_size)
        if width % (size * unit):
            return f"its {name} width of {width}" + (f", quantised in groups of {unit}" if unit > 1 else "")
    return None


def _group_size(
    config: ModelConfig, tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings
) -> int:
    """A cut through a row must not go through a group, whose weights share a scale."""
    sizes = [
        LOADED_FORMATS[e.dtype].group_size for e in (tensors or {}).values() if e.dtype in LOADED_FORMATS
    ]
    if config.scheme:
        sizes += [each.group_size for each in config.scheme.formats]
    if settings.quantize_bits or config.fp8_block:
        sizes.append(group_size_for(config.hidden_size) or 1)
    return max(sizes, default=1)
