"""SmolLM2 through the official SDK."""

import json

import pexpect
import pytest

from benchmarks import check_schemas
from tests import tiny
from tests.product.support import COMMAND, environment_for, run_command, running
from tests.support import SMOLLM_135M, hub_model
from tests.waiting import wait_for

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    hub_model(SMOLLM_135M)
    arguments = ("serve", SMOLLM_135M, "--dtype", "float32")
    with running(
        tmp_path_factory.mktemp("server"), *arguments, environment={"HF_HUB_OFFLINE": "1"}
    ) as server:
        yield server


def test_the_summary_says_what_runs(server):
    for fact in (SMOLLM_135M, "Back end", "Weights", "KV cache", "8,192 tokens for 1 client", "each for 8"):
        assert fact in server.log
    assert [(card.id, card.max_model_len) for card in server.client.models.list()] == [(SMOLLM_135M, 8192)]


def test_with_its_makers_sampling_it_names_the_capital_of_france(server):
    assert "temperature 0.2, top-p 0.9, top-k 0 (from the maker's advice for SmolLM2)" in server.log
    assert server.status()["sampling_defaults"] == {"temperature": 0.2, "top_p": 0.9, "top_k": 0}
    choices = server.chat(QUESTION, n=20, seed=0, max_tokens=12, cache_salt="apart").choices
    assert sum("Paris" in choice.message.content for choice in choices) >= 18


def test_a_streamed_answer_equals_the_whole_one_and_hits_the_cache(server):
    whole = server.chat(QUESTION, temperature=0, max_completion_tokens=40)
    options = {"temperature": 0, "max_tokens": 40, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(QUESTION, stream=True, **options)
    assert "Paris" in whole.choices[0].message.content
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    wait_for(lambda: "prefix hits" in server.log, "the activity line")


def test_echoed_logprobs_as_lm_eval_asks_equal_transformers(server):
    prompts = [list(tiny.random_tokens(seed, length, below=49152)) for seed, length in enumerate((150, 7))]
    reply = server.complete(prompts, 1, echo=True, logprobs=1, seed=1234, temperature=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        reference = tiny.reference_logprobs(hub_model(SMOLLM_135M), prompt)
        expected = [row[token] for row, token in zip(reference, prompt[1:], strict=False)] + [
            reference[-1].max()
        ]
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.01)


def test_n_choices_differ_and_repeat_with_their_seed(server):
    first, second = (server.complete("Once upon a time", 12, n=3, seed=5, temperature=1) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert len(set(texts)) == 3
    assert [choice.text for choice in second.choices] == texts


@pytest.mark.parametrize("stop", [" five, six", "ive", "e, s"])
def test_a_stop_string_may_span_tokens_or_start_inside_one(server, stop):
    prompt = "Counting in words: one, two, three,"
    full = server.complete(prompt, temperature=0).choices[0].text
    stream = server.client.completions.create(model="", prompt=prompt, temperature=0, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == full[: full.index(stop)]


def test_sampled_replies_validate_against_their_schemas(server):
    outcomes = check_schemas.check(server.url, samples=4, max_tokens=24)
    assert outcomes.keys() <= {"valid", "cut off"}
    assert outcomes["valid"] >= 2


def test_characters_split_over_tokens_arrive_whole(server):
    text = "🦩 龘 𠮷 🫠"
    schema = {"type": "json_schema", "json_schema": {"name": "echo", "schema": {"const": text}}}
    options = {"response_format": schema, "temperature": 0, "max_tokens": 60}
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.chat("Hi", stream=True, **options)]
    whole = server.chat("Hi", logprobs=True, **options).choices[0]
    assert any(entry.bytes[0] & 0xC0 == 0x80 for entry in whole.logprobs.content)
    assert "".join(pieces) == whole.message.content
    assert json.loads(whole.message.content) == text


def test_piped_chat_answers_once(server, tmp_path):
    result = run_command(tmp_path, "chat", "--url", server.url, input=f"{QUESTION} Answer in one word.")
    assert result.returncode == 0
    assert result.stdout.strip()


def test_run_opens_a_chat_that_logs_stay_out_of(tmp_path):
    hub_model(SMOLLM_135M)
    arguments = [*COMMAND[1:], "run", SMOLLM_135M, "--port", "0", "--quantize", "8", "--api-key", "sesame"]
    environment = environment_for(tmp_path, {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"})
    with pexpect.spawn(COMMAND[0], arguments, env=environment, encoding="utf-8", timeout=120) as terminal:
        terminal.expect("/help")
        terminal.send(f"/set temperature 0\r{QUESTION}\r")
        terminal.expect("Paris")
        terminal.expect("tok/s")
        wait_for(lambda: "prefix hits" in (tmp_path / "home/server.log").read_text(), "the log file")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert "prefix hits" not in terminal.before
    assert terminal.exitstatus == 0
    log = (tmp_path / "home/server.log").read_text()
    assert not any(secret in log for secret in ("sesame", QUESTION, "Paris"))
