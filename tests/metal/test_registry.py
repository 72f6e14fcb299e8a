"""Every .metal file has one record, and each field of a record is true of the code that runs."""

import collections

import mlx.core as mx
import pytest

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.ops.metal.choice import KernelChoice, Timing
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.registry import KERNELS
from mlxserve.ops.metal.workloads import Bucket
from mlxserve.ops.mlx.ops import MlxBase
from mlxserve.runtime import checkup
from mlxserve.runtime.autotune.self_check import verdicts
from mlxserve.runtime.autotune.timing import time_kernels
from tests.metal.cases import SHAPE, SHAPE_OF
from tests.metal.faults import FAULTS, KERNEL_SOURCES

ALL_FALLBACKS = [fallback for kernel in KERNELS.values() for fallback in kernel.fallbacks]


def test_every_kernel_file_is_described_once():
    sources = {source for kernel in KERNELS.values() for source in kernel.sources}
    assert sorted(source.file for source in sources) == sorted(KERNEL_SOURCES)


def test_every_kernel_file_has_faults_that_run_anywhere():
    counts = collections.Counter(fault.kernel for fault in FAULTS.values() if not fault.undefined_on_gpu)
    assert {kernel for kernel, count in counts.items() if count >= 3} == set(KERNEL_SOURCES)
    assert not [name for name, fault in FAULTS.items() if KERNEL_SOURCES[fault.kernel].count(fault.old) != 1]


def test_every_decoder_has_a_fault():
    assert {name.partition(":")[0] for name in FAULTS} >= set(BLOCK_TYPES)


def test_the_tests_and_doctor_use_shapes_that_every_kernel_fits():
    timed = [name for names in checkup._with_latents(checkup._TIMED_SHAPE).values() for name in names]
    assert sorted(SHAPE_OF) == sorted(timed) == sorted(KERNELS.keys() - BLOCK_TYPES | {"Q4_K", "Q6_K"})


@pytest.mark.metal
@pytest.mark.parametrize("name", [name for name in KERNELS if name not in BLOCK_TYPES])
def test_a_workload_runs_its_sources_if_verified_and_else_its_fallbacks(name, dispatched, monkeypatch):
    kernel, fell_back = KERNELS[name], set()
    for fallback in ALL_FALLBACKS:
        spy = lambda *arguments, op=fallback: fell_back.add(op) or op(*arguments)  # noqa: E731
        monkeypatch.setattr(MlxBase, fallback.__name__, spy)

    def run(verified):
        # Large enough that attention merges partitions and routing sorts its pairs.
        bucket = Bucket(9, 300 if kernel.timed_at_depths else 1)
        x, op = kernel.workload(
            MetalOps(SHAPE.dtype, KernelChoice(frozenset(verified))), SHAPE_OF[name], bucket
        )
        dispatched.clear()
        fell_back.clear()
        mx.eval(op(x))
        return set(dispatched), fell_back

    assert run({name}) == ({source.file for source in kernel.sources}, set())
    assert run(set())[0] == set()
    # A fallback may itself use other kernels.
    others, fallbacks = run(set(KERNELS) - {name})
    assert (others & {source.file for source in kernel.sources}, fallbacks) == (set(), set(kernel.fallbacks))


@pytest.mark.parametrize(
    "use",
    [
        lambda name: list(time_kernels(SHAPE, [name])),
        lambda name: list(verdicts(SHAPE, [name])),
        lambda name: KernelChoice(frozenset({name})),
        lambda name: Timing(name, 1, 1, 1e-5, 1e-5),
    ],
)
def test_an_unknown_name_is_an_error(use):
    with pytest.raises(ValueError, match="no Metal kernel 'matvec'"):
        use("matvec")
