"""Timing kernels against their fallbacks, keeping the result, and choosing by it."""

import itertools
import json
import platform
from dataclasses import asdict, replace

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.ops.base import Span
from mlxserve.ops.metal.choice import KernelChoice, Timing
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.registry import ATTENTION, KERNELS, ROUTE, SWIGLU
from mlxserve.runtime import backend, checkup
from mlxserve.runtime import checkup as probe_model
from mlxserve.runtime.autotune import timing as kernel_timing
from mlxserve.runtime.autotune import tuning
from tests.metal.cases import SHAPE, SHAPE_OF
from tests.runtime.support import UnwiredGpu

pytestmark = pytest.mark.metal

TIMINGS = (
    Timing("attention", 1, 256, 2e-5, 1e-5),
    Timing("attention", 1, 2048, 2e-5, 4e-5),
    Timing("attention", 16, 256, 2e-5, 9e-5),
    Timing("swiglu", 1, 1, 1e-5, 0.95e-5),
)


@pytest.fixture
def children(monkeypatch):
    """The kernels that each child was asked to time. Every child reports TIMINGS."""
    asked = []

    def run_child(module, task, shape, kernels, limit_seconds):
        asked.append(list(kernels))
        return [asdict(timing) for timing in TIMINGS], None

    monkeypatch.setattr(tuning, "run_child", run_child)
    return asked


def tuned(home, shape=SHAPE, chip="M0"):
    return tuning.tuned(shape, KERNELS, chip, "a model", home)


@pytest.mark.slow
@pytest.mark.parametrize("int8_kv", [False, True])
def test_both_sides_really_run_in_turns_and_the_best_round_counts(int8_kv, monkeypatch, request):
    for name, value in {
        "DECODE_ROWS": (1,),
        "PREFILL_ROWS": 9,
        "DEPTHS_TOKENS": (40,),
        "CALLS": 2,
        "ROUNDS": 2,
    }.items():
        monkeypatch.setattr(kernel_timing, name, value)
    # Kernel, fallback, kernel, fallback: the first round is slow, as compiling makes it.
    readings = itertools.cycle([0, 50, 0, 90, 0, 6, 0, 4])
    make_kernel, events = mx.fast.metal_kernel, []

    def recording(**definition):
        kernel = make_kernel(**definition)
        return lambda **call: events.append(f" {definition['name']} ") or kernel(**call)

    monkeypatch.setattr(mx.fast, "metal_kernel", recording)
    mx.disable_compile()  # a replayed trace would launch its kernel without calling the recorder
    request.addfinalizer(mx.enable_compile)
    timings = [
        timing
        for name, shape in SHAPE_OF.items()
        for timing in kernel_timing.time_kernels(
            replace(shape, int8_kv=int8_kv), [name], lambda: events.append("|") or next(readings)
        )
    ]
    assert {timing.kernel for timing in timings} == SHAPE_OF.keys() - {"Q6_K"}  # nothing could take its place
    assert {(timing.kernel_seconds, timing.twin_seconds) for timing in timings} == {(3, 2)}
    # A fallback may use other kernels.
    own_files = [
        {source.file for source in KERNELS[each.kernel].sources} for each in timings for _ in range(4)
    ]
    parts = "".join(events).split("|")[1::2]
    ran_kernels = [
        bool(files.intersection(part.split())) for files, part in zip(own_files, parts, strict=True)
    ]
    assert ran_kernels == [True, False] * 2 * len(timings)


def test_no_bucket_takes_much_memory():
    wide = replace(SHAPE, query_heads=32, kv_heads=32, head_size=128)
    assert max(rows * depth for rows, depth, _ in kernel_timing.buckets(ATTENTION, wide)) == 16384


