"""Filling in the middle, by `suffix` and by llama.cpp's /infill."""

import openai
import pytest

from tests.server import agents

CURSOR = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


def test_a_suffix_is_put_between_the_models_own_marks(qwen):
    qwen.engine.say("pass")
    assert qwen.complete("a<|fim_middle|>", suffix="b").choices[0].text == "pass"
    (request,) = qwen.engine.requests
    assert agents.prompt(qwen) == "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>b<|fim_middle|>"
    assert request.prompt.count(request.prompt[-1]) == 1
    assert qwen.engine.assets.tokenizer.token_to_id("<|fim_pad|>") in request.stop_token_ids


def test_a_model_without_the_marks_says_so(api):
    with pytest.raises(openai.BadRequestError, match="no tokens for filling in the middle"):
        api.complete("a", suffix="b")


def test_infill_takes_other_files_and_the_start_of_the_line(qwen):
    qwen.engine.say("return 1")
    body = CURSOR | {"prompt": "    ", "input_extra": [{"filename": "a.py", "text": "A = 1\n"}]}
    assert qwen.http.post("/infill", json=body).json()["content"] == "return 1"
    assert "<|file_sep|>a.py\nA = 1\n<|file_sep|>" in agents.prompt(qwen)
    assert agents.prompt(qwen).endswith("<|fim_prefix|>def f():\n    <|fim_suffix|>\nf()<|fim_middle|>")


def test_a_fill_ends_at_a_line_that_is_indented_less(qwen):
    qwen.engine.say("a = 1\n    b = 2\nprint(b)\n")
    reply = qwen.http.post("/infill", json=CURSOR | {"n_indent": 4, "response_fields": ["content"]}).json()
    assert reply == {"content": "a = 1\n    b = 2\n"}


def test_an_editor_may_only_prefill(qwen):
    reply = qwen.http.post("/infill", json=CURSOR | {"n_predict": 0}).json()
    assert (reply["content"], qwen.engine.requests[0].max_tokens) == ("", 1)
