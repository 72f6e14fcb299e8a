"""/metrics under vLLM's names, and the open requests in /status."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.status import EngineStats
from mlxserve.server.monitoring import activity, record
from mlxserve.server.monitoring import record as trace
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, MODEL, STALL, serve, wait_for
from tests.text.support import smollm_assets


@pytest.fixture(scope="module")
def codec():
    return TextCodec(smollm_assets())


@pytest.fixture
def server(codec):
    with serve(codec) as endpoint:
        yield endpoint


def vllm_samples(server):
    """By name without the prefix, and the value of any label beyond vLLM's usual two."""
    values = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples if family.name.startswith("vllm:") else ():
            assert (labels.pop("model_name"), labels.pop("engine")) == (MODEL, "0")
            assert (family.type == "counter") == name.endswith("_total")
            values[" ".join([name.removeprefix("vllm:"), *labels.values()])] = value
    return values


def test_the_engines_figures(server):
    server.engine.stats = EngineStats(
        running=2,
        waiting=3,
        kv_used_tokens=256,
        prompt_tokens_total=1000,
        cached_tokens_total=600,
        disk_hit_tokens_total=150,
        generated_tokens_total=70,
        preemptions_total=4,
        guessed_tokens_total=30,
        accepted_tokens_total=20,
        restarts_total=5,
        disk_read_bytes_total=6,
        disk_written_bytes_total=7,
    )
    expected = {
        "num_requests_running": 2,
        "num_requests_waiting": 3,
        "kv_cache_usage_perc": 0.25,
        "prompt_tokens_total": 1000,
        "prompt_tokens_cached_total": 600,
        "prefix_cache_queries_total": 1000,
        "prefix_cache_hits_total": 450,
        "external_prefix_cache_queries_total": 550,
        "external_prefix_cache_hits_total": 150,
        "generation_tokens_total": 70,
        "num_preemptions_total": 4,
        "spec_decode_num_draft_tokens_total": 30,
        "spec_decode_num_accepted_tokens_total": 20,
        "request_success_total stop": 0,
        "time_to_first_token_seconds_bucket 2560.0": 0,
    }
    assert expected.items() <= vllm_samples(server).items()
    text = server.http.get("/metrics").text
    for name, value in (("restarts", 5), ("disk_read_bytes", 6), ("disk_written_bytes", 7)):
        assert f'mlxserve_{name}_total{{model="{MODEL}"}} {value}.0' in text


def test_sequences_are_counted_by_length_and_ending(server):
    engine = server.engine
    engine.cached_tokens, tokens = 2, engine.say("One two three")
    scripts = [tokens, tokens[2:]]
    engine.script = lambda request: scripts.pop()
    server.complete([5, 6, 7], n=2, max_tokens=9)
    engine.say("One two three")
    server.complete([5, 6, 7, 8], max_tokens=1)
    engine.say("One", then=RequestFailedError("It broke."))
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 500
    expected = {
        "request_success_total stop": 2,
        "request_success_total length": 1,
        "request_success_total error": 1,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 3 + 1,
        "request_time_per_output_token_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
        "request_prompt_tokens_sum": 3 + 3 + 4,
        "request_prefill_kv_computed_tokens_sum": 1 + 1 + 2,
        "request_generation_tokens_bucket 2.0": 2,
        "request_generation_tokens_sum": 4 + 2 + 1,
        "request_max_num_generation_tokens_sum": 4 + 1,
        "request_params_max_tokens_sum": 9 + 9 + 1,
        "request_params_n_bucket 1.0": 1,
        "request_params_n_sum": 2 + 1,
    }
    assert expected.items() <= vllm_samples(server).items()


def test_the_phases_of_a_sequence(server, monkeypatch):
    now, generate = [time.monotonic()], server.engine.generate

    async def slowly(request, *rest):
        """It waits 100 s, reads for 20 s, and then takes 3 s a token."""
        now[0] += 120
        async for output in generate(request, *rest):
            yield replace(output, prefill_seconds=20)
            now[0] += 3

    for module in (activity, record, trace):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    server.engine.generate = slowly
    assert server.chat().usage.completion_tokens == 3
    expected = {
        "request_queue_time": 100,
        "request_prefill_time": 20,
        "time_to_first_token": 120,
        "request_decode_time": 6,
        "inter_token_latency": 6,
        "request_time_per_output_token": 3,
        "request_inference_time": 26,
        "e2e_request_latency": 126,
    }
    samples = vllm_samples(server)
    assert {name: samples[f"{name}_seconds_sum"] for name in expected} == pytest.approx(expected)
    status = server.http.get("/status").json()
    assert status["requests"]["first_token_seconds"] == status["models"][0]["first_token_seconds"] == [120]


def test_status_lists_the_oldest_open_requests_until_their_client_leaves(server):
    def requests():
        return server.http.get("/status").json()["requests"]

    scripts = iter([[5, 6, STALL]])
    server.engine.script = lambda request: next(scripts, [STALL])
    with server.connect("/v1/chat/completions", {"messages": HELLO, "n": 60}):
        wait_for(lambda: requests()["open"] == 60 and requests()["oldest"][0]["generated_tokens"] == 2)
        begun, waiting, *others = requests()["oldest"]
    assert (len(others), begun["model"]) == (48, MODEL)
    assert begun["prompt_tokens"] == len(server.engine.requests[0].prompt)
    assert 0 <= begun["first_token_seconds"] <= begun["age_seconds"]
    assert (waiting["generated_tokens"], waiting["first_token_seconds"]) == (0, None)
    wait_for(lambda: requests()["open"] == 0)
    assert vllm_samples(server)["request_success_total abort"] == 60


def test_a_lack_of_memory_shows_as_in_health(server, monkeypatch):
    assert "mlxserve_healthy 1.0" in server.http.get("/metrics").text
    monkeypatch.setattr(server.app.state.request_memory.room, "problem", lambda: "No room.")
    assert server.http.get("/health").status_code == 503
    assert "mlxserve_healthy 0.0" in server.http.get("/metrics").text
