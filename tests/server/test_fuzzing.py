import itertools

from tests.server import agents
from tests.server.fuzzing import fuzz, operations


def test_no_request_is_a_server_error(qwen):
    tokens = agents.with_room(qwen).engine.say(agents.thought("Hm.") + agents.call("f", f=1))
    qwen.engine.script = lambda request: itertools.chain(
        tokens, [*request.stop_token_ids], itertools.repeat(1)
    )
    statuses, failures = fuzz(qwen.http, seed=0, count=1000)
    assert failures == []
    for method, route, _ in operations(qwen.http):
        if method == "POST":
            # These read little but a model's name, so that is what they refuse.
            reads_a_name = route.startswith("/models/") or route == "/api/show"
            refusal = 403 if route == "/api/pull" else 404 if reads_a_name else 400
            assert statuses[route, refusal], route
            # This server has no reranker, and allows no download.
            assert statuses[route, 200] or route.endswith(("/rerank", "/pull")), route
