from dataclasses import replace

import pytest

from mlxserve.ops.metal.registry import usable_kernels
from mlxserve.runtime.autotune import self_check
from mlxserve.runtime.autotune.self_check import check_kernels, verdicts
from tests.metal.cases import LATENT, SHAPE, SINKS, WIDE

pytestmark = pytest.mark.metal


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype_name": "float32", "query_heads": 9, "kv_heads": 3, "qk_norm": False, "vocab_size": 40},
        {"query_heads": 8, "kv_heads": 1, "head_size": 128, "int8_kv": True, "vocab_size": 151936}
        | {"delta_sizes": "1 3 128 128 4"},
        {"dtype_name": "float16", "query_heads": 16, "kv_heads": 1, "head_size": 256, "page_tokens": 256}
        | {"experts": 4, "top_k": 2, "normalize": False, "adds_residual": False},
        SINKS,
        WIDE | {"has_own_kv": False, "fp4_mode": "nvfp4"},
        LATENT | {"int8_kv": True},
    ],
)
def test_correct_kernels_pass(changes):
    kernels = usable_kernels(shape := replace(SHAPE, **changes))
    assert len(kernels) >= 10
    assert dict(verdicts(shape, kernels)) == dict.fromkeys(kernels)


def test_a_kernel_that_does_not_compile_fails_alone(child_kernel):
    child_kernel("with_fault(Fault('merge_partitions', 'simd_max', 'no_such_function'))")
    [(kernel, reason)] = check_kernels(SHAPE).items()
    assert kernel == "attention"
    assert "no_such_function" in reason
    assert reason.isprintable()


@pytest.mark.parametrize(
    ("ending", "symptom"),
    [("os.kill(os.getpid(), signal.SIGKILL)", "crashed (Killed"), ("os._exit(3)", "status 3")],
)
def test_a_crash_fails_what_was_not_yet_proved(ending, symptom, child_kernel):
    child_kernel(f"lambda **k: (lambda **_: {ending}) if k['name'] == 'swiglu' else working_kernel(**k)")
    failures = check_kernels(replace(SHAPE, query_heads=17, kv_heads=1))
    assert list(failures) == [
        "swiglu",
        "route",
        "combine",
        "top_k",
        "delta",
        "delta_step",
        "experts",
        "top_p",
    ]
    assert all(symptom in reason for reason in failures.values())


def test_a_hang_gives_a_reason(child_kernel, monkeypatch):
    child_kernel("lambda **_: time.sleep(600)")
    monkeypatch.setattr(self_check, "TIME_LIMIT_SECONDS", 1.5)
    assert check_kernels(SHAPE) == dict.fromkeys(
        usable_kernels(SHAPE), "the kernel check did not finish in 1.5 s"
    )


def test_only_kernels_that_a_model_can_use_are_checked():
    assert usable_kernels(replace(SHAPE, head_size=80, experts=0, top_k=0, delta_sizes="")) == (
        "swiglu",
        "top_k",
        "top_p",
    )
    assert "route" not in usable_kernels(replace(SHAPE, top_k=33))


def test_modules_in_the_working_directory_are_not_imported(child_kernel, tmp_path_factory, monkeypatch):
    child_kernel("working_kernel")
    folder = tmp_path_factory.mktemp("user")
    (folder / "numpy.py").write_text("raise SystemExit('a script of the user, not NumPy')")
    monkeypatch.chdir(folder)
    assert check_kernels(SHAPE) == {}
