"""`mlxserve run` down the Mac's branch, on the fake Mac and the emulator."""

import json
from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest

from mlxserve.core.units import MIB
from tests import tiny
from tests.mock_hub import mock_hub
from tests.product.fake_mac import FakeMac
from tests.product.support import refusal, run_command, running
from tests.support import ON_MAC, third_party_data
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.metal,
    pytest.mark.skipif(ON_MAC, reason="on a Mac, every product test takes this branch"),
]

DEFAULT_MODEL = "mlx-community/Qwen3-30B-A3B-4bit"


def assert_answers_like_transformers(server, model, tolerance):
    prompt = list(tiny.random_tokens(0, 40))
    bias = {"65": 100}  # fixes the tokens, so that the reference can be fed the same ones
    reply = server.complete(prompt, 6, logprobs=0, logit_bias=bias)
    expected = tiny.reference_logprobs(model, prompt + [65] * 5)[-6:, 65]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=tolerance)


def test_a_bare_run_downloads_the_default_model_and_samples_as_its_maker_advises(tmp_path):
    listing = third_party_data("listings/mlx-community-Qwen3-30B-A3B-4bit.json")
    model, mac = tmp_path / "model", FakeMac(tmp_path, ram_gb=36)
    plain = tiny.write_model(tmp_path / "plain", **tiny.MOE)
    tiny.edit_json(plain / "config.json", num_experts=8, rope_theta=1e4)  # mlx-lm knows only these names
    mlx_lm.convert(str(plain), str(model), quantize=True, q_bits=4)
    awake_at_transfers = []

    class Transfers(list):
        def append(self, transfer):
            if transfer.name.endswith(".safetensors"):
                awake_at_transfers.append(mac.is_kept_awake)

    with mock_hub({}, tmp_path) as hub:
        hub.add_listing(DEFAULT_MODEL, listing, model, tmp_path / "repo")
        assert not (tmp_path / "repo" / "generation_config.json").exists()
        hub.transfers = Transfers()
        with running(tmp_path, "run", environment=mac.environment | hub.environment) as server:
            order = [f"{DEFAULT_MODEL}, the best default", "iB of mlx-community", "self-check passed"]
            assert sorted(order, key=server.log.index) == order
            assert "temperature 0.6, top-p 0.95, top-k 20" in server.log
            status = server.status()
            assert status["sampling_defaults"] == {"temperature": 0.6, "top_p": 0.95, "top_k": 20}

            def answer(**fields):
                reply = server.chat("Hello", max_tokens=24, ignore_eos=True, seed=1, **fields)
                return reply.choices[0].message.content

            assert answer() == answer(temperature=0.6, top_p=0.95, top_k=20)
            assert answer() != answer(temperature=1, top_p=1, top_k=0)
    assert status["backend"] == "metal"
    launched = {call["name"] for call in mac.calls("launch", status["pid"])}
    assert launched >= {"paged_decode", "route_experts", "top_scores"}
    assert awake_at_transfers == [True] * 4
    assert not mac.calls("idle sleep")
    assert not mac.is_kept_awake


