"""The command, against endpoints whose counts and timings are known."""

import json
import socket
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from mlxserve.cli.bench import measures
from mlxserve.cli.bench.measures import Fairness
from mlxserve.cli.main import app
from mlxserve.core.errors import UserError


def invoke(*words):
    return CliRunner().invoke(app, ["bench", *map(str, words)], catch_exceptions=False)


def bench(mock, flags, status=0):
    result = invoke("--url", mock.url, "--json", "--decode-tokens", 20, *flags.split())
    assert result.exit_code == status, result.output
    report = json.loads(result.stdout)
    assert report["version"] == 1
    return report["servers"][0]


def rates(server):
    return [row["tokens_per_second"]["median"] for row in server["results"]]


def test_each_sweep_gives_the_known_rate(mock):
    mock.cached_share = 1e-9
    server = bench(mock, "--prefill-tokens 512 --depths 100,200,300 --clients 4")
    assert rates(server) == pytest.approx([51200, 100, 100, 100, 100, 400])
    prefill, decode, depth, *_ = server["results"]
    assert (prefill["prompt_tokens"], depth["prompt_tokens"], len(decode["rounds"])) == (512, 100, 3)
    for times in ("first_token_ms", "inter_token_ms"):
        assert decode[times] == pytest.approx({"p50": 10, "p90": 10, "p99": 10})
    assert server["cliff"]["ratio"] == pytest.approx(1)
    assert "looped" in server["notes"][0]


def test_a_strict_chat_server_with_a_role_chunk_and_four_tokens_a_chunk(mock):
    mock.chat_only, mock.strict, mock.chunk_tokens = True, True, 4
    [row] = bench(mock, "--measures decode")["results"]
    assert row["tokens_per_second"]["median"] == pytest.approx(400)
    assert (row["first_token_ms"]["p50"], row["inter_token_ms"]["p50"]) == pytest.approx((20, 2.5))


def test_early_stops_count_what_came_or_are_skipped(mock):
    mock.stops_after = 12
    server = bench(mock, "--measures decode,concurrency --clients 2")
    assert rates(server) == pytest.approx([100, 200])
    assert "stopped early" in server["notes"][0]
    mock.stops_after = 3
    assert "stopped after 3" in bench(mock, "--measures decode", status=1)["results"][0]["skipped"]


def test_an_answer_in_one_chunk_has_no_decode_rate(mock):
    mock.chunk_tokens = 1000
    assert "at once" in bench(mock, "--measures decode", status=1)["results"][0]["skipped"]


def test_prefill_never_repeats_a_prompt_and_refuses_a_cache(mock):
    for _ in range(2):
        bench(mock, "--measures prefill --prefill-tokens 100,200")
    starts = [request["prompt"][:50] for request in mock.requests if request["max_tokens"] == 1]
    assert len(set(starts)) == len(starts) == 12
    mock.cached_share = 0.5
    assert "from a cache" in bench(mock, "--measures prefill", status=1)["results"][0]["skipped"]


@pytest.mark.parametrize(("owner", "keeps_prompts"), [("llamacpp", 1), ("mlxserve", 100)])
def test_depths_read_the_long_prompt_once(mock, owner, keeps_prompts):
    mock.cards[0]["owned_by"], mock.keeps_prompts = owner, keeps_prompts
    server = bench(mock, "--measures depth --depths 2000,4000,8000")
    assert [len(row["rounds"]) for row in server["results"]] == [3, 3, 3]
    assert 8000 < mock.read_tokens < 8400


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ({"cards": [{"id": "mock", "max_model_len": 500}]}, "needs 1,020 tokens, and the context holds 500"),
        ({"context_tokens": 500}, "beyond the context"),
        ({"cuts_prompts_to": 500}, "cut the prompt of 1,000 tokens to 501"),
    ],
)
def test_a_depth_beyond_the_context_is_skipped(mock, quirk, reason):
    vars(mock).update(quirk)
    fits, beyond = bench(mock, "--measures depth --depths 200,1000")["results"]
    assert (len(fits["rounds"]), beyond["rounds"]) == (3, [])
    assert reason in beyond["skipped"]


def test_a_failure_keeps_the_other_results(mock):
    mock.fails_from_tokens = 900
    prefill, decode = bench(mock, "--measures prefill,decode --prefill-tokens 1000", status=1)["results"]
    assert "500: Out of memory" in prefill["failed"]
    assert decode["rounds"] == pytest.approx([100] * 3)


