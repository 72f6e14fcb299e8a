"""Which numbers of ranks a model can be split over, and the smaller model that each rank then runs."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.checkpoint.opening import needs_own_decoder
from mlxserve.checkpoint.shard import Shard
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.sizing.weight_sizes import group_size_for

_ONE_RANK = "Leave out --tensor-parallel-size and --hostfile."


def cannot_split_compat(config: CompatConfig) -> UserError:
    return needs_own_decoder("Running on several ranks", config, _ONE_RANK)


def rank_config(
    config: ModelConfig, tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings, rank: int
) -> ModelConfig:
    """The config itself, unless the settings ask for several ranks."""
    if settings.ranks is None:
        return config
    size, whole_experts, moe = settings.ranks.size, settings.ranks.expert_parallel, config.moe
    if config.hybrid:
        raise UserError(f"Several ranks cannot share a model with recurrent layers. {_ONE_RANK}")
    if whole_experts and moe is None:
        raise UserError("This model has no experts. Leave out --enable-expert-parallel.")
    _require_divisible(config, size, whole_experts, _group_size(config, tensors, settings))
    kv_parts = min(size, config.kv_heads)
    return replace(
        config,
        query_heads=config.query_heads // size,
        kv_heads=config.kv_heads // kv_parts,
        intermediate_size=config.intermediate_size // size,
        moe=replace(moe, width=moe.width // size) if moe and not whole_experts else moe,
        shard=Shard(rank, size, whole_experts, kv_parts),
    )


def _require_divisible(config: ModelConfig, size: int, whole_experts: bool, group_size: int) -> None:
    if (obstacle := _obstacle(config, size, whole_experts, group_size)) is None:
        return

    def sizes(whole_experts: bool) -> list[int]:
        candidates = range(1, config.query_heads + 1)
        return [each for each in candidates if not _obstacle(config, each, whole_experts, group_size)]

    advice = f"The sizes that divide it are {', '.join(map(str, sizes(whole_experts)))}."
    if config.moe and size in sizes(not whole_experts):
        advice += f" Or {'leave out' if whole_experts else 'add'} --enable-expert-parallel."
    raise UserError(f"This model cannot be split over {size} ranks, because of {obstacle}. {advice}")


def _obstacle(config: ModelConfig, size: int, whole_experts: bool, group_size: int) -> str | None:
    moe = config.moe
    if config.query_heads % size:
        return f"its {config.query_heads} attention heads"
    if config.kv_heads % size and size % config.kv_heads:
        return f"its {config.kv_heads} KV heads"
    if moe and whole_experts and moe.experts % size:
        return f"its {moe.experts} experts"
    widths = {"attention": config.query_heads * config.head_size}
    if moe is None or not all(map(moe.is_sparse, range(config.layers))):
        widths["MLP"] = config.intermediate_size
    if moe and not whole_experts:
        widths["expert"] = moe.width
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
    if config.affine:
        sizes += [each.group_size for each in config.affine.formats]
    if settings.quantize_bits or config.fp8_block:
        sizes.append(group_size_for(config.hidden_size) or 1)
    return max(sizes, default=1)
