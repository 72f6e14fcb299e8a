"""The part of a plan that is about several ranks: what each holds, and whether one machine is faster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlxserve.checkpoint.footprint import Footprint
from mlxserve.cli.inspection.plan_link import LinkPlan
from mlxserve.core.ranks import Host, RankSettings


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
    """With a profile and no hostfile, the question is about several such Macs."""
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
    """What the busiest machine reads for a token. Ranks on one machine share its memory's bandwidth."""
    sizes = [each.active_weights_bytes + depth_tokens * each.shape.bytes_per_token for each in footprints]
    if ranks is None:
        return sizes[0]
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
