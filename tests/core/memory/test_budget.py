import re
from dataclasses import replace

import pytest

from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import Budget, PoolShape, context_limit, memory_limit_bytes
from mlxserve.core.settings import MemorySettings
from mlxserve.core.status import DeviceInfo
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


@pytest.mark.parametrize("limit_gib", [11.84, 107.52, 464])
def test_a_full_pool_stays_below_where_mlx_starts_to_free_its_cached_buffers(limit_gib):
    budget = Budget(int(limit_gib * GIB), weights_bytes=GIB, scratch_bytes=GIB)
    pool_bytes = budget.capacity_pages(QWEN3_SMALL) * QWEN3_SMALL.charged_page_bytes
    assert 0.949 < (budget.fixed_bytes + pool_bytes) / budget.limit_bytes <= 0.95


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


def refusal(budget, kv_bytes, device):
    with pytest.raises(UserError) as caught:
        budget.require(kv_bytes, device)
    return str(caught.value)


@pytest.mark.parametrize(("ram_gb", "weights_gb"), [(8, 4.5), (24, 16), (128, 100), (512, 440)])
def test_the_advised_gpu_limit_is_just_enough(ram_gb, weights_gb):
    mac = DeviceInfo("Mac", True, ram_gb * GIB * 2 // 3, memory_bytes=ram_gb * GIB)
    budget = Budget(mac.limit_bytes, int(weights_gb * GIB), 100 * MIB, 200 * MIB)
    message = refusal(budget, 700 * MIB, mac)
    assert all(words in message for words in ("200 MiB of processes", "--quantize", "shorter context"))
    assert "--memory-limit" not in message
    limit_mb = int(re.search(r"`sudo sysctl iogpu\.wired_limit_mb=(\d+)`", message)[1])
    assert 700 * MIB <= replace(budget, limit_bytes=limit_mb * MIB).free_bytes < 702 * MIB


def test_a_limit_is_advised_only_where_it_would_help():
    mac = DeviceInfo("Mac", True, 12 * GIB, memory_bytes=16 * GIB)
    too_large = refusal(Budget(8 * GIB, 14 * GIB), MIB, mac)
    assert "sysctl" not in too_large
    assert "--memory-limit" not in too_large
    held_down = refusal(Budget(8 * GIB, 9 * GIB), MIB, mac)
    assert "sysctl" not in held_down
    assert "--memory-limit" in held_down
    assert "sysctl" not in refusal(Budget(12 * GIB, 12 * GIB), MIB, DeviceInfo("CPU", False, 12 * GIB))


def test_context_limit(caplog):
    assert context_limit(40_960, None, 100_000) == 40_960
    assert context_limit(40_960, 512, 1024) == 512
    assert not caplog.text
    assert context_limit(40_960, None, 1024) == 1024
    assert "40,960" in caplog.text
    with pytest.raises(UserError, match=r"2048.*1024"):
        context_limit(40_960, 2048, 1024)
