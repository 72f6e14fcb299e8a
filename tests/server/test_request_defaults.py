"""Every API takes a model's defaults for the fields that a request leaves out."""

from dataclasses import replace

import pytest

from mlxserve.core.request import Sampling
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults
from tests.server.support import HELLO, serve
from tests.text.support import qwen_assets

SAMPLING = Sampling(temperature=0.3, top_k=7, top_p=0.5, presence_penalty=1.5)
DEFAULTS = RequestDefaults(
    replace(SAMPLING, seed=4),
    max_tokens=20,
    max_new_tokens=30,
    stop=("User:",),
    system_prompt="Talk like a pirate.",
    template_variables={"enable_thinking": False},
)
BODIES = {
    "chat/completions": {"messages": HELLO},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO, "max_tokens": 20},
    "completions": {"prompt": "Hello"},
}
OWN_SYSTEM_PROMPTS = {
    "chat/completions": {"messages": [{"role": "developer", "content": "Be plain."}, *HELLO]},
    "responses": {"instructions": "Be plain."},
    "messages": {"system": "Be plain."},
}
THINKING = {
    "chat/completions": {"reasoning_effort": "high"},
    "responses": {"reasoning": {"effort": "high"}},
    "messages": {"thinking": {"type": "adaptive"}},
}
NO_THINKING = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def endpoint():
    with serve(TextCodec(qwen_assets(), defaults=DEFAULTS)) as endpoint:
        yield endpoint


def sent(endpoint, route, **fields):
    """The engine's request, its prompt and the reply."""
    endpoint.engine.say("Ahoy User: and more")
    response = endpoint.http.post(f"/v1/{route}", json=BODIES[route] | fields)
    assert response.status_code == 200, response.text
    request = endpoint.engine.requests[-1]
    return request, qwen_assets().tokenizer.decode(request.prompt, skip_special_tokens=False), response.text


@pytest.mark.parametrize("route", BODIES)
def test_sampling_length_seed_and_stop(endpoint, route):
    request, _, reply = sent(endpoint, route)
    assert (replace(request.sampling, seed=None), request.max_tokens) == (SAMPLING, 20)
    assert '"Ahoy "' in reply
    assert request.sampling.seed == sent(endpoint, route, seed=4)[0].sampling.seed
    stop = {"stop_sequences" if route == "messages" else "stop": ["more"]}
    request, _, reply = sent(endpoint, route, temperature=1, top_k=0, **stop)
    assert replace(request.sampling, seed=None) == replace(SAMPLING, temperature=1, top_k=0)
    assert '"Ahoy User: and "' in reply


@pytest.mark.parametrize("route", BODIES)
def test_a_request_may_exceed_the_default_length_but_not_the_limit(endpoint, route):
    name = "max_output_tokens" if route == "responses" else "max_tokens"
    assert [sent(endpoint, route, **{name: asked})[0].max_tokens for asked in (25, 99)] == [25, 30]


def test_ignore_eos_also_ignores_the_default_stop_strings(endpoint):
    assert "and more" in sent(endpoint, "completions", ignore_eos=True, max_tokens=6)[2]


@pytest.mark.parametrize("route", BODIES)
def test_a_default_stop_string_does_not_cut_a_formatted_answer(endpoint, route):
    assert '"Ahoy User: and more"' in sent(endpoint, route, guided_regex=".*")[2]


def test_every_default_that_has_an_effect_is_reported():
    values = {"typical_p": 0.9, "eta_cutoff": 0.1, "repetition_penalty": 1.1, "repetition_window": 64}
    assert RequestDefaults(Sampling(**values)).shown() == {"temperature": 1, "top_p": 1, "top_k": 0, **values}


@pytest.mark.parametrize("route", OWN_SYSTEM_PROMPTS)
def test_the_system_prompt_is_for_conversations_that_bring_none(endpoint, route):
    assert sent(endpoint, route)[1].startswith("<|im_start|>system\nTalk like a pirate.<|im_end|>")
    assert "pirate" not in sent(endpoint, route, **OWN_SYSTEM_PROMPTS[route])[1]


def test_verbosity_does_not_displace_the_system_prompt(endpoint):
    assert "pirate.\n\nKeep your answers brief." in sent(endpoint, "responses", text={"verbosity": "low"})[1]


def test_a_raw_prompt_stays_raw_and_counts_include_the_system_prompt(endpoint):
    assert sent(endpoint, "completions")[1] == "Hello"
    count = len(sent(endpoint, "chat/completions")[0].prompt)
    assert endpoint.http.post("/tokenize", json={"messages": HELLO}).json()["count"] == count
    assert endpoint.http.post("/v1/messages/count_tokens", json={"messages": HELLO}).json() == {
        "input_tokens": count
    }


@pytest.mark.parametrize("route", THINKING)
def test_a_request_that_asks_for_thinking_overrides_the_default(endpoint, route):
    assert sent(endpoint, route)[1].endswith(NO_THINKING)
    for fields in (THINKING[route], {"chat_template_kwargs": {"enable_thinking": True}}):
        assert sent(endpoint, route, **fields)[1].endswith("assistant\n")


def test_status_shows_the_values_in_force(endpoint, qwen):
    def shown(server):
        return server.http.get("/status").json()["models"][0]["sampling_defaults"]

    assert shown(qwen) == {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    sampling = {"temperature": 0.3, "top_p": 0.5, "top_k": 7, "presence_penalty": 1.5, "seed": 4}
    assert shown(endpoint) == sampling | {"max_tokens": 20, "max_new_tokens": 30, "stop": ["User:"]}