def test_the_weights_are_wired_once_and_stay_so_until_the_exit(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path, free_percent=None)
    with running(tmp_path, "run", tiny_qwen3, environment=mac.environment) as server:
        assert "bfloat16 KV" in server.log
        assert ", wired" in server.log
        status = server.status()
        assert server.get("/status").json()["memory"]["limit_bytes"] == mac.model.working_set_bytes
        assert mac.calls("kernel")[0]["pid"] != status["pid"] == mac.calls("kernel")[-1]["pid"]
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.3)
        rested = server.status()

        mac.pass_time(8)
        assert mac.is_kept_awake
        server.complete([list(tiny.random_tokens(seed, 1100)) for seed in range(2)], 1)
        grown = server.status()
        assert grown["kv_allocated_bytes"] > rested["kv_allocated_bytes"]

        def has_let_go():
            mac.pass_time(2)
            return server.get("/health").status_code == 200 and not mac.is_kept_awake

        wait_for(has_let_go, "the power assertion to end")
        server.complete([1, 2, 3], 1)
    *wirings, last = mac.calls("wire")
    assert last["wired"] == 0
    for call in wirings:
        assert call["cached"] == 0
        assert status["weights_bytes"] < call["wired"] == call["active"] < call["limit"]
    for call, state in zip(
        [*wirings[:2], max(wirings, key=lambda call: call["limit"])], (status, rested, grown), strict=True
    ):
        long_lived_bytes = state["weights_bytes"] + state["kv_allocated_bytes"]
        assert long_lived_bytes <= call["active"] < call["limit"] < long_lived_bytes + 20 * MIB
    assert not mac.calls("rewire") + mac.calls("idle sleep")


@pytest.mark.slow
def test_a_slow_gpu_reads_a_long_first_prompt_and_a_request_waits_behind_it_through_sleep(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=16384, **sizes)
    # Attention is left to MLX: its shortest chunks would take the emulator minutes at this depth.
    mac = FakeMac(tmp_path, prefill_tokens_per_second=30, slow_kernels=["attention"])
    flags = ("--max-num-seqs", "1", "--queue-timeout", "3000", "--dtype", "float32")
    with (
        running(tmp_path, "run", model, *flags, environment=mac.environment) as server,
        ThreadPoolExecutor() as pool,
    ):
        pid, began_at = server.status()["pid"], mac.state.skipped_seconds
        first = pool.submit(server.complete, list(tiny.random_tokens(0, 12000)), 2, ignore_eos=True)
        health = [server.get("/health").status_code]
        wait_for(lambda: health.append(server.get("/health").status_code) or server.status()["running"])
        second = pool.submit(server.complete, [1, 2, 3], 2, ignore_eos=True)
        wait_for(lambda: health.append(server.get("/health").status_code) or server.status()["waiting"])
        mac.sleep(8 * 3600)
        wait_for(lambda: health.append(server.get("/health").status_code) or first.done(), seconds=280)
        assert first.result().usage.prompt_tokens == 12000
        assert second.result().usage.completion_tokens == 2
        assert set(health) == {200}
        assert server.status()["pid"] == pid
    assert mac.state.skipped_seconds - began_at >= 12000 / 30
    assert not mac.calls("idle sleep")


@pytest.mark.slow
def test_a_step_that_holds_up_the_display_is_halved_and_blames_no_request(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path, prefill_tokens_per_second=500)
    with running(tmp_path, "run", tiny_qwen3, "--swap-space", "0", environment=mac.environment) as server:
        mac.state.steps_to_kill = 2
        assert (
            server.complete(list(tiny.random_tokens(0, 1500)), 2, ignore_eos=True).usage.completion_tokens
            == 2
        )
        pid = server.status()["pid"]
        assert "with at most 512 tokens" in server.log
    # A quarter of 0.8 s, where the first engine would have read 400 tokens a step.
    assert max(call["tokens"] for call in mac.calls("step", pid) if call["start"]) <= 101
    last_wirings = {call["pid"]: call["wired"] for call in mac.calls("wire")}
    assert list(last_wirings.values()) == [0, 0, 0]


@pytest.mark.slow
def test_an_engine_whose_gpu_hangs_unwires_before_it_is_replaced(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path)
    with (
        running(tmp_path, "run", tiny_qwen3, environment=mac.environment) as server,
        ThreadPoolExecutor() as pool,
    ):
        pid, mac.state.is_gpu_hung = server.status()["pid"], True
        reply = pool.submit(server.complete, [1, 2, 3], 2, ignore_eos=True)
        wait_for(lambda: mac.pass_time(1) or server.get("/health").status_code == 503)
        mac.pass_time(30)
        assert "The engine stopped" not in server.log
        wait_for(lambda: mac.pass_time(1) or "made no progress for 6" in server.log)
        mac.state.is_gpu_hung = False
        assert reply.result().usage.completion_tokens == 2
        assert mac.calls("wire", pid)[-1]["wired"] == 0


