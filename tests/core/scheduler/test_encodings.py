"""The scheduler's use of a vision tower, on a runner that only checks what it is told."""

import random
from collections import deque

import pytest

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Request, Tile, tiles_within
from mlxserve.core.scheduler.config import SchedulerConfig, TowerLimits
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.core.step import StepResult, encoding_key

LAYERS, TOKEN_SECONDS = 6, 0.001


class CheckingRunner:
    overlaps, window_store, store = False, None, None

    def __init__(self, limits, layer_seconds):
        self.limits, self.layer_seconds = limits, layer_seconds
        self.requests, self.held, self.results, self.steps = {}, {}, deque(), []

    def launch(self, step):
        self.requests |= {start.sequence_id: start.request for start in step.started}
        for key in step.evicted_encodings:
            del self.held[key]
        for each in step.encodings:
            assert self.held.get(each.key, (0, 0))[1] == each.blocks.start
            self.held[each.key] = each.tile.tokens, each.blocks.stop
            assert sum(layers < LAYERS for _, layers in self.held.values()) <= 1
        assert sum(tokens for tokens, _ in self.held.values()) <= self.limits.cache_tokens
        for chunk in step.chunks:
            request, end = self.requests[chunk.sequence_id], chunk.start + chunk.count
            for tile in tiles_within(request.tiles, chunk.start, end):
                assert self.held[encoding_key(request, tile)][1] == LAYERS
                assert not self.limits.whole_tiles or (tile.start <= chunk.start and end == tile.end)
        seconds = TOKEN_SECONDS * sum(chunk.count for chunk in step.chunks)
        tokens = {chunk.sequence_id: [1] for chunk in step.chunks if chunk.samples}
        self.results.append(
            StepResult(tokens, seconds, encoding_seconds=self.layer_seconds * len(step.encodings))
        )
        self.steps.append((step, self.results[-1]))

    def collect(self):
        return self.results.popleft()


def engine_with(whole_tiles, layer_seconds=0.05, pages=60):
    tower = TowerLimits(LAYERS, tile_tokens=40, cache_tokens=80, even_tokens=100, whole_tiles=whole_tiles)
    limits = SchedulerConfig(16, 400, 6, 32, step_seconds=0.2, tower=tower)
    runner = CheckingRunner(tower, layer_seconds)
    return Engine(Scheduler(limits, PagePool(pages, pages), None), runner), runner


def request_with(*images, max_tokens=3, opening=5):
    """Each image is a number, from which its size follows."""
    prompt, tiles = [2] * opening, []
    for image in images:
        tiles.append(Tile(bytes([image]), 4, 10 - image % 10, b"", len(prompt)))
        prompt += [0] * tiles[-1].tokens + [3]
    return Request(prompt, max_tokens, tiles=tuple(tiles))


@pytest.mark.parametrize("whole_tiles", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_random_traffic_ends_and_never_uses_what_is_not_encoded(seed, whole_tiles):
    rng, (engine, runner), finished, cancelled = (
        random.Random(seed),
        engine_with(whole_tiles, pages=26),
        set(),
        set(),
    )
    for turn in range(3000):
        if turn < 30:
            images = rng.choices(range(12), k=rng.randrange(7))
            engine.add(
                turn, request_with(*images, max_tokens=rng.randint(1, 60), opening=rng.choice([1, 16, 40]))
            )
            if rng.random() < 0.2:
                engine.cancel(victim := rng.randint(0, turn))
                cancelled.add(victim)
        finished |= {number for number, output in engine.advance() if output.finish_reason}
        if turn > 30 and not engine.busy:
            break
    assert finished | cancelled == set(range(30))
    assert any(step.evicted_encodings for step, _ in runner.steps)
    assert max(sum(chunk.count for chunk in step.chunks) for step, _ in runner.steps) <= 32 + 40 * whole_tiles


@pytest.mark.parametrize("whole_tiles", [False, True])
def test_a_stream_gets_a_token_in_every_step_while_images_are_encoded(whole_tiles):
    engine, runner = engine_with(whole_tiles)
    engine.add(0, request_with(max_tokens=99, opening=30))
    engine.advance()
    engine.add(1, request_with(0, 10, 20, 30))
    while 1 not in dict(engine.advance()):
        pass
    assert sum(len(step.encodings) for step, _ in runner.steps) == 4 * LAYERS
    assert all(0 in result.tokens for _, result in runner.steps)
    assert 0.15 < max(result.seconds + result.encoding_seconds for _, result in runner.steps) < 0.3


def test_one_key_never_gains_from_anothers_encoding():
    engine, runner = engine_with(whole_tiles=False)
    for number, (salt, opening) in enumerate([("a", 5), ("a", 6), ("b", 5)]):
        request = request_with(0, opening=opening)
        engine.add(number, Request(request.prompt, 1, tiles=request.tiles, cache_salt=salt))
        while engine.busy:
            engine.advance()
    assert [each.key[0] for step, _ in runner.steps for each in step.encodings] == ["a"] * LAYERS + [
        "b"
    ] * LAYERS
