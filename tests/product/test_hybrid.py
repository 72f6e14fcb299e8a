"""A chat with a hybrid model, whose state can be taken up only where a snapshot was left."""

from tests import tiny
from tests.product.support import running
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
