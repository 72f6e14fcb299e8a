"""Deleting a stored response, against the real scheduler, pool and files."""

import itertools

import pytest

from mlxserve.core.kv_cache.disk.space import remove_everywhere
from mlxserve.core.kv_cache.manager import forget
from mlxserve.core.kv_cache.page_pool import page_key, root_key
from mlxserve.core.request import Request
from mlxserve.server.responses.store import CachedTokens
from tests.core.kv_cache.test_manager import Rig, every_kind, folder, paths  # noqa: F401
from tests.core.test_engine import PAGE, prompt


@pytest.fixture
def rig(folder, kind):  # noqa: F811
    return Rig(folder, kind, pages=200)


def respond(rig, tokens):
    rig.ask(tuple(tokens))
    reply = [output.token for output in rig.outputs[len(rig.requests) - 1]]
    return CachedTokens.of("m", "", PAGE, [*tokens, *reply])


def delete(rig, response, others=()):
    keys = response.keys_after(response.kept_for(others))
    forget(keys, rig.limits, rig.pool, rig.tier)
    remove_everywhere(rig.files.folder, keys)


@every_kind
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_conversation_goes_with_its_last_response_in_any_order(rig, order):
    chain = [respond(rig, prompt(30))]
    for salt in (1, 2):
        chain.append(respond(rig, [*chain[-1].tokens, *prompt(21, salt=salt)]))
    assert rig.pool.cached_pages > 0
    for step, index in enumerate(order):
        remaining = [chain[each] for each in order[step + 1 :]]
        delete(rig, chain[index], remaining)
        rig.drain()
        assert bool(paths(rig.files.folder)) == bool(rig.pool.cached_pages) == bool(remaining)
    assert rig.ask(prompt(30)) == 0


@every_kind
def test_a_prompt_goes_though_an_earlier_attempt_had_cached_it(rig):
    rig.ask(prompt(41))
    delete(rig, respond(rig, prompt(41)))
    rig.drain()
    assert (paths(rig.files.folder), rig.ask(prompt(41))) == ([], 0)


@every_kind
def test_what_another_response_shares_stays(rig):
    parent = respond(rig, prompt(41, salt=2))
    child = respond(rig, [*parent.tokens, *prompt(20, salt=1)])
    delete(rig, parent, [child])
    assert rig.ask((*child.tokens, 9, 9)) >= len(child.tokens) - PAGE


@every_kind
def test_pages_on_their_way_to_the_disk_do_not_arrive(rig):
    id_ = rig.add(Request(prompt(50), 3))
    while rig.engine.busy:
        rig.tick(jobs=0)
    assert rig.disk.unwritten_pages > 0
    tokens = [*prompt(50), *(output.token for output in rig.outputs[id_])]
    delete(rig, CachedTokens.of("m", "", PAGE, tokens))
    rig.drain()
    assert (paths(rig.files.folder), rig.pool.cached_pages, rig.disk.unwritten_pages) == ([], 0, 0)


@every_kind
def test_requests_that_run_or_wait_on_the_pages_still_get_the_right_tokens(rig):
    response = respond(rig, prompt(41))
    running = rig.add(Request(prompt(41), 20))
    rig.tick()
    waiting = rig.add(Request((*response.tokens, 9), 5))
    delete(rig, response)
    if not rig.limits.has_state:
        assert rig.pool.find(page_key(root_key(""), prompt(PAGE))) is not None
    rig.drain()
    assert rig.check(running) >= 40
    rig.check(waiting)
    assert rig.pool.used_pages == 0
