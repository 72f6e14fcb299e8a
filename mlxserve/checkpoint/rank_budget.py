"""The KV pool that several ranks can all afford. Each holds its heads of every page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlxserve.checkpoint.footprint import Footprint, Headers, estimate_footprint, shared_budget
from mlxserve.checkpoint.splitting import rank_config
from mlxserve.core.budget import Budget, PoolShape
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import RankSettings
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo


@dataclass(frozen=True)
class RankMemory:
    footprint: Footprint
    device: DeviceInfo
    limit_bytes: int


def rank_footprint(
    model: Headers, settings: EngineSettings, device: DeviceInfo, rank: int, draft: Headers | None = None
) -> Footprint:
    """Only rank 0 runs a draft model."""
    config, tensors = model
    share = rank_config(config, tensors, settings, rank)
    return estimate_footprint(share, tensors, settings, device, None if rank else draft)


def machine_budget(
    ranks: RankSettings, members: Sequence[RankMemory], rank: int, siblings: Sequence[Footprint] = ()
) -> Budget:
    """Of the machine that `rank` is on. That of rank 0 also has the front process and the other models."""
    beside = ranks.beside(rank)
    footprints = [members[each].footprint for each in beside]
    limit_bytes = min(members[each].limit_bytes for each in beside)
    budget = shared_budget([footprints[0], *siblings], limit_bytes) if 0 in beside else Budget(limit_bytes, 0)
    others = footprints[1:] if 0 in beside else footprints
    return Budget(
        limit_bytes,
        budget.weights_bytes + sum(each.weights_bytes for each in others),
        budget.scratch_bytes + sum(each.scratch_bytes for each in others),
        budget.process_bytes + sum(each.engine_process_bytes for each in others),
    )


def tightest_pages(
    ranks: RankSettings,
    members: Sequence[RankMemory],
    kv_bytes: int | None,
    siblings: Sequence[Footprint] = (),
) -> int:
    """`kv_bytes` bounds the pool of each rank."""
    pages = []
    for rank in sorted({ranks.beside(rank)[0] for rank in range(ranks.size)}):
        shapes = [members[each].footprint.shape for each in ranks.beside(rank)]
        budget = machine_budget(ranks, members, rank, siblings)
        try:
            pages.append(
                budget.capacity_pages(
                    _together(shapes), kv_bytes and kv_bytes * len(shapes), members[rank].device
                )
            )
        except UserError as error:
            raise UserError(f"For {ranks.label(rank)}: {error}") from None
    return min(pages)


def _together(shapes: Sequence[PoolShape]) -> PoolShape:
    most_bytes = shapes[0].max_layer_bytes
    return replace(
        shapes[0],
        bytes_per_token=sum(shape.bytes_per_token for shape in shapes),
        max_layer_bytes=most_bytes and most_bytes * len(shapes),
    )
