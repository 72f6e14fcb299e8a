"""The comparisons can fail: the self-check catches each planted fault, and so does that of decoding."""

import collections
import re
from dataclasses import replace

import mlx.core as mx
import pytest

from mlxserve.runtime.autotune.self_check import verdicts
from tests.emulator import KernelError
from tests.metal.cases import SHAPE, assert_decode_matches_numpy
from tests.metal.faults import FAULTS, KERNEL_SOURCES, with_fault

pytestmark = [pytest.mark.metal, pytest.mark.slow]

RUNNABLE = [
    name for name, fault in FAULTS.items() if not (fault.undefined_on_gpu and mx.metal.is_available())
]
CHECKED_AS = {
    "paged_decode": "attention",
    "merge_partitions": "attention",
    "rotate_heads": "rotate",
    "swiglu": "swiglu",
    "route_experts": "route",
    "sort_pairs": "route",
    "combine_experts": "combine",
    "top_scores": "top_k",
    "delta_inputs": "delta",
    "gated_norm": "delta",
}


def test_every_kernel_file_has_faults_that_run_anywhere():
    counts = collections.Counter(fault.kernel for fault in FAULTS.values() if not fault.undefined_on_gpu)
    assert {kernel for kernel, count in counts.items() if count >= 3} == set(KERNEL_SOURCES)


@pytest.mark.parametrize(
    "name", [name for name in RUNNABLE if CHECKED_AS[FAULTS[name].kernel] == "attention"]
)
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
    [(_, reason)] = verdicts(replace(SHAPE, **fault.shape), [CHECKED_AS[fault.kernel]])
    assert re.search("order of threads|outside a buffer" if fault.undefined_on_gpu else "differ from", reason)