def test_a_silent_server_times_out(mock):
    mock.hangs = True
    with pytest.raises(UserError, match="Raise --timeout"):
        bench(mock, "--timeout 0.1")


def test_text_samples_only_where_it_says_and_lets_answers_end(mock):
    assert rates(bench(mock, "--measures text --rounds 1")) == pytest.approx([100] * 5 + [4 * 20 / 0.21])
    chats = [request for request in mock.requests if "messages" in request]
    assert [request["temperature"] for request in chats] == [0, 0, 0, 0, 0.7, 0, 0, 0, 0]
    assert len({request["messages"][0]["content"] for request in chats[-4:]}) == 4
    assert not any("ignore_eos" in request for request in chats)


def test_key_and_model_name(mock):
    mock.key, mock.cards = "secret", [{"id": "a"}, {"id": "b"}]
    with pytest.raises(UserError, match=r"401.*--api-key"):
        bench(mock, "")
    with pytest.raises(UserError, match=r"\(a, b\).*--model"):
        bench(mock, "--api-key secret")
    assert "secret" not in json.dumps(bench(mock, "--api-key secret --model b --measures decode"))
    assert {request["model"] for request in mock.requests} == {"b"}


def test_chunks_are_never_counted_as_tokens(mock):
    mock.sends_usage = False
    with pytest.raises(UserError, match="no token counts"):
        bench(mock, "")


def test_a_dead_url():
    # macOS refuses a connection only once the port is closed. Until then it leaves the client waiting.
    with socket.create_server(("127.0.0.1", 0)) as closing:
        port = closing.getsockname()[1]
    with pytest.raises(UserError, match="Cannot reach"):
        invoke("--url", f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("MODEL", "either a MODEL"),
        ("--threads 2", "--threads is for a server that bench starts"),
        ("--depths 1,x", "--depths is '1,x'"),
        ("--clients 0", "--clients is '0'"),
        ("--measures speed", "no 'speed'"),
        ("--timeout nan", "--timeout must"),
        ("--plot a.txt", ".png or .svg"),
        ("--plot no/such/a.png", "Cannot write"),
        ("--plot a.png", "-m pip install matplotlib"),
    ],
)
def test_bad_flags_are_refused_before_any_request(mock, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=message):
        invoke("--url", mock.url, *flags.split())
    assert not mock.requests


def test_table_and_plot(mock, tmp_path):
    mock.cards = [{"id": "$\\odd$\x1b[2J"}]
    flags = ["--measures", "decode,depth", "--depths", "50,100,200", "--decode-tokens", 8]
    text = invoke("--url", mock.url, *flags, "--plot", tmp_path / "plot.svg").stdout
    assert "decode 8 16 8 100.0 10/10/10 10.0/10.0/10.0" in " ".join(text.split())
    assert "within 1.00x" in text
    assert "\x1b" not in text
    groups = [group.get("id") for group in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert {"axes_1", "axes_2"} <= set(groups)


def test_a_plot_replaces_a_file_only_when_told_to(mock, tmp_path):
    pytest.importorskip("matplotlib")
    (plot := tmp_path / "plot.svg").write_text("my drawing")
    with pytest.raises(UserError, match=r"left alone.*--overwrite"):
        bench(mock, f"--measures decode --plot {plot}")
    assert (plot.read_text(), mock.requests) == ("my drawing", [])
    bench(mock, f"--measures decode --plot {plot} --overwrite")
    assert "<svg" in plot.read_text()


def test_fairness_at_a_url_says_what_it_skips(mock):
    batch, keys = bench(mock, "--measures fairness")["results"]
    assert batch["share_of_limit"]["median"] == pytest.approx(10 / (3 * 10 + 190))
    assert max(len(body["prompt"]) for body in mock.requests if isinstance(body["prompt"], list)) == 200
    assert "two keys" in keys["skipped"]
    mock.chat_only = True
    assert "/v1/completions" in bench(mock, "--measures fairness", status=1)["results"][0]["skipped"]


def test_fairness_says_when_a_newcomer_waits_too_long(mock, monkeypatch):
    late = Fairness(beside_seconds=68, alone_seconds=1, reply_seconds=5)
    monkeypatch.setattr(measures, "Fairness", lambda *_: late)
    printed = invoke("--url", mock.url, "--measures", "fairness", "--rounds", 1).stdout
    assert "68000 ms, over the limit of 3 x 1000 ms alone + 5000 ms for one reply: 8.50 of it." in printed
