"""`mlxserve run` down the Mac's branch, with a fake device and the emulator."""

import json
import os
import sys
from pathlib import Path

import pytest

from mlxserve.core.units import GIB, MIB
from tests import tiny
from tests.mock_hub import mock_hub
from tests.product.support import refusal, run_command, running
from tests.support import ROOT

pytestmark = [
    pytest.mark.metal,
    pytest.mark.skipif(sys.platform == "darwin", reason="on a Mac, every product test takes this branch"),
]


def fake_mac(folder, ram_gb=16, **machine):
    return {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).parent / "fake_mac")]),
        "FAKE_MAC": json.dumps({"ram_gb": ram_gb, "calls": str(folder / "calls.jsonl"), **machine}),
    }


def calls(folder, kind):
    path = folder / "calls.jsonl"
    recorded = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [call for call in recorded if call["call"] == kind]


def assert_answers_like_transformers(server, model, tolerance):
    prompt = list(tiny.random_tokens(0, 40))
    bias = {"65": 100}  # fixes the tokens, so that the reference can be fed the same ones
    reply = server.complete(prompt, 6, logprobs=0, logit_bias=bias)
    expected = tiny.reference_logprobs(model, prompt + [65] * 5)[-6:, 65]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=tolerance)


def test_from_device_query_through_self_check_and_wiring_to_an_answer(tmp_path, tiny_qwen3):
    with (
        mock_hub({"mlx-community/Qwen3-8B-4bit": tiny_qwen3}, tmp_path) as hub,
        running(tmp_path, "run", environment=fake_mac(tmp_path) | hub.environment) as server,
    ):
        order = ["mlx-community/Qwen3-8B-4bit, the best default", "KiB of mlx-community", "self-check passed"]
        assert sorted(order, key=server.log.index) == order
        assert "bfloat16 KV" in server.log
        assert ", wired" in server.log
        status = server.status()
        assert status["backend"] == "metal"
        assert server.get("/status").json()["memory"]["limit_bytes"] == int(16 * GIB * 2 / 3)
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.4)
        assert server.chat("Hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3

        rested = server.status()
        kernel_users = [call["pid"] for call in calls(tmp_path, "kernel")]
        assert kernel_users[0] != status["pid"] == kernel_users[-1]

        server.complete([list(tiny.random_tokens(seed, 1100)) for seed in range(2)], 1)
        grown = server.status()
        assert grown["kv_allocated_bytes"] > rested["kv_allocated_bytes"]
    wirings = calls(tmp_path, "wire")
    assert [call["limit"] for call in wirings[::2]] == [0, 0, 0]
    for call, state in zip(wirings[1::2], (status, rested, grown), strict=True):
        long_lived_bytes = state["weights_bytes"] + state["kv_allocated_bytes"]
        assert call["cached"] == 0
        assert long_lived_bytes <= call["active"] < call["limit"] < long_lived_bytes + 20 * MIB


@pytest.mark.slow
def test_kernels_that_fail_their_check_give_way_to_gather(tmp_path, tiny_qwen3):
    mac = fake_mac(tmp_path, kernel_prefix="return;\n", macos="14.7")
    with running(tmp_path, "run", tiny_qwen3, "--dtype", "float32", environment=mac) as server:
        assert "falls back to gathering" in server.log
        assert "not wired (that needs macOS 15)" in server.log
        assert server.status()["backend"] == "mlx"
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.01)
    assert not calls(tmp_path, "wire")


@pytest.mark.slow
def test_a_kernel_that_is_slower_gives_way_and_doctor_says_so(tmp_path, tiny_qwen3):
    mac = fake_mac(tmp_path, slow_kernels=["attention"])
    with running(tmp_path, "run", tiny_qwen3, "--max-num-batched-tokens", "64", environment=mac) as server:
        assert "plain MLX where it is faster (11 of 25 timings)" in server.log
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.4)
        pid = server.status()["pid"]
    assert {call["name"] for call in calls(tmp_path, "run") if call["pid"] == pid} >= {"rotate_heads"}
    assert "paged_decode" not in {call["name"] for call in calls(tmp_path, "run") if call["pid"] == pid}

    report = json.loads(run_command(tmp_path, "doctor", "--json", environment=mac).stdout)
    [check] = [check for check in report["checks"] if check["name"] == "kernel choice"]
    assert "kernels in 14 of 25 timings, plain MLX for attention (batch 1, depth 256)" in check["detail"]
    choices = {(each["kernel"], each["choice"]) for each in check["measurements"][0]["timings"]}
    assert choices == {
        ("attention", "plain"),
        ("rotate", "kernel"),
        ("swiglu", "kernel"),
        ("top_k", "kernel"),
    }
    assert len(calls(tmp_path, "time")) == 25


@pytest.mark.slow
def test_overrides(tmp_path, tiny_qwen3):
    flags = ("--no-wire", "--attention", "gather", "--threads", "2", "--gpu-memory-utilization", "0.5")
    with running(tmp_path, "run", tiny_qwen3, *flags, environment=fake_mac(tmp_path, 64)) as server:
        assert "not wired (--no-wire)" in server.log
        assert "--threads has no effect" in server.log
        assert server.get("/status").json()["memory"]["limit_bytes"] == 24 * GIB
    assert not calls(tmp_path, "wire") + calls(tmp_path, "kernel") + calls(tmp_path, "time")


@pytest.mark.parametrize(("ram_gb", "model"), [(8, "Qwen3-4B-4bit"), (32, "Qwen3-30B-A3B-4bit")])
def test_the_default_follows_the_device(tmp_path, ram_gb, model):
    with mock_hub({}, tmp_path) as hub:
        mac = fake_mac(tmp_path, ram_gb) | hub.environment
        assert f"mlx-community/{model}" in refusal(tmp_path, "run", "--port", 0, environment=mac)
