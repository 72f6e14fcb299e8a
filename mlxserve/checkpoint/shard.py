"""One rank's share of a model's layers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """Each rank has its part of the heads and of the MLPs. Only rank 0 has the vocabulary's matrices."""

    rank: int
    ranks: int
    expert_parallel: bool
    """Whether it has some experts whole, or else a part of each."""

    def part(self, size: int, parts: int | None = None) -> range:
        """Where its `size` rows or columns lie among those of all `parts`, by default one for each rank."""
        index = self.rank * (parts or self.ranks) // self.ranks
        return range(index * size, (index + 1) * size)

    def held_experts(self, experts: int) -> range | None:
        return self.part(experts // self.ranks) if self.expert_parallel else None
