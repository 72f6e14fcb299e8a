"""Shared by the tests of memory estimates."""

from mlxserve.ops.cpu.ops import CpuOps


class CountingCpuOps(CpuOps):
    """The estimate is of MLX's format. Packing drops the biases of centred matrices, and widens a bias."""

    packing_bytes = 0

    def load_linear(self, parts):
        linear = super().load_linear(parts)
        self.packing_bytes += linear.nbytes - sum(part.nbytes for part in parts)
        return linear
