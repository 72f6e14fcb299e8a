"""The comparisons can fail: each planted fault is caught by the tests' one and by the self-check."""

import collections
import re

import mlx.core as mx
import pytest

from mlxserve.runtime.self_check import check_kernels
from tests.emulator import KernelError
from tests.metal.cases import assert_decode_matches_numpy, make_spec
from tests.metal.faults import FAULTS, KERNEL_SOURCES, with_fault

pytestmark = pytest.mark.metal

SPEC = make_spec(group=3, page_tokens=32)
RUNNABLE = [
    name for name, fault in FAULTS.items() if not (fault.undefined_on_gpu and mx.metal.is_available())
]


def test_every_kernel_file_has_faults_that_run_anywhere():
    counts = collections.Counter(fault.kernel for fault in FAULTS.values() if not fault.undefined_on_gpu)
    assert {kernel for kernel, count in counts.items() if count >= 3} == set(KERNEL_SOURCES)


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_comparison_with_numpy_catches(name, monkeypatch):
    fault = FAULTS[name]
    assert KERNEL_SOURCES[fault.kernel].count(fault.old) == 1
    assert_decode_matches_numpy(SPEC, mx.bfloat16, [5, 301])

    monkeypatch.setattr(mx.fast, "metal_kernel", with_fault(fault))
    with pytest.raises(KernelError if fault.undefined_on_gpu else AssertionError):
        assert_decode_matches_numpy(SPEC, mx.bfloat16, [5, 301])


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_self_check_catches(name, child_kernel):
    child_kernel(f"with_fault(FAULTS[{name!r}])")
    symptom = "order of threads|outside a buffer" if FAULTS[name].undefined_on_gpu else "differ from"
    assert re.search(symptom, check_kernels(SPEC, mx.bfloat16))