@pytest.mark.slow
def test_an_engine_unwires_when_its_server_is_killed(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path)
    with (
        running(tmp_path, "run", tiny_qwen3, environment=mac.environment) as server,
        ThreadPoolExecutor() as pool,
    ):
        mac.state.is_gpu_hung = True
        pool.submit(server.complete, [1, 2, 3], 2)
        wait_for(lambda: len(mac.calls("wire")) == 2, "the pool to grow for the step")
        server.process.kill()
        server.process.wait()
        wait_for(lambda: mac.calls("wire")[-1]["wired"] == 0, "the engine to unwire")
        wait_for(lambda: not mac.is_kept_awake, "the power assertion to end")


@pytest.mark.slow
def test_kernels_that_fail_their_check_give_way_to_gather(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path, kernel_prefix="return;\n", macos="14.7")
    with running(tmp_path, "run", tiny_qwen3, "--dtype", "float32", environment=mac.environment) as server:
        assert "falls back to gathering" in server.log
        assert "not wired (that needs macOS 15)" in server.log
        assert server.status()["backend"] == "mlx"
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.01)
    assert not mac.calls("wire")


@pytest.mark.slow
def test_a_kernel_that_is_slower_gives_way_and_doctor_says_so(tmp_path, tiny_qwen3):
    mac = FakeMac(tmp_path, slow_kernels=["attention"])
    with running(
        tmp_path, "run", tiny_qwen3, "--max-num-batched-tokens", "64", environment=mac.environment
    ) as server:
        assert "plain MLX where it is faster (11 of 29 timings)" in server.log
        assert_answers_like_transformers(server, tiny_qwen3, tolerance=0.3)
        pid = server.status()["pid"]
    launched = {call["name"] for call in mac.calls("launch", pid)}
    assert "rotate_heads" in launched
    assert "paged_decode" not in launched

    report = json.loads(run_command(tmp_path, "doctor", "--json", environment=mac.environment).stdout)
    [check] = [check for check in report["checks"] if check["name"] == "kernel choice"]
    assert "kernels in 18 of 29 timings, plain MLX for attention (batch 1, depth 256)" in check["detail"]
    choices = {(each["kernel"], each["choice"]) for each in check["measurements"][0]["timings"]}
    assert choices == {
        ("attention", "plain"),
        ("rotate", "kernel"),
        ("swiglu", "kernel"),
        ("top_k", "kernel"),
        ("top_p", "kernel"),
    }
    assert len(mac.calls("time")) == 29


@pytest.mark.slow
def test_overrides(tmp_path, tiny_qwen3):
    flags = ("--no-wire", "--attention", "gather", "--threads", "2", "--gpu-memory-utilization", "0.5")
    mac = FakeMac(tmp_path, ram_gb=64)
    with running(tmp_path, "run", tiny_qwen3, *flags, environment=mac.environment) as server:
        assert "not wired (--no-wire)" in server.log
        assert "--threads has no effect" in server.log
        assert (
            server.get("/status").json()["memory"]["server_limit_bytes"] == mac.model.working_set_bytes // 2
        )
    assert not mac.calls("wire") + mac.calls("kernel") + mac.calls("time")


@pytest.mark.parametrize(("ram_gb", "model"), [(8, "Qwen3-4B-4bit"), (32, "Qwen3-30B-A3B-4bit")])
def test_the_default_follows_the_device(tmp_path, ram_gb, model):
    with mock_hub({}, tmp_path) as hub:
        mac = FakeMac(tmp_path, ram_gb=ram_gb).environment | hub.environment
        assert f"mlx-community/{model}" in refusal(tmp_path, "run", "--port", 0, environment=mac)
