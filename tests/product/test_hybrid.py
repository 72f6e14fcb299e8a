"""A chat with a hybrid model, whose state can be taken up only where a snapshot was left."""

import json

import pytest

from mlxserve.catalog.aliases import alias_target, mtp_head_of
from tests import mtp, tiny
from tests.mock_hub import mock_hub
from tests.product.support import run_command, running
from tests.text.support import template

GENERATION_PROMPT_TOKENS = len("assistant\n") + 3  # and <|im_start|>, <think> and a new line


def three_turns(server):
    messages, usages = [{"role": "system", "content": "Be brief."}], []
    for question in ("What is a state?", "And a snapshot?", "Why both?"):
        messages.append({"role": "user", "content": question})
        reply = server.client.chat.completions.create(model="any", messages=messages, max_tokens=6, seed=0)
        messages.append({"role": "assistant", "content": "Hard to say.", "reasoning_content": "Hmm."})
        usages.append(reply.usage)
    return usages


def test_turn_three_reuses_the_whole_of_turn_twos_prompt(tmp_path):
    with running(tmp_path, "serve", tiny.write_model(tmp_path / "model", **tiny.NEXT)) as server:
        _, second, third = three_turns(server)
        assert "speculation by n-grams" in server.log
    assert third.prompt_tokens_details.cached_tokens >= second.prompt_tokens


def test_with_qwens_template_it_reuses_all_up_to_the_generation_prompt(tmp_path):
    """It ends a prompt by opening the reasoning, which it leaves out once the turn is past."""
    folder = tiny.write_model(tmp_path / "model", template=template("qwen3.5-think"), **tiny.HYBRID)
    with running(tmp_path, "serve", folder) as server:
        _, second, third = three_turns(server)
    assert third.prompt_tokens_details.cached_tokens == second.prompt_tokens - GENERATION_PROMPT_TOKENS


@pytest.mark.slow
def test_an_alias_brings_its_mtp_head_and_runs_without_one_that_cannot_be_had(tmp_path):
    original = mtp.write_model(tmp_path / "original", is_trained=True, **tiny.HYBRID)
    repos = {alias_target("qwen3.8"): mtp.write_without_head(original, tmp_path / "model")}
    with mock_hub(repos, tmp_path / "hub") as hub:

        def planned_bytes():
            plan = run_command(tmp_path, "plan", "qwen3.8", "--json", environment=hub.environment)
            return json.loads(plan.stdout)["models"][0]["weights_bytes"]

        expected_bytes = planned_bytes()
        with running(tmp_path, "serve", "qwen3.8", environment=hub.environment) as server:
            plain = server.complete([40], 100, temperature=0).choices[0].text
            assert "will run without its MTP head" in server.log
        assert planned_bytes() < expected_bytes

        hub.repos[mtp_head_of("qwen3.8")] = mtp.write_sidecar(original, tmp_path / "head")
        assert run_command(tmp_path, "pull", "qwen3.8", environment=hub.environment).returncode == 0
        assert planned_bytes() == expected_bytes
    with running(tmp_path, "serve", "qwen3.8", environment=hub.environment) as server:
        assert server.complete([40], 100, temperature=0).choices[0].text == plain
        assert "speculation by n-grams and an MTP head" in server.log
        server.wait_until_idle()
        assert server.status()["accepted_tokens_total"] > 0
