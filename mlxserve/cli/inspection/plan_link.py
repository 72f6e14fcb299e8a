"""What the link between the ranks costs a token, by calculation from assumed figures."""

from dataclasses import dataclass
from typing import NamedTuple

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.core.ranks import GATHERED_BYTES, RankSettings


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
    """For one client's decoding."""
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
    collectives = 2 * config.layers + 1
    return LinkPlan(medium.name, collectives, size_bytes, seconds, collectives * seconds)