def test_a_step_goes_by_the_nearest_timing():
    ops = MetalOps(mx.float32, KernelChoice(timings=TIMINGS))

    def is_paged(rows, depth):
        return ops.plan(SHAPE.spec, [Span(depth, 1, np.zeros(4000, np.int32))] * rows).decode is not None

    assert [is_paged(1, depth) for depth in (0, 600, 900, 100_000)] == [False, False, True, True]
    assert [is_paged(rows, 100) for rows in (3, 5, 64)] == [False, True, True]
    assert ops.choice.uses(SWIGLU, 1)  # the fallback's lead is within the noise
    assert ops.choice.uses(ROUTE, 1)


def test_timings_are_made_once_for_each_machine_software_and_shape(tmp_path, children, monkeypatch):
    assert tuned(tmp_path).timings == tuned(tmp_path).timings == TIMINGS
    assert len(children) == 1
    tuned(tmp_path, chip="M9")
    tuned(tmp_path, replace(SHAPE, int8_kv=True))
    assert len(tuning.stored_tunings("M0", tmp_path)) == 2
    for owner, name in ((platform, "version"), (tuning.metadata, "version"), (tuning, "sources_digest")):
        monkeypatch.setattr(owner, name, lambda *_: "newer")
        assert not tuning.stored_tunings("M0", tmp_path)
        tuned(tmp_path)
    monkeypatch.setattr(tuning, "__version__", "newer")
    assert not tuning.stored_tunings("M0", tmp_path)
    tuned(tmp_path)
    assert len(children) == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"rows": 16', '"rows": 0'),
        lambda text: text.replace('"rows": 16', '"rows": "16"'),
        lambda text: text.replace('"kernel": "swiglu"', '"kernel": "retired"'),
        lambda text: json.dumps(json.loads(text) | {"timings": None}),
    ],
)
def test_a_damaged_file_costs_one_more_timing(damage, tmp_path, children):
    tuned(tmp_path)
    [path] = (tmp_path / tuning.FOLDER).iterdir()
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert not tuning.stored_tunings("M0", tmp_path)
    assert tuned(tmp_path).timings == tuned(tmp_path).timings == TIMINGS
    assert len(children) == 2


def test_a_folder_that_cannot_be_written_costs_only_the_timing(tmp_path, children, caplog):
    (tmp_path / tuning.FOLDER).write_text("a file")
    assert tuned(tmp_path).timings == TIMINGS
    assert "cannot be saved" in caplog.text
    assert not tuning.stored_tunings("M0", tmp_path)


def test_a_hang_leaves_the_kernels_in_use_and_is_not_repeated(tmp_path, child_kernel, monkeypatch):
    child_kernel("lambda **_: time.sleep(600)")
    monkeypatch.setattr(tuning, "TIME_LIMIT_SECONDS", 1)
    assert KernelChoice(timings=tuned(tmp_path).timings).uses(ATTENTION, 1)
    monkeypatch.delattr(tuning, "run_child")
    check = checkup.choice_check([tuned(tmp_path)], tmp_path)
    assert check.status == "warning"
    assert "did not finish in 1 s" in check.detail


def chosen(tmp_path, attention):
    settings = EngineSettings(tmp_path, sharing=SharingSettings(home=tmp_path), attention=attention)
    return backend.choose_backend(UnwiredGpu.info, probe_model.CONFIG, mx.bfloat16, settings)


def test_a_kernel_that_fails_its_check_is_neither_timed_nor_used(tmp_path, children, monkeypatch, caplog):
    monkeypatch.setattr(backend, "check_kernels", lambda shape: {"rotate": "it is wrong"})
    found = chosen(tmp_path, "auto")
    assert children == [["attention", "swiglu", "top_k", "top_p"]]
    assert found.ops.choice == KernelChoice(frozenset(children[0]), TIMINGS)
    assert "self-check failed for rotate" in found.note
    assert "The rotate kernel gives way to plain MLX: it is wrong." in caplog.text


def test_the_flag_overrides_check_and_timing(tmp_path, children, monkeypatch):
    monkeypatch.delattr(backend, "check_kernels")
    assert chosen(tmp_path, "kernel").ops.choice == KernelChoice()
    assert chosen(tmp_path, "gather").ops.backend == "mlx"
    assert not children
