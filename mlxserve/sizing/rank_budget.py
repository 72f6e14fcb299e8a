"""Finds the KV pool that several ranks can all afford. Each holds its heads of every page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlxserve.checkpoint.mtp import Headers
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import Budget, PoolShape
from mlxserve.core.ranks import RankSettings
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.sizing.footprint import Footprint, estimate_footprint, shared_budget
from mlxserve.sizing.splitting import rank_config


@dataclass(frozen=True)
class RankMemory:
    """Gives what one rank needs, and what its machine has."""

    footprint: Footprint
    device: DeviceInfo
    limit_bytes: int
    siblings: Sequence[Footprint] = ()
    """The server's other models, as far as they are beside this rank."""


def rank_footprint(
    model: Headers, settings: EngineSettings, device: DeviceInfo, rank: int, draft: Headers | None = None
) -> Footprint:
    """Return what one rank will need. Only rank 0 runs a draft model."""
    config, tensors = model
    share = rank_config(config, tensors, settings, rank)
    return estimate_footprint(share, tensors, settings, device, None if rank else draft)


def machine_budget(ranks: RankSettings, members: Sequence[RankMemory], rank: int) -> Budget:
    """Return the budget of the machine that `rank` is on. That of rank 0 also has the front process."""
    held = {each: [members[each].footprint, *members[each].siblings] for each in ranks.beside(rank)}
    limit_bytes = min(members[each].limit_bytes for each in held)
    first = shared_budget(held.pop(0), limit_bytes) if 0 in held else Budget(limit_bytes, 0)
    others = [footprint for footprints in held.values() for footprint in footprints]
    return Budget(
        limit_bytes,
        first.weights_bytes + sum(each.weights_bytes for each in others),
        first.scratch_bytes + sum(each.scratch_bytes for each in others),
        first.process_bytes + sum(each.engine_process_bytes for each in others),
    )


def tightest_pages(ranks: RankSettings, members: Sequence[RankMemory], kv_bytes: int | None) -> int:
    """Return the most pages that every machine can hold. `kv_bytes` bounds the pool of each rank."""
    pages = []
    for rank in sorted({ranks.beside(rank)[0] for rank in range(ranks.size)}):
        shapes = [members[each].footprint.shape for each in ranks.beside(rank)]
        budget, wanted_bytes = machine_budget(ranks, members, rank), kv_bytes and kv_bytes * len(shapes)
        try:
            pages.append(budget.capacity_pages(_together(shapes), wanted_bytes, members[rank].device))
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
