import mlx.core as mx
import pytest

from mlxserve.runtime import self_check
from mlxserve.runtime.self_check import check_kernels
from tests.metal.cases import make_spec

pytestmark = pytest.mark.metal


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (make_spec(group=3, kv_heads=3), mx.float32),
        (make_spec(group=8, kv_heads=4, head_size=128, page_tokens=32), mx.bfloat16),
        (make_spec(group=8, kv_heads=1, head_size=128, int8_kv=True), mx.bfloat16),
        (make_spec(group=16, kv_heads=1, head_size=256, page_tokens=256), mx.float16),
    ],
)
def test_sound_kernels_pass(spec, dtype, child_kernel):
    child_kernel("working_kernel")
    assert check_kernels(spec, dtype) is None


@pytest.mark.parametrize(
    ("kernel", "symptom"),
    [
        ("with_fault(Fault('merge_partitions', 'simd_max', 'no_such_function'))", "no_such_function"),
        ("lambda **_: os.kill(os.getpid(), signal.SIGKILL)", "crashed (Killed"),
        ("lambda **_: os._exit(3)", "status 3"),
    ],
)
def test_a_failing_child_gives_a_one_line_reason(kernel, symptom, child_kernel):
    child_kernel(kernel)
    reason = check_kernels(make_spec(), mx.float32)
    assert symptom in reason
    assert reason.isprintable()


def test_a_hang_gives_a_reason(child_kernel, monkeypatch):
    child_kernel("lambda **_: time.sleep(600)")
    monkeypatch.setattr(self_check, "TIME_LIMIT_SECONDS", 1.5)
    assert check_kernels(make_spec(), mx.float32) == "the kernel check did not finish in 1.5 s"


def test_an_unsupported_shape_gives_a_reason():
    assert "head sizes" in check_kernels(make_spec(head_size=80), mx.float32)


def test_modules_in_the_working_directory_are_not_imported(child_kernel, tmp_path_factory, monkeypatch):
    child_kernel("working_kernel")
    folder = tmp_path_factory.mktemp("user")
    (folder / "numpy.py").write_text("raise SystemExit('a script of the user, not NumPy')")
    monkeypatch.chdir(folder)
    assert check_kernels(make_spec(), mx.float32) is None
