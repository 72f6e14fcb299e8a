"""A server reuses the tokens of a history for the key that sent it, and refuses a template without end."""

from dataclasses import replace

from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt import sandbox
from tests.server.support import serve
from tests.text.prompt.test_pieces import history, tokenised  # noqa: F401
from tests.text.support import smollm_assets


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


def test_a_template_without_end_is_a_400(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.02)
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with serve(TextCodec(replace(smollm_assets(), chat_template=source))) as server:
        answer = server.http.post("/v1/chat/completions", json={"messages": history(1)})
    assert answer.status_code == 400
    assert "without finishing" in answer.json()["error"]["message"]
