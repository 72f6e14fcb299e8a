"""Several ranks against transformers, in float32. With four, each KV head is on two of them."""

import asyncio

import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.settings import MemorySettings
from tests import tiny
from tests.runtime.ranks.support import (
    PAGE_TOKENS,
    like_transformers,
    local,
    request,
    settings_for,
    supervised,
)
from tests.support import ON_MAC


@pytest.mark.parametrize(
    ("model", "size", "expert_parallel", "attention"),
    [
        ("tiny_qwen3", 2, False, "gather"),
        ("tiny_qwen3", 4, False, "kernel"),
        ("tiny_moe", 2, False, "kernel"),
        ("tiny_moe", 4, False, "gather"),
        ("tiny_moe", 2, True, "gather"),
        ("tiny_moe", 4, True, "kernel"),
    ],
)
def test_cached_batched_and_preempted(model, size, expert_parallel, attention, request):
    folder = request.getfixturevalue(model)
    config = open_checkpoint(folder).config
    memory = MemorySettings(
        kv_bytes=6 * PAGE_TOKENS * config.kv_bytes_per_token(4) // config.attentions[0].kv_heads
    )
    ranks = local(size, expert_parallel=expert_parallel)
    asyncio.run(_scenario(folder, settings_for(folder, ranks, memory=memory, attention=attention)))


async def _scenario(folder, settings):
    async with supervised(settings) as group:
        kernels = "metal" if ON_MAC else "cpu"
        assert group.info.backend.startswith(kernels if settings.attention == "kernel" else "mlx")
        assert len({rank.pid for rank in group.info.ranks}) == settings.ranks.size
        assert group.info.kv_capacity_tokens == 6 * PAGE_TOKENS

        # Its first step samples nothing, and must still take part in every sum.
        long_prompt = tiny.random_tokens(0, 37)
        await like_transformers(group, folder, request(long_prompt, 2))
        hit, _ = await like_transformers(
            group,
            folder,
            request(long_prompt + tiny.random_tokens(1, 4), 2),
            request(tiny.random_tokens(3, 20), 2, prompt_logprobs=2),
        )
        assert hit[0].cached_tokens == 2 * PAGE_TOKENS

        # Three sequences fill the six pages, and each then needs a third.
        await like_transformers(
            group, folder, *(request(tiny.random_tokens(4 + n, 29 + n), 7) for n in range(3))
        )
        assert group.stats.preemptions_total > 0
