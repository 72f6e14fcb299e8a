"""Plans for several ranks: what each holds, what their link costs, and whether one would be faster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.core.ranks import GATHERED_BYTES, Host, RankSettings
from mlxserve.sizing.footprint import Footprint


class _Medium(NamedTuple):
    name: str
    hop_seconds: float
    bytes_per_second: float


_LOOPBACK = _Medium("TCP on one machine", 80e-6, 1e9)
_TCP = _Medium("TCP over Thunderbolt", 200e-6, 2e9)
_RDMA = _Medium("RDMA over Thunderbolt", 20e-6, 3.5e9)
# Collectives run on the CPU, so the GPU stops for each and starts again. The figure is what a user
# of MLX measured with its default fence (ml-explore/mlx#4438).
_GPU_PAUSE_SECONDS = 180e-6


@dataclass(frozen=True)
class LinkPlan:
    medium: str
    collectives_per_step: int
    collective_bytes: int
    """For each token of a step."""
    calculated_collective_seconds: float
    calculated_token_seconds: float


def plan_link(config: ModelConfig, ranks: RankSettings, element_bytes: int, is_gpu: bool) -> LinkPlan:
    """Work out what the link between the ranks costs while one client decodes."""
    is_local = len(ranks.beside(0)) == ranks.size
    medium = _RDMA if ranks.backend != "ring" else _LOOPBACK if is_local else _TCP
    size_bytes, neighbours = config.hidden_size * element_bytes, ranks.size - 1
    if ranks.backend == "jaccl":  # a mesh
        hops, hop_bytes = 1, size_bytes
    elif ranks.backend == "ring" and size_bytes <= GATHERED_BYTES:
        hops, hop_bytes = neighbours, size_bytes
    else:
        hops, hop_bytes = 2 * neighbours, size_bytes // ranks.size
    seconds = hops * (medium.hop_seconds + hop_bytes / medium.bytes_per_second) + is_gpu * _GPU_PAUSE_SECONDS
    # Two in each layer, and one for the embeddings.
    collectives = 2 * len(config.layers) + 1
    return LinkPlan(medium.name, collectives, size_bytes, seconds, collectives * seconds)


@dataclass(frozen=True)
class RankPlan:
    rank: int
    host: str
    weights_bytes: int
    scratch_bytes: int
    process_bytes: int
    kv_bytes_per_token: int
    kv_capacity_bytes: int


@dataclass(frozen=True)
class OneRank:
    """The same model without the flags for several ranks."""

    fits: bool
    calculated_decode_ceiling: float | None
    is_faster: bool | None
    break_even_collective_seconds: float | None
    """Several ranks are faster if a collective takes less."""


def on_separate_macs(ranks: RankSettings) -> RankSettings:
    """Put each rank on a Mac of its own, which is what --machine without a hostfile asks about."""
    return replace(ranks, hosts=tuple(Host(f"mac{rank + 1}") for rank in range(ranks.size)))


def plan_ranks(ranks: RankSettings, footprints: Sequence[Footprint], pages: int) -> list[RankPlan]:
    return [
        RankPlan(
            rank,
            host.name,
            each.weights_bytes,
            each.scratch_bytes,
            each.engine_process_bytes,
            each.shape.bytes_per_token,
            pages * each.shape.page_bytes,
        )
        for rank, (host, each) in enumerate(zip(ranks.hosts, footprints, strict=True))
    ]


def read_bytes(ranks: RankSettings | None, footprints: Sequence[Footprint], depth_tokens: int) -> int:
    """Return what the busiest machine reads for a token. Ranks on one machine share its bandwidth."""
    sizes = [each.active_weights_bytes + depth_tokens * each.shape.bytes_per_token for each in footprints]
    if ranks is None:
        window = footprints[0].limits.window
        return sizes[0] + (min(depth_tokens, window.tokens) * window.bytes_per_token if window else 0)
    return max(sum(sizes[each] for each in ranks.beside(rank)) for rank in range(ranks.size))


def compare_with_one(
    whole: Footprint, limit_bytes: int, split_read_bytes: int, link: LinkPlan, bandwidth: int | None
) -> OneRank:
    fits = whole.budget(limit_bytes).free_bytes >= whole.shape.charged_page_bytes
    if not fits or bandwidth is None:
        return OneRank(fits, None, None, None)
    saved_seconds = max(whole.active_weights_bytes - split_read_bytes, 0) / bandwidth
    return OneRank(
        fits,
        calculated_decode_ceiling=round(bandwidth / whole.active_weights_bytes, 1),
        is_faster=saved_seconds < link.calculated_token_seconds,
        break_even_collective_seconds=saved_seconds / link.collectives_per_step,
    )
