"""Starting, failing to start, and stopping."""

import shutil
import socket
import sys

import psutil
import pytest

from tests import tiny
from tests.mock_hub import mock_hub
from tests.product.support import refusal, running


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--block-size", "24"], "16, 32, 64"),
        (["--memory-limit", "lots"], "--memory-limit: 'lots' is not a size"),
        (["--kv-cache-memory", "8"], "Add a unit"),
        (["--kv-cache-memory", "2k"], "cannot hold one page"),
        (["--gpu-memory-utilization", "90"], "at most 1"),
        (["--memory-limit", "100m"], "does not fit"),
        (["--max-model-len", "4096"], "more than the model's 2048"),
        (["--max-model-len", "2000", "--pa-gpu-mem", "1"], "that the KV cache holds"),
        (["--chat-template", "absent.jinja"], "absent.jinja is missing"),
        (["--host", "x" * 300], "Check --host"),
    ],
)
def test_bad_flags(tmp_path, tiny_qwen3, flags, words):
    assert words in refusal(tmp_path, "serve", tiny_qwen3, "--port", 0, *flags)


def test_a_taken_port(tmp_path, tiny_qwen3):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal(tmp_path, "serve", tiny_qwen3, "--port", taken.getsockname()[1])


def test_a_path_that_is_not_there_stays_text(tmp_path):
    assert r"no folder './\x1b[2Jnone'" in refusal(tmp_path, "serve", "./\x1b[2Jnone", "--port", 0)


@pytest.mark.slow
def test_a_download_is_announced_takes_no_code_and_then_starts_offline(tmp_path, tiny_qwen3):
    repo = shutil.copytree(tiny_qwen3, tmp_path / "repo")
    (repo / "modeling.py").write_text("raise SystemExit('remote code ran')")
    (repo / "consolidated.safetensors").write_text("a second copy of the weights")
    tiny.edit_json(repo / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    with mock_hub({"maker/tiny": repo}, tmp_path) as hub:
        with running(tmp_path, "serve", "maker/tiny", environment=hub.environment) as server:
            assert "KiB of maker/tiny" in server.log
            assert "Downloading: " in server.log
            assert "Loading weights: " in server.log
        assert set(hub.downloads) == {path.name for path in tiny_qwen3.iterdir()}
    with running(tmp_path, "serve", "maker/tiny", environment=hub.environment) as server:
        assert server.complete([1], 1).usage.completion_tokens == 1
    assert "cannot be reached" in refusal(
        tmp_path, "serve", "maker/other", "--port", 0, environment=hub.environment
    )


@pytest.mark.slow
def test_hub_refusals(tmp_path, tiny_qwen3):
    unknown = shutil.copytree(tiny_qwen3, tmp_path / "unknown")
    tiny.edit_json(unknown / "config.json", model_type="rwkv")
    with mock_hub({"a/gated": tiny_qwen3, "a/rwkv": unknown}, tmp_path, gated=["a/gated"]) as hub:
        for model, words in {
            "a/gated": "is gated",
            "a/misspelt": "spelling",
            "a/rwkv": "'rwkv' is not",
        }.items():
            assert words in refusal(tmp_path, "serve", model, "--port", 0, environment=hub.environment)
        assert hub.downloads == ["config.json"]


def test_flags_take_effect(tmp_path, tiny_qwen3):
    (tmp_path / "plain.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n")
    flags = [
        "--served-model-name",
        "pet",
        "--max-model-len",
        200,
        "--no-enable-prefix-caching",
        "--paged-attn",
    ]
    flags += ["--chat-template", "plain.jinja", "--isq", 4, "--pa-gpu-mem", 10**7, "--block-size", 16]
    low_limit = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"]
    with running(tmp_path, "serve", tiny_qwen3, *flags, prefix=low_limit) as server:
        assert [(card.id, card.max_model_len) for card in server.client.models.list()] == [("pet", 200)]
        usages = [server.chat("x" * 100, max_tokens=1).usage for _ in range(2)]
        assert [(u.prompt_tokens, u.prompt_tokens_details.cached_tokens) for u in usages] == [(100, 0)] * 2
        assert "--paged-attn is already so" in server.log
        assert "lowered to" in server.log
        stored_bytes = sum(path.stat().st_size for path in tiny_qwen3.glob("*.safetensors"))
        assert server.status()["weights_bytes"] < stored_bytes / 3
        if sys.platform == "linux":
            front = psutil.Process(server.process.pid)
            assert front.rlimit(psutil.RLIMIT_NOFILE)[0] > 256
            assert not any("libmlx" in mapping.path for mapping in front.memory_maps())


def test_run_with_its_input_closed_serves_without_a_chat(tmp_path, tiny_qwen3):
    with running(tmp_path, "run", tiny_qwen3, prefix=["sh", "-c", 'exec "$@" <&-', "sh"]) as server:
        assert server.complete([1], 1).usage.completion_tokens == 1


def test_generation_config_gives_the_defaults(tmp_path, tiny_qwen3):
    model = shutil.copytree(tiny_qwen3, tmp_path / "model")
    tiny.edit_json(model / "generation_config.json", top_k=1)
    # In a GPU's bfloat16, copies of a prompt round differently as they join the batch.
    with running(tmp_path, "serve", model, "--dtype", "float32") as server:

        def distinct_texts(**fields):
            return len({choice.text for choice in server.complete([1], 20, n=3, seed=0, **fields).choices})

        assert (distinct_texts(), distinct_texts(top_k=50)) == (1, 3)
