from mlxserve.cli.chat.answer import Answer
from mlxserve.launcher.client import StreamChunk
from tests.cli.chat.mock_endpoint import delta, ending


def answered(*text_times, reason="stop"):
    answer = Answer(asked_at=0.0)
    answer.add(StreamChunk(**delta(role="assistant", content="")), 0.1)
    for now in text_times:
        answer.add(StreamChunk(**delta(content="x")), now)
    for event in ending(reason)[:-1]:
        answer.add(StreamChunk(**event), 9.0)
    return answer


def test_the_rate_leaves_out_prefill():
    expected = "10 tokens · 3.0 tok/s · first token 2.00 s · context 100/400 (25%)"
    assert answered(2.0, 5.0).figures(400) == expected


def test_an_answer_in_one_piece_is_timed_from_the_question():
    assert answered(2.0).figures(None) == "10 tokens · 5.0 tok/s · first token 2.00 s · context 100"


def test_a_cut_answer_names_the_limit_that_it_met():
    assert answered(1.0).why_cut(100) is None
    assert "context is full" in answered(1.0, reason="length").why_cut(100)
    assert "max_tokens" in answered(1.0, reason="length").why_cut(400)
