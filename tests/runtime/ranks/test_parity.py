"""Several ranks against transformers, in float32. With four, each KV head is on two of them."""

import asyncio
import time

import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.settings import MemorySettings
from tests import tiny, to_gguf
from tests.runtime.ranks.support import (
    PAGE_TOKENS,
    like_transformers,
    local,
    request,
    settings_for,
    supervised,
)
from tests.support import ON_MAC
from tests.weights.gguf.test_blocks import in_blocks


@pytest.mark.parametrize(
    ("model", "size", "expert_parallel", "attention"),
    [
        ("tiny_qwen3", 2, False, "gather"),
        pytest.param("tiny_qwen3", 4, False, "kernel", marks=pytest.mark.slow),
        ("tiny_moe", 2, False, "kernel"),
        pytest.param("tiny_moe", 4, False, "gather", marks=pytest.mark.slow),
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


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["kernel", "gather"])
def test_two_ranks_on_a_quantised_gguf_file(attention, tmp_path):
    """Q6_K's blocks are whole in the attention's halves, and not in the MLP's."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    floats = to_gguf.convert(tiny.write_model(tmp_path / "model", **sizes), tmp_path / "floats.gguf", "F32")
    path = in_blocks(floats, tmp_path / "blocks.gguf", ["Q6_K"])
    scored = request(tiny.random_tokens(0, 20), 1, prompt_logprobs=0)

    async def served(ranks):
        async with supervised(settings_for(path, ranks, attention=attention)) as group:
            [output] = [each async for each in group.generate(scored, time.time())]
            return group.info, [each.value for each in output.prompt_logprobs]

    (info, split), (_, whole) = asyncio.run(served(local(2))), asyncio.run(served(None))
    assert any("Q6_K requantised" in line for line in info.conversions)
    assert np.median(np.abs(np.subtract(split, whole))) < 0.05
