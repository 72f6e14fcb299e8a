"""The comparisons can fail: the self-check catches each planted fault, and so does that of decoding."""

import re
from dataclasses import replace

import mlx.core as mx
import pytest

from mlxserve.ops.metal.registry import KERNELS
from mlxserve.runtime.autotune.self_check import verdicts
from tests.emulator import KernelError
from tests.metal.cases import SHAPE, SINKS, assert_decode_matches_numpy
from tests.metal.faults import FAULTS, KERNEL_SOURCES, with_fault

pytestmark = [pytest.mark.metal, pytest.mark.slow]

RUNNABLE = [
    name for name, fault in FAULTS.items() if not (fault.undefined_on_gpu and mx.metal.is_available())
]
CHECKED_AS = {source.file: kernel.name for kernel in reversed(KERNELS.values()) for source in kernel.sources}
# That comparison has neither a window, drafts nor sinks.
IN_PLAIN_DECODING = [
    name
    for name in RUNNABLE
    if CHECKED_AS[FAULTS[name].kernel] == "attention"
    and FAULTS[name].shape != SINKS
    and name not in ("sees before its window", "no drafts")
]


@pytest.mark.parametrize("name", IN_PLAIN_DECODING)
def test_the_comparison_with_numpy_catches(name, monkeypatch):
    fault = FAULTS[name]
    spec = replace(SHAPE, **fault.shape).spec
    assert_decode_matches_numpy(spec, mx.bfloat16, [5, 301])

    monkeypatch.setattr(mx.fast, "metal_kernel", with_fault(fault))
    with pytest.raises(KernelError if fault.undefined_on_gpu else AssertionError):
        assert_decode_matches_numpy(spec, mx.bfloat16, [5, 301])


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_self_check_catches(name, monkeypatch):
    fault = FAULTS[name]
    assert KERNEL_SOURCES[fault.kernel].count(fault.old) == 1
    monkeypatch.setattr(mx.fast, "metal_kernel", with_fault(fault))
    [(_, reason)] = verdicts(
        replace(SHAPE, **fault.shape), [fault.shape.get("block_types") or CHECKED_AS[fault.kernel]]
    )
    assert re.search("order of threads|outside a buffer" if fault.undefined_on_gpu else "differ from", reason)
