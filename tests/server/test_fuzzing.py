import itertools

from tests.server import agents
from tests.server.fuzzing import fuzz, operations


def test_no_request_is_a_server_error(qwen):
    tokens = agents.with_room(qwen).engine.say(agents.thought("Hm.") + agents.call("f", f=1))
    qwen.engine.script = lambda request: itertools.chain(
        tokens, [*request.stop_token_ids], itertools.repeat(1)
    )
    statuses, failures = fuzz(qwen.http, seed=0, count=400)
    assert failures == []
    for method, route, _ in operations(qwen.http):
        assert method != "POST" or (statuses[route, 200] and statuses[route, 400]), route
