import pytest

from tests.text.support import ids


def test_a_text_prompt(api):
    api.engine.say(" a time")
    (choice,) = api.complete("Once upon").choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (" a time", "stop", None)
    request = api.engine.requests[0]
    assert (list(request.prompt), request.max_tokens) == (ids(api.engine.assets, "Once upon"), 16)


@pytest.mark.parametrize("prompt", [[500, 600], [[500, 600]]])
def test_a_prompt_of_token_ids(api, prompt):
    api.complete(prompt)
    assert [tuple(request.prompt) for request in api.engine.requests] == [(500, 600)]


def test_batched_prompts_with_several_choices_each(api):
    api.engine.script = lambda request: request.prompt
    reply = api.complete(["red fox", "blue whale calf"], n=2, max_tokens=1, seed=3)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["red", "red", "blue", "blue"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4)
    api.complete("blue whale calf", n=2, max_tokens=1, seed=3)
    assert api.engine.requests[2:4] == api.engine.requests[4:]


def test_a_reply_completes_a_character_that_the_prompt_began(api):
    first, *rest = ids(api.engine.assets, "🦩")
    api.engine.script = lambda request: rest
    assert api.complete([first], max_tokens=len(rest), echo=True).choices[0].text == "🦩"


def test_scoring_as_lm_eval_asks_for_it(api):
    prompts = [ids(api.engine.assets, text) for text in ("The sky is blue", "Up")]
    (stop,) = api.engine.say("")
    reply = api.complete(prompts, echo=True, logprobs=1, max_tokens=1, seed=1234, temperature=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        # It drops the last entry as the generated one, so even a stop token must have its entry.
        assert choice.logprobs.token_logprobs == [None, *(-token / 1024 for token in [*prompt[1:], stop])]
    first = reply.choices[0]
    assert first.text == "The sky is blue"
    assert first.logprobs.tokens[:4] == ["The", " sky", " is", " blue"]
    assert first.logprobs.text_offset == [0, 3, 7, 10, 15]
    likeliest = api.engine.assets.tokenizer.decode([100])
    assert first.logprobs.top_logprobs[:2] == [None, {likeliest: -100 / 1024, " sky": -prompts[0][1] / 1024}]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_without_generating(api, stream):
    reply = api.complete(
        "The sky", stream, echo=True, logprobs=0, max_tokens=0, stream_options={"include_usage": True}
    )
    (choice,), usage = (reply[0].choices, reply[1].usage) if stream else (reply.choices, reply.usage)
    assert (choice.text, choice.finish_reason, usage.completion_tokens) == ("The sky", "length", 0)
    assert choice.logprobs.tokens == ["The", " sky"]
    assert api.engine.requests[0].max_tokens == 1


def test_the_stream_equals_the_whole_reply(api):
    api.engine.say(" 🦩 wades. The end")
    fields = {"echo": True, "logprobs": 2, "stop": "The e"}
    whole = api.complete("A bird:", **fields).choices[0]
    parts = [chunk.choices[0] for chunk in api.complete("A bird:", stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text == "A bird: 🦩 wades. "
    for name, values in whole.logprobs.to_dict(warnings=False).items():
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_a_load_tool_reads_usage_from_a_chunk_without_choices(api):
    api.engine.script = lambda request: [2] * 9
    fields = {"logprobs": None, "stop": None, "ignore_eos": True, "max_tokens": 5, "best_of": 1}
    *chunks, last = api.complete(stream=True, stream_options={"include_usage": True}, **fields)
    assert (len(chunks), last.choices, last.usage.completion_tokens) == (5, [], 5)


def test_thinking_tags_are_plain_text(qwen):
    qwen.engine.say("<think>a</think>b")
    assert qwen.complete().choices[0].text == "<think>a</think>b"
