"""Says which part of a model's layers one rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """Names a rank's part of the heads and of the MLPs. Only rank 0 has the vocabulary's matrices."""

    rank: int
    ranks: int
    expert_parallel: bool
    """Whether it has some experts whole, or else a part of each."""

    def part(self, size: int, parts: int | None = None) -> range:
        """Return where its `size` rows or columns lie among `parts`, by default one for each rank."""
        index = self.rank * (parts or self.ranks) // self.ranks
        return range(index * size, (index + 1) * size)

    def held_experts(self, experts: int) -> range | None:
        return self.part(experts // self.ranks) if self.expert_parallel else None
