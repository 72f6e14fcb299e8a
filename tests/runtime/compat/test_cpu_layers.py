import sys

import mlx.core as mx
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.runtime.compat.cpu_layers import pack


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
@pytest.mark.parametrize(
    ("rows", "indices"),
    [
        ((2, 5, 1, 1), (2, 5, 3)),
        ((2, 5, 3, 1), (2, 5, 3)),
        ((7, 1), (7,)),
        ((2, 5, 3, 1), (3,)),
        ((3, 4), (3,)),
    ],
)
def test_experts_broadcast_as_mlx_lms_do(rows, indices):
    mx.random.seed(0)
    experts = SwitchLinear(32, 16, 4)
    experts.bias = mx.random.normal(experts.bias.shape)
    x, chosen = mx.random.normal((*rows, 32)), mx.random.randint(0, 4, indices)
    ours, theirs = pack(experts, experts, CpuOps(None, 1), mx.float32)(x, chosen), experts(x, chosen)
    assert ours.shape == theirs.shape
    assert mx.allclose(ours, theirs, atol=1e-4)
