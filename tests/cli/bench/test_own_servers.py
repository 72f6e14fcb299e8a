"""The command and the benchmarks, with servers that they start."""

import contextlib
import importlib
import json
import math
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from mlxserve.cli.bench import command, random_model, servers
from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.servers import Launch, started
from mlxserve.cli.inspection import doctor
from mlxserve.core.errors import UserError
from mlxserve.core.status import Check
from tests.product.support import run_command
from tests.support import third_party_data


@pytest.fixture
def moe_script(benchmarks):
    return importlib.import_module("compare_moe_to_dense")


@pytest.fixture
def small_moe(moe_script, tmp_path):
    small = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    small |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "vocab_size": 320}
    random_model.build(tmp_path / "model", moe_script.MOE | small | {"max_position_embeddings": 8192})
    return tmp_path / "model"


def left_running(folder):
    return [
        p.info for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or ())
    ]


@pytest.mark.slow
def test_bench_starts_and_ends_a_server(small_moe, tmp_path):
    flags = "--measures all --prefill-tokens 100 --depths 50,100,200,7000 --clients 2 --freeze-tokens 200"
    flags += " --workloads prose --decode-tokens 64 --rounds 1 --max-model-len 6000 --threads 1 --json"
    flags += " --max-num-seqs 3"  # so that the busy client's prompts are still queued when the newcomer comes
    result = run_command(tmp_path, "bench", small_moe, *flags.split())
    assert result.returncode == 0, result.stderr
    rows = {(row["measure"], row["size"]): row for row in json.loads(result.stdout)["servers"][0]["results"]}
    assert "the context holds 6,000" in rows["depth", 7000]["skipped"]
    assert (rows["prefill", 100]["prompt_tokens"], rows["prefill", 100]["cached_tokens"]) == (100, 0)
    assert rows["depth", 200]["cached_tokens"] >= 64
    assert rows["concurrency", 2]["completion_tokens"] == 64
    assert rows["freeze", 200]["longest_pause_ms"]["median"] > 0
    assert all(rows["fairness", crowd]["share_of_limit"]["median"] > 0 for crowd in ("batch", "keys"))
    assert not left_running(small_moe)


@pytest.fixture
def launches(mock, monkeypatch):
    """Every server that would be started is the mock."""
    asked = []

    def pretend(launch):
        asked.append(launch)
        return contextlib.nullcontext(mock.url)

    monkeypatch.setattr(servers, "started", pretend)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return asked


def test_only_text_runs_with_the_default_speculation(launches, small_moe):
    plan = BenchPlan(measures="decode,concurrency,text", decode_tokens=8, rounds=1)
    unset = dict.fromkeys(("url", "name", "api_key", "plot"))
    assert command.run_bench(plan, model=str(small_moe), server_flags={}, as_json=True, **unset) == 0
    assert [launch.environment for launch in launches] == [{"MLXSERVE_SPECULATIVE": "off"}, {}]


def test_fairness_asks_as_two_clients_and_compares_with_the_limit(launches, mock, small_moe, capsys):
    plan = BenchPlan(measures="fairness", fairness_prompts=5, decode_tokens=8, rounds=1)
    unset = dict.fromkeys(("url", "name", "api_key", "plot"))
    assert command.run_bench(plan, model=str(small_moe), server_flags={}, as_json=False, **unset) == 0
    ours, other = json.loads(launches[0].environment["MLXSERVE_API_KEY"])
    sent = [
        (sender.removeprefix("Bearer "), len(body["prompt"]) if isinstance(body["prompt"], list) else 1)
        for sender, body in zip(mock.senders, mock.requests, strict=True)
    ]
    counts = Counter(sent[2:])
    assert counts.pop((other, 1)) == 5
    assert sent[-1] == (ours, 1)  # the newcomer comes only when the server has taken in all the others
    assert counts == {(ours, 5): 1, (ours, 1): 6}
    printed = capsys.readouterr().out
    for crowd in ("batch", "keys"):
        figures = "10 ms, within the limit of 3 x 10 ms alone + 70 ms for one reply: 0.10 of it."
        assert f"Fairness ({crowd}): a newcomer's first token {figures}" in printed


