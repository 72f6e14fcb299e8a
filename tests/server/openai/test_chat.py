import math
from dataclasses import replace

import openai
import pytest

from mlxserve.core.request import Sampling
from mlxserve.text.codec import TextCodec
from tests.server.support import CONTEXT_TOKENS, HELLO, MODEL, STALL, serve, streamed
from tests.text.support import ids, sentencepiece_assets, smollm_assets

RARE = " 🦩 and 𠜎𪚥, naïve\u2028end"


def prompt_text(endpoint):
    return endpoint.engine.assets.tokenizer.decode(endpoint.engine.requests[-1].prompt, False)


def test_whole_reply_and_usage(api):
    tokens = api.engine.say("Hi there")
    api.engine.cached_tokens = 16
    reply = api.chat()
    (choice,) = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == (MODEL, "Hi there", "stop")
    assert prompt_text(api).endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    prompt_tokens = len(api.engine.requests[0].prompt)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(tokens),
        "total_tokens": prompt_tokens + len(tokens),
        "prompt_tokens_details": {"cached_tokens": 16},
    }


def test_the_role_comes_with_the_first_token(api):
    chunks = api.chat(stream=True)
    assert [chunk.choices[0].delta.to_dict() for chunk in chunks] == [
        {"role": "assistant", "content": "Hi"},
        {"content": " there"},
        {},
    ]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, "stop"]
    assert len({chunk.id for chunk in chunks}) == 1


def test_text_arrives_while_the_engine_still_works(api):
    api.engine.say("Hi", then=STALL)
    with api.sdk.chat.completions.create(model=MODEL, messages=HELLO, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "Hi"


def test_usage_in_a_stream(api):
    *chunks, last = api.chat(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], api.chat().usage)
    assert [chunk.usage for chunk in chunks] == [None] * 3
    chunks = api.chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_split_characters_are_never_broken_wherever_the_reply_ends(api):
    tokens = api.engine.say(RARE)
    for max_tokens in range(1, len(tokens) + 1):
        whole = api.chat(max_tokens=max_tokens).choices[0].message.content
        assert whole == api.engine.assets.tokenizer.decode(tokens[:max_tokens]).rstrip("\ufffd")
        assert streamed(api.chat(stream=True, max_tokens=max_tokens)) == whole
    assert whole == RARE


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "wo thr"}, "one t"),
        ({"stop": ["four", "ee"]}, "one two thr"),
        ({"stop": ["", "one"]}, ""),
        ({"stop": "wo thr", "include_stop_str_in_output": True}, "one two thr"),
        ({"stop": "two", "min_tokens": 2}, "one two three four "),
    ],
)
def test_stop_strings_cut_the_text_and_cancel_the_request(api, fields, expected):
    api.engine.say("one two three four two five", then=STALL)
    (choice,) = api.chat(**fields).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert api.engine.running == 0
    assert streamed(api.chat(stream=True, **fields)) == expected


def test_text_held_for_a_stop_string_is_released_at_the_end(api):
    assert streamed(api.chat(stream=True, stop="there!")) == "Hi there"
    assert streamed(api.chat(stream=True, stop="Hi!", max_tokens=1)) == "Hi"


def test_stop_tokens(api):
    tokens = api.engine.say("one<|im_start|> two<|im_end|> three")
    assert api.chat().choices[0].message.content == "one two"
    assert api.chat(stop_token_ids=[tokens[2]]).choices[0].message.content == "one"
    assert api.chat(stop="<|im_start|>").choices[0].message.content == "one"
    (choice,) = api.chat(ignore_eos=True, max_tokens=5).choices
    assert (choice.message.content, choice.finish_reason) == ("one two three", "length")
    assert api.chat(skip_special_tokens=False).choices[0].message.content == "one<|im_start|> two"


def test_choices_have_distinct_reproducible_seeds(api):
    for seed in (1, 2, -2, 10**40, 1):
        api.chat(n=3, seed=seed)
    seeds = [request.sampling.seed for request in api.engine.requests]
    assert seeds[:3] == seeds[-3:]
    assert len(set(seeds)) == 12
    assert all(0 <= seed < 2**63 for seed in seeds)
    api.chat(n=2)
    assert [request.sampling.seed for request in api.engine.requests[-2:]] == [None, None]


def test_choices_stream_side_by_side(api):
    texts = ["a much longer reply 🦩", "short", "of middle length"]
    scripts = iter([api.engine.say(text) for text in texts] * 2)
    api.engine.script = lambda request: next(scripts)
    api.engine.cached_tokens = 16
    reply, chunks = api.chat(n=3), api.chat(n=3, stream=True)
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(enumerate(texts))
    assert [streamed(chunks, index=index) for index in range(3)] == texts
    assert [streamed(chunks, "role", index) for index in range(3)] == ["assistant"] * 3
    assert reply.usage.prompt_tokens == len(api.engine.requests[0].prompt)
    assert reply.usage.prompt_tokens_details.cached_tokens == 16


