import subprocess
import sys

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.core.status import EngineStats
from mlxserve.text.codec import TextCodec
from tests.server.support import CONTEXT_TOKENS, HELLO, MODEL, serve
from tests.text.support import ids, smollm_assets


def test_models(api):
    (model,) = api.sdk.models.list()
    openai.types.Model.model_validate(model.to_dict(), strict=True)
    assert (model.id, model.max_model_len) == (MODEL, CONTEXT_TOKENS)
    assert api.sdk.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError, match=MODEL):
        api.sdk.models.retrieve("other")


def test_while_the_engine_loads(api):
    assert api.http.get("/health").status_code == 200
    api.engine.info, api.engine.trouble = None, "The model is loading."
    for response in (api.http.get("/health"), api.http.post("/v1/completions", json={"prompt": "a"})):
        assert (response.status_code, response.json()["error"]["message"]) == (503, "The model is loading.")
        assert "Retry-After" in response.headers
    assert api.http.get("/status").json()["models"][0]["problem"] == "The model is loading."
    assert "mlxserve_healthy 0.0" in api.http.get("/metrics").text
    assert api.http.get("/v1/models").json()["data"][0]["max_model_len"] is None
    assert api.http.post("/tokenize", json={"prompt": "a"}).json()["count"] == 1


def test_status(api):
    api.engine.stats = EngineStats(running=2, waiting=3, kv_allocated_tokens=64, kv_used_tokens=32)
    status = api.http.get("/status").json()
    memory = status["memory"]
    assert (memory["limit_bytes"], memory["used_bytes"]) == (9_000_000, 7_000)
    assert [(entry["pid"], entry["pool_bytes"]) for entry in memory["entries"]] == [(1, 0), (4321, 500)]
    expected = {
        "name": MODEL,
        "pid": 4321,
        "runner": "paged",
        "backend": "mlx",
        "weights_bytes": 5_000,
        "running": 2,
        "waiting": 3,
    }
    expected |= {"kv_capacity_bytes": 10_240, "kv_allocated_bytes": 640, "kv_used_bytes": 320}
    assert expected.items() <= status["models"][0].items()


def test_metrics_count_this_app_alone(api):
    api.chat()
    with serve(TextCodec(smollm_assets())) as other:
        other.engine.stats = EngineStats(running=2, generated_tokens_total=99)
        other.chat(n=2)
        other.chat(max_tokens=1, stream=True)
        other.http.post("/v1/completions", json={})
        other.http.get("/made/up")
        families = text_string_to_metric_families(other.http.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    expected = {
        ("mlxserve_running", MODEL): 2,
        ("mlxserve_generated_tokens_total", MODEL): 99,
        ("mlxserve_first_token_seconds_count", MODEL): 3,
        ("mlxserve_latency_seconds_count", MODEL): 3,
        ("mlxserve_choices_total", "stop"): 2,
        ("mlxserve_choices_total", "length"): 1,
        ("mlxserve_requests_total", "/v1/chat/completions", "200"): 2,
        ("mlxserve_requests_total", "/v1/completions", "400"): 1,
        ("mlxserve_requests_total", "unknown", "404"): 1,
    }
    assert {key: values.get(key) for key in expected} == expected


def test_tokenize_and_detokenize(api):
    text = " 12345 🦩<|im_end|>"
    result = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert result["tokens"] == ids(api.engine.assets, text)
    assert (result["count"], result["token_strs"][-1]) == (len(result["tokens"]), "<|im_end|>")
    assert api.http.post("/detokenize", json={"tokens": result["tokens"]}).json() == {"prompt": text}


def test_tokenized_messages_are_the_prompt_of_a_chat(api):
    api.chat()
    tokens = api.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert tokens == list(api.engine.requests[0].prompt)


def test_the_front_process_is_quiet_without_torch_and_never_loads_mlx():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import mlxserve.server.app\n"
        "from tokenizers import Tokenizer, models\n"
        "from mlxserve.core.request import Sampling\n"
        "from mlxserve.text.codec import TextAssets, TextCodec\n"
        "assets = TextAssets(Tokenizer(models.BPE()), '{{ messages }}', {}, frozenset(), Sampling())\n"
        "TextCodec(assets, tool_call_parser='minicpm5')\n"
        "print([name for name in sys.modules if name.split('.')[0] in ('mlx', 'mlx_lm')])"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60, env={}
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")