def test_a_revision_reaches_the_server_with_the_repository_and_not_a_path(launches, small_moe, monkeypatch):
    asked = []
    monkeypatch.setattr(command, "find_model", lambda model: asked.append(model) or small_moe)
    plan, unset = BenchPlan(measures="decode", rounds=1), dict.fromkeys(("url", "name", "api_key", "plot"))
    command.run_bench(plan, model="owner/repo", server_flags={"revision": "v1"}, as_json=True, **unset)
    assert asked == ["owner/repo@v1"]
    assert launches[0].command[-2:] == ["owner/repo@v1", "--revision=v1"]


def test_a_server_that_cannot_start_says_why():
    launch = Launch([sys.executable, "-c", "raise SystemExit('error: It does not fit.')"])
    with pytest.raises(UserError, match="did not start: It does not fit"), started(launch):
        pass


def test_the_report_has_results_and_nothing_personal(
    benchmarks, launches, mock, small_moe, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        doctor, "run_checks", lambda: [Check("state", "ok", f"{tmp_path}/state can be written")]
    )
    monkeypatch.chdir(tmp_path)
    flags = "--measures decode --decode-tokens 8 --rounds 2 --report report.html --json all.json --no-wire"
    words = [
        str(small_moe),
        *flags.split(),
        "--llama-server=missing",
        "--variant",
        "small:A=b --block-size 16",
    ]
    assert not importlib.import_module("compare_servers").main(words)
    ours, variant, peer = launches
    assert (variant.command, variant.environment["A"]) == ([*ours.command, "--block-size", "16"], "b")
    assert (ours.command[-1], ours.environment["MLXSERVE_SPECULATIVE"]) == ("--no-wire", "off")
    assert [request["model"] == peer.model for request in mock.requests[-6:]] == [0, 0, 1, 1, 0, 0]
    assert [
        (row["server"], row["baseline"]) for row in json.loads(Path("all.json").read_text())["ratios"]
    ] == [
        ("mlxserve", "mlx_lm.server"),
        ("mlxserve small", "mlx_lm.server"),
        ("mlxserve small", "mlxserve"),
    ]
    page = Path("report.html").read_text()
    for wanted in ("<svg", "PATH can be written", "--block-size 16", "with --llama-server", "memory_bytes"):
        assert wanted in page
    for private in (tmp_path.name, f"{Path.home()}/", sys.executable, mock.requests[-1]["prompt"]):
        assert private not in page


def test_commands_are_shown_without_folders_or_keys(benchmarks):
    words = ["A=/x/lib", "/my disk/run", "--config=/my disk/c.toml", "--api-key", "a/b", "2nd", "org/model"]
    shown = importlib.import_module("compare_servers").shown(words)
    assert shown == "A=lib run --config=c.toml --api-key HIDDEN HIDDEN org/model"


def test_llama_server_has_room_in_every_slot(benchmarks):
    llama_launch = importlib.import_module("contenders").llama_launch
    plan = BenchPlan(measures="all", depths="4096", clients="12", prefill_tokens="512")
    for measure, (slots, tokens) in {
        "concurrency": (12, 513),
        "prefill": (1, 513),
        "depth": (1, 4224),
        "freeze": (3, 6001),
    }.items():
        words = llama_launch(Path("llama-server"), Path("a.gguf"), [], plan, measure).command
        given = dict(zip(words[1::2], words[2::2], strict=True))
        assert int(given["--parallel"]) == slots
        assert int(given["--ctx-size"]) >= slots * tokens


def test_the_twins_have_the_published_widths_and_equal_active_parameters(moe_script):
    moe = moe_script.MOE
    published = json.loads(third_party_data("configs/Qwen3-30B-A3B.json").read_text())
    changed = {name for name, value in moe.items() if published.get(name) != value}
    assert changed == {"num_hidden_layers", "eos_token_id", "torch_dtype", "quantization"}

    def active(config):
        shapes = [
            shape for name, shape in random_model.shapes(config).items() if not name.endswith("mlp.gate")
        ]
        return sum(math.prod(shape[-2:]) * (8 if len(shape) == 3 else 1) for shape in shapes)

    assert active(moe) == active(moe_script.dense_twin(moe))
