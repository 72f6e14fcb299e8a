"""Clients take turns on a real server, and their replies do not change for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.product.support import running, wait_for

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_a_newcomer_passes_a_batch_that_outlasts_the_queue_timeout_and_no_reply_changes(tmp_path, tiny_qwen3):
    flags = ("--max-num-seqs", "2", "--queue-timeout", "0.3", "--dtype", "float32")
    prompts = [list(tiny.random_tokens(seed, 20)) for seed in range(8)]
    with running(tmp_path, "serve", tiny_qwen3, *flags) as server, ThreadPoolExecutor() as pool:
        batch = pool.submit(server.complete, prompts, 500, **GREEDY)
        wait_for(lambda: server.status()["waiting"], "the batch to queue")
        # Its client advances, so only a free place or a preemption lets it in, and no timeout ends it.
        newcomer = server.complete([1, 2, 3], 2, **GREEDY)
        assert server.status()["waiting"] >= 2
        texts = [choice.text for choice in batch.result().choices]
        assert newcomer.choices[0].text == server.complete([1, 2, 3], 2, **GREEDY).choices[0].text
        for index in (1, 7):
            assert texts[index] == server.complete(prompts[index], 500, **GREEDY).choices[0].text
