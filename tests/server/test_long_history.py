"""A server reuses the tokens of a history for the key that sent it, and refuses a template without end."""

from dataclasses import replace

from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt import sandbox
from tests.server.support import HELLO, serve
from tests.text.prompt.test_pieces import history, tokenised  # noqa: F401
from tests.text.support import qwen_assets, smollm_assets


def test_only_the_same_key_reuses_a_history_and_the_cache_is_in_the_budget(tokenised):  # noqa: F811
    codec = TextCodec(smollm_assets())
    with serve(codec, api_keys=("first-key", "second-key")) as server:

        def cost(key, steps):
            tokenised.clear()
            headers = {"Authorization": f"Bearer {key}"}
            server.http.post(
                "/tokenize", json={"messages": history(steps)}, headers=headers
            ).raise_for_status()
            return sum(tokenised)

        assert cost("first-key", 50) > 100_000
        held_bytes = server.app.state.request_memory.held_bytes
        assert cost("first-key", 51) < 8_000
        assert cost("second-key", 51) > 100_000
        assert held_bytes >= codec.token_cache.size_bytes > 200_000
        assert codec.token_cache.try_hold(1 << 50) is False


def test_only_the_same_key_gets_a_calls_spelling_back_and_it_is_in_the_budget():
    codec, spelling = TextCodec(qwen_assets()), '{"city":   "Tromsø"}'
    tools = [{"type": "function", "function": {"name": "weather"}}]
    with serve(codec, api_keys=("first-key", "second-key")) as server:

        def post(key, path, messages):
            body = {"messages": messages, "tools": tools}
            return server.http.post(path, json=body, headers={"x-api-key": key}).json()

        server.engine.say(f'<tool_call>\n{{"name": "weather", "arguments": {spelling}}}\n</tool_call>')
        answer = post("first-key", "/v1/chat/completions", HELLO)["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "Rain"}

        def is_spelled_for(key):
            return spelling in codec.decode(post(key, "/tokenize", [*HELLO, answer, result])["tokens"])

        assert (is_spelled_for("first-key"), is_spelled_for("second-key")) == (True, False)
        room = server.app.state.request_memory.room
        lasting_bytes, cached_bytes = room.lasting_bytes, codec.call_cache.size_bytes
        codec.call_cache.clear()
        assert lasting_bytes - room.lasting_bytes >= cached_bytes > 0
        assert codec.call_cache.try_hold(1 << 50) is False
        assert not is_spelled_for("first-key")


def test_a_template_without_end_is_a_400(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.02)
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with serve(TextCodec(replace(smollm_assets(), chat_template=source))) as server:
        answer = server.http.post("/v1/chat/completions", json={"messages": history(1)})
    assert answer.status_code == 400
    assert "without finishing" in answer.json()["error"]["message"]
