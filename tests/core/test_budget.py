import pytest

from mlxserve.core.budget import Budget, PoolShape, context_limit, memory_limit_bytes
from mlxserve.core.errors import UserError
from mlxserve.core.settings import MemorySettings
from mlxserve.core.units import GIB, MIB, parse_size

QWEN3_SMALL = PoolShape(layers=28, page_tokens=32, bytes_per_token=114_688)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 * MIB),
        ("8GB", 8 * GIB),
        ("1.5g", 3 * GIB // 2),
        (" 2 kb ", 2048),
        ("1T", 1024 * GIB),
        ("77", 77),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1G", "1,5G", "1e9", "8 gigs", "9" * 400])
def test_bad_sizes(text):
    with pytest.raises(UserError, match="512MiB"):
        parse_size(text)


def test_flags_only_lower_the_limit(caplog):
    assert memory_limit_bytes(16 * GIB, MemorySettings()) == 16 * GIB
    assert memory_limit_bytes(16 * GIB, MemorySettings(10 * GIB, utilization=0.5)) == 8 * GIB
    assert memory_limit_bytes(16 * GIB, MemorySettings(64 * GIB)) == 16 * GIB
    assert "64.00 GiB is more than" in caplog.text


def test_a_full_pool_fits_even_during_its_last_resize():
    budget = Budget(16 * GIB, weights_bytes=GIB, scratch_bytes=GIB)
    pool_bytes = budget.capacity_pages(QWEN3_SMALL) * QWEN3_SMALL.page_bytes
    peak_bytes = 2 * GIB + budget.headroom_bytes + pool_bytes * 29 / 28
    assert 15.9 * GIB < peak_bytes <= 16 * GIB


def test_a_requested_pool_is_kept_or_lowered_with_both_figures(caplog):
    assert Budget(384 * GIB, GIB).capacity_pages(QWEN3_SMALL, 50_000 * MIB) * 32 == 457_120
    assert not caplog.text
    assert Budget(16 * GIB, GIB).capacity_pages(QWEN3_SMALL, 100 * GIB) == 4011
    assert "100.00 GiB" in caplog.text
    assert "13.71 GiB" in caplog.text


def test_one_layer_fits_the_largest_buffer():
    shape = PoolShape(layers=2, page_tokens=16, bytes_per_token=1024, max_layer_bytes=MIB)
    assert Budget(16 * GIB, 0).capacity_pages(shape) == 128


def test_no_room_names_sizes_and_remedy():
    with pytest.raises(UserError, match=r"7\.90 GiB of weights.*8\.00 GiB available.*--quantize"):
        Budget(8 * GIB, int(7.9 * GIB)).capacity_pages(QWEN3_SMALL)


def test_context_limit(caplog):
    assert context_limit(40_960, None, 100_000) == 40_960
    assert context_limit(40_960, 512, 1024) == 512
    assert not caplog.text
    assert context_limit(40_960, None, 1024) == 1024
    assert "40,960" in caplog.text
    with pytest.raises(UserError, match=r"2048.*1024"):
        context_limit(40_960, 2048, 1024)
