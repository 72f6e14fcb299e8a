"""The arithmetic, on streams and curves that are written out."""

import json

import pytest

from mlxserve.cli.bench.measures import Sample, SkippedError, longest_pause
from mlxserve.cli.bench.plan import Case
from mlxserve.cli.bench.prompts import repeated_share
from mlxserve.cli.bench.reply import read_reply
from mlxserve.cli.bench.results import cliff, ratios
from mlxserve.cli.bench.servers import Launch, asks_for_speculation
from mlxserve.cli.bench.sweep import Outcome
from mlxserve.core.errors import UserError

DEPTHS = [250, 1000, 2000, 4000, 8000]


def line(at, text, total, finish=None):
    usage = {"prompt_tokens": 5, "completion_tokens": total}
    return at, json.dumps({"choices": [{"text": text, "finish_reason": finish}], "usage": usage}).encode()


def test_running_usage_places_uneven_chunks_and_tokens_without_text():
    reply = read_reply(0, [line(1, "", 0), line(2, "", 1), line(5, "abc", 4), line(7, "d", 5, "length")])
    assert (reply.first_token_seconds, reply.decoded_tokens, reply.decode_seconds) == (2, 4, 5)
    assert reply.inter_token_seconds == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b"[DONE]", "ended before"),
        (b'{"error": {"message": "Out of memory"}}', "Out of memory"),
        (b"[1]", "format"),
    ],
)
def test_a_broken_stream_gives_no_figure(last, message):
    with pytest.raises(UserError, match=message):
        read_reply(0, [line(1, "a", 1), (2, last)])


def test_a_straight_line_is_no_cliff():
    fit = cliff(DEPTHS, [10 + depth / 200 for depth in DEPTHS])
    assert [fit[key] for key in ("ratio", "step_ratio", "intercept_ms", "slope_ms_per_1000_tokens")] == (
        pytest.approx([1, 1, 10, 5])
    )


@pytest.mark.parametrize("token_ms", [[13, 13, 100, 100, 100], [10, 10, 10, 10, 40], [10, 11, 25, 14, 18]])
def test_a_step_or_a_spike_is_a_cliff(token_ms):
    fit = cliff(DEPTHS, token_ms)
    assert min(fit["ratio"], fit["step_ratio"]) > 1.5


def test_a_pause_counts_if_it_reaches_into_the_long_prompt():
    arrivals = [0, 9, 10, 11, 14, 30]
    assert (longest_pause(arrivals, 9.5, 12), longest_pause(arrivals, 8, 12)) == (3, 9)
    with pytest.raises(SkippedError, match="ended before"):
        longest_pause(arrivals, 9.5, 31)


def test_ratios_pair_the_rounds():
    def outcomes(*rates):
        return {Case("decode", 8): Outcome({turn: Sample(rate, ()) for turn, rate in enumerate(rates)})}

    [row] = ratios({"a": outcomes(10, 40, 90, 1), "b": outcomes(10, 5, 30)}, [("a", "b")])
    assert row["ratio"] == {"median": 3, "min": 1, "max": 8}


def test_repeats_tell_a_copy_from_new_text():
    assert repeated_share("say a b c d e", "a b c d e") == 3 / 5
    assert repeated_share("say a b c d e", "e d c b a") == 0


@pytest.mark.parametrize(
    ("flags", "variable", "asks"),
    [
        ("", "", False),
        ("--speculative=ngram", "off", True),
        ("--speculative off", "ngram", False),
        ("", "ngram", True),
        ("--draft-model small", "", True),
    ],
)
def test_who_asked_for_speculation(flags, variable, asks):
    assert asks_for_speculation(Launch(flags.split(), {"MLXSERVE_SPECULATIVE": variable})) == asks