def test_sampling_defaults_come_from_the_model(qwen):
    qwen.chat(temperature=None, stop=None, logprobs=None)
    assert qwen.engine.requests[-1].sampling == Sampling(temperature=0.6, top_k=20, top_p=0.95)
    fields = {"temperature": 1.5, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2, "top_k": 7.0}
    fields |= {"presence_penalty": -1, "frequency_penalty": 2}
    qwen.chat(logit_bias={"5": -100}, **fields)
    assert qwen.engine.requests[-1].sampling == Sampling(logit_bias=((5, -100.0),), **fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 10**30}, {"top_k": 0}),
        ({"temperature": 1e-300}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0, "top_p": 1}),
    ],
)
def test_extreme_sampling_values_reach_the_engine_as_safe_ones(qwen, fields, expected):
    qwen.chat(**fields)
    sampling = qwen.engine.requests[-1].sampling
    assert {name: getattr(sampling, name) for name in expected} == expected


def test_max_tokens_is_lowered_to_the_remaining_context(api):
    api.chat()
    api.chat(max_tokens=10**30, min_tokens=10**20)
    for request in api.engine.requests:
        assert request.min_tokens <= request.max_tokens == CONTEXT_TOKENS - len(request.prompt)
    assert api.chat(max_tokens=50, max_completion_tokens=1).choices[0].finish_reason == "length"


def test_logprobs_carry_the_bytes_of_partial_characters(api):
    tokens = api.engine.say(RARE)
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": len(tokens) - 1}
    entries = api.chat(**fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == RARE.encode()
    assert [entry.logprob for entry in entries] == [-token / 1024 for token in tokens[:-1]]
    assert [top.logprob for top in entries[0].top_logprobs] == [-100 / 1024, -101 / 1024]
    assert not any("\ufffd" in entry.token for entry in entries)
    chunks = api.chat(stream=True, **fields)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_logprobs_that_are_not_finite_stay_valid_json(api, value):
    api.engine.score = lambda token: value
    entry = api.chat(logprobs=True, top_logprobs=1, stream=True)[0].choices[0].logprobs.content[0]
    assert (entry.logprob, entry.top_logprobs[0].logprob) == (-9999, -9999)
    assert set(api.complete(logprobs=1).choices[0].logprobs.token_logprobs) == {-9999}


def test_content_parts_and_the_developer_role(api):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    api.chat([{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}])
    assert prompt_text(api).startswith("<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\none\ntwo<|")


def test_a_reply_sent_back_as_history_renders(api):
    api.chat([*HELLO, api.chat().choices[0].message.model_dump(), *HELLO])
    assert "assistant\nHi there<|im_end|>" in prompt_text(api)


def test_the_final_message_can_be_continued(api):
    api.chat([*HELLO, {"role": "assistant", "content": "Well,"}], continue_final_message=True)
    assert prompt_text(api).endswith("assistant\nWell,")


def test_thinking_is_separated_from_the_answer(qwen):
    qwen.engine.say("<think>\nLet me see.\n</think>\n\nIt is <think>.")
    message, chunks = qwen.chat().choices[0].message, qwen.chat(stream=True)
    for field in ("reasoning_content", "reasoning"):
        assert getattr(message, field) == streamed(chunks, field) == "Let me see."
    assert message.content == streamed(chunks) == "It is <think>."


def test_thinking_can_be_switched_off(qwen):
    message = qwen.chat(chat_template_kwargs={"enable_thinking": False}).choices[0].message
    assert prompt_text(qwen).endswith("<think>\n\n</think>\n\n")
    assert (message.content, message.model_extra) == ("Hi there", {})


def test_a_sentencepiece_model_keeps_its_leading_space_and_has_one_bos():
    assets = sentencepiece_assets()
    with serve(TextCodec(assets)) as api:
        api.engine.say("hello 🦩")
        assert api.chat().choices[0].message.content == " hello 🦩"
        logprobs = api.complete("the world", echo=True, logprobs=0, max_tokens=1).choices[0].logprobs
        assert (logprobs.tokens, logprobs.text_offset) == (["<s>", " the", " world", " hello"], [0, 0, 3, 9])
        api.complete("<s>the")
        assert [(r.prompt[0], r.prompt.count(1)) for r in api.engine.requests] == [(1, 1)] * 3
        api.complete("the", add_special_tokens=False)
        assert list(api.engine.requests[-1].prompt) == ids(assets, "the")


def test_a_model_without_a_template_serves_only_completions():
    with serve(TextCodec(replace(smollm_assets(), chat_template=None))) as api:
        assert api.complete().choices[0].text == "Hi there"
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            api.chat()
