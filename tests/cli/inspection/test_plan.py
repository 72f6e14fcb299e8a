import json
import re
import shutil
import tomllib

import pytest

from mlxserve.cli.inspection.planning import known_bandwidth, machine_profile
from mlxserve.core.errors import UserError
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB, MIB, parse_size
from tests import tiny, to_gguf
from tests.mock_hub import mock_hub
from tests.product.support import run_command, running
from tests.support import ON_MAC, ROOT, third_party_data
from tests.waiting import wait_for


@pytest.fixture
def config_only(tmp_path):
    def folder(name):
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copyfile(third_party_data(f"configs/{name}.json"), tmp_path / name / "config.json")
        return tmp_path / name

    return folder


def planned(command, *words, status=0):
    result = command("plan", *words, "--json")
    assert result.exit_code == status, result.output
    report = json.loads(result.stdout)
    assert report["fits"] == (status == 0)
    return report


def test_a_large_pool_on_a_large_mac(command, config_only):
    words = (
        config_only("Qwen3-0.6B"),
        "--machine",
        "m3-ultra-512",
        "--pa-gpu-mem",
        50000,
        "--block-size",
        32,
    )
    report = planned(command, *words)
    (model,) = report["models"]
    assert report["limit_bytes"] == 464 * GIB
    assert model["kv_bytes_per_token"] == 114_688
    assert model["kv_capacity_tokens"] == 457_120
    assert model["max_model_len"] == model["context_by_concurrency"]["8"] == 40_960
    assert model["context_by_concurrency"]["16"] == 28_544
    assert model["calculated_decode_ceiling"]["0"] == pytest.approx(819e9 / 1.192e9, rel=0.01)

    text = command("plan", *words).stdout
    for expected in ("114,688", "457,120", "40,960", "macOS 26's for 512 GB", "calculated from 819 GB/s"):
        assert expected in text
    assert re.search(r"\[█+▓+▒+░+ +·+\]", text)


@pytest.mark.parametrize(
    ("name", "bytes_per_token", "window_tokens", "window_bytes_per_token"),
    [
        # Layers, by keys and values, by KV heads, by the size of a head, by two bytes.
        ("gemma-4-26B-A4B", 5 * 2 * 2 * 512 * 2, 1024, 25 * 2 * 8 * 256 * 2),
        ("gpt-oss-20b", 12 * 2 * 8 * 64 * 2, 128, 12 * 2 * 8 * 64 * 2),
        # Layers, by a latent and its rotated key.
        ("GLM-4.7-Flash", 47 * (512 + 64) * 2, 0, 0),
    ],
)
def test_only_what_a_layer_holds_is_counted(
    command, config_only, name, bytes_per_token, window_tokens, window_bytes_per_token
):
    words = (config_only(name), "--machine", "m3-ultra-512")
    (model,) = planned(command, *words)["models"]
    assert model["kv_bytes_per_token"] == bytes_per_token
    assert (model["window_tokens"], model["window_bytes_per_token"]) == (
        window_tokens,
        window_bytes_per_token,
    )
    assert ("Window" in command("plan", *words).stdout) == bool(window_tokens)


def test_windows_leave_a_small_mac_a_useful_context(command, config_only):
    (model,) = planned(command, config_only("gemma-4-26B-A4B"), "--machine", "m4-pro-24", "--quantize", 4)[
        "models"
    ]
    assert model["max_model_len"] > 8192
    assert (
        model["kv_capacity_bytes"]
        == model["window_bytes"] + model["max_model_len"] * model["kv_bytes_per_token"]
    )


def test_what_does_not_fit_fails_with_the_remedy(command, config_only):
    words = (config_only("Qwen3-32B"), "--machine", "m4-24", "--quantize", 4)
    assert "iogpu.wired_limit_mb=" in planned(command, *words, status=1)["models"][0]["problem"]
    result = command("plan", *words)
    assert result.exit_code == 1
    assert re.search(r"\[█+▓*\]▓+▒+·+ [\d.]+ GiB over", result.stdout)

    words = (config_only("Qwen3-8B"), "--machine", "m2-16", "--quantize", 8)
    assert planned(command, *words)["models"][0]["max_model_len"] < 12288
    assert "shorter context" in command("plan", *words, "--max-model-len", 12288).stdout
    planned(command, *words, "--max-model-len", 12288, status=1)


def test_several_models_share_the_room(command, config_only):
    model, flags = config_only("Qwen3-32B"), ("--quantize", 8, "--machine")
    (alone,) = planned(command, model, *flags, "m4-max-128")["models"]
    first, second = planned(command, model, model, *flags, "m4-max-128")["models"]
    assert first == second
    lost_bytes = alone["kv_capacity_bytes"] - first["kv_capacity_bytes"]
    assert lost_bytes == pytest.approx(alone["weights_bytes"] + alone["scratch_bytes"], rel=0.01)
    planned(command, model, *flags, "m4-max-64")
    planned(command, model, model, *flags, "m4-max-64", status=1)


def test_flags_that_do_not_bear_on_memory_leave_the_plan_alone(command, tiny_qwen3):
    words = (tiny_qwen3, "--machine", "m4-32")
    assert planned(command, *words, "--port", 1, "--seed", 2) == planned(command, *words)


def test_machines():
    # As llama.cpp logs them on macOS 26.
    logged_mb = {"M2-16": 12713.12, "m4-24": 19069.67, "m4-32": 26800.60, "m4-max-36": 30150.67}
    logged_mb |= {"m4-pro-48": 40200.90, "m4-pro-64": 55662.79, "m3-max-96": 83494.17}
    for name, megabytes in logged_mb.items():
        assert machine_profile(name).device.limit_bytes / 1e6 == pytest.approx(megabytes, abs=0.03)
    assert known_bandwidth(DeviceInfo("Apple M4 Max", True, 1, memory_bytes=36 * GIB)) == 410e9
    assert known_bandwidth(DeviceInfo("AMD EPYC", False, 1)) is None
    for name in ("m2-17", "m2", ""):
        with pytest.raises(UserError, match="m2-8/16/24; m2-pro"):
            machine_profile(name)


def configs_file(name):
    return tomllib.loads((ROOT / "configs" / name).read_text())


def test_every_profile_has_a_working_set_and_a_default_model():
    for chip, options in configs_file("machines.toml")["bandwidth"].items():
        for ram in options:
            limit_bytes = machine_profile(f"{chip}-{ram}").device.limit_bytes
            fitting = (
                e for e in configs_file("defaults.toml")["gpu"] if parse_size(e["needs"]) <= limit_bytes
            )
            expected = "30B-A3B" if int(ram) >= 32 else "8B" if int(ram) >= 16 else "4B"
            assert f"Qwen3-{expected}-" in next(fitting)["model"]


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3-8B"])
def test_a_default_model_has_a_useful_context_in_what_it_is_said_to_need(command, config_only, name):
    (entry,) = (each for each in configs_file("defaults.toml")["gpu"] if f"{name}-4bit" in each["model"])
    words = (config_only(name), "--machine", "m4-max-128", "--quantize", 4, "--memory-limit", entry["needs"])
    assert planned(command, *words)["models"][0]["max_model_len"] >= 8192


def test_the_largest_4_bit_hybrid_for_32_gb_fits_there(command, config_only):
    (model,) = planned(command, config_only("Qwen3.6-35B-A3B-4bit"), "--machine", "m4-32")["models"]
    assert (model["max_model_len"] > 65_536, model["vision_tower"]) == (True, "left out")
    words = (config_only("Qwen3.6-35B-A3B-4bit"), "--machine", "m4-32", "--max-model-len", "32K")
    assert planned(command, *words)["models"][0]["vision_tower"] == "loaded"


def test_a_hub_model_is_sized_without_its_weights(command, tmp_path):
    folder = tiny.write_model(tmp_path / "large", vocab_size=40_000)
    (tmp_path / "gguf").mkdir()
    file = to_gguf.convert(folder, tmp_path / "gguf" / "model-F16.gguf", "F16")
    assert file.stat().st_size > 16 * MIB
    with mock_hub({"some/model": folder, "some/gguf": file.parent}, tmp_path) as hub:
        words = ("plan", "some/model", "some/gguf:F16", "--machine", "m2-16", "--json")
        result = run_command(tmp_path, *words, environment=hub.environment)
    local = planned(command, folder, file, "--machine", "m2-16")["models"]
    sizes = [
        [model["weights_bytes"] for model in each] for each in (json.loads(result.stdout)["models"], local)
    ]
    assert sizes[0] == sizes[1]
    assert hub.downloads == ["config.json", file.name]
    assert not list((tmp_path / "hub").glob("models--*"))


def test_the_server_starts_with_the_planned_figures_and_is_then_listed(command, tmp_path, tiny_qwen3):
    flags = (tiny_qwen3, "--memory-limit", "1g", "--quantize", 8, "--block-size", 64)
    (model,) = planned(command, *flags)["models"]
    with running(tmp_path, "serve", *flags) as server:
        status = server.status()
        for key in ("weights_bytes", "max_model_len"):
            assert status[key] == model[key]
        # Start-up raises the size of the process and the scratch to what it measures. The estimates were
        # fitted on Linux, where they hold, and on a Mac the difference comes out of the pool.
        assert 0 < status["kv_capacity_bytes"] <= model["kv_capacity_bytes"]
        assert status["kv_capacity_bytes"] == model["kv_capacity_bytes"] or ON_MAC
        wait_for(lambda: "idle" in command("ps").stdout, "the engine to settle")
        (listed,) = json.loads(command("ps", "--json").stdout)["servers"]
        assert (listed["url"], listed["pid"]) == (server.url, server.process.pid)
        assert [(each["pid"], each["state"]) for each in listed["models"]] == [(status["pid"], "idle")]
        assert "Running instances hold" in command("plan", *flags).stdout
        assert "Running instances" not in command("plan", *flags, "--machine", "m2-16").stdout


def test_several_macs_hold_what_one_cannot(command, config_only):
    words = (config_only("Qwen3-235B-A22B"), "--machine", "m4-max-128", "--quantize", 4)
    (whole,) = planned(command, *words, status=1)["models"]
    (model,) = planned(command, *words, "--tensor-parallel-size", 2, "--enable-expert-parallel")["models"]
    sizes = [rank["weights_bytes"] for rank in model["ranks"]]
    assert sum(sizes) == pytest.approx(whole["weights_bytes"], rel=0.002)
    assert 0.5 < sizes[0] / sum(sizes) < 0.51
    assert model["kv_bytes_per_token"] * 2 == whole["kv_bytes_per_token"]
    assert model["link"]["collectives_per_step"] == 2 * 94 + 1
    assert not model["one_rank"]["fits"]


def test_it_says_when_one_mac_is_faster(command, config_only, tmp_path):
    small = (config_only("Qwen3-30B-A3B"), "--machine", "m3-ultra-512", "--tensor-parallel-size", 8)
    assert re.search(r"One Mac +would be faster", command("plan", *small).stdout)

    hosts = [{"ssh": "a", "ips": ["10.0.0.1"], "rdma": [None, "x"]}, {"ssh": "b", "rdma": ["x", None]}]
    (tmp_path / "hosts.json").write_text(json.dumps({"backend": "jaccl", "hosts": hosts}))
    words = (config_only("Qwen3-32B"), "--machine", "m3-ultra-512", "--hostfile", tmp_path / "hosts.json")
    (model,) = planned(command, *words)["models"]
    one, link = model["one_rank"], model["link"]
    assert one["is_faster"] is False
    assert 180e-6 < link["calculated_collective_seconds"] < one["break_even_collective_seconds"]
    assert 1 < model["calculated_decode_ceiling"]["0"] / one["calculated_decode_ceiling"] < 2


def test_ranks_on_one_machine_share_its_budget(command, config_only, tmp_path):
    (tmp_path / "hosts.json").write_text(json.dumps([{"ssh": "a", "ips": ["10.0.0.1"]}] * 2))
    words = (config_only("Qwen3-235B-A22B"), "--machine", "m4-max-128", "--quantize", 4)
    (model,) = planned(command, *words, "--hostfile", tmp_path / "hosts.json", status=1)["models"]
    assert "For rank 0 on a: The model does not fit" in model["problem"]


def test_a_tower_is_counted_and_gives_way_to_the_kv_cache(command, config_only):
    folder = config_only("Qwen3.6-35B-A3B-4bit")

    def model(*flags):
        (only,) = planned(command, folder, "--machine", "m2-ultra-192", "--speculative", "off", *flags)[
            "models"
        ]
        return only

    whole, text = model(), model("--language-model-only")
    assert (whole["vision_tower"], text["vision_weights_bytes"]) == ("loaded", 0)
    assert whole["weights_bytes"] - text["weights_bytes"] == whole["vision_weights_bytes"]
    # Its tower has 447 million weights, in bfloat16.
    assert whole["vision_weights_bytes"] == pytest.approx(2 * 447e6, rel=0.01)
    tight = model("--memory-limit", "23GiB")
    assert (tight["vision_tower"], tight["weights_bytes"]) == ("left out", text["weights_bytes"])


def test_yarn_from_qwens_model_card_extends_the_context(command, config_only):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    words = (
        config_only("Qwen3-8B"),
        "--machine",
        "m4-max-128",
        "--hf-overrides",
        json.dumps({"rope_scaling": yarn}),
    )
    assert planned(command, *words, "--max-model-len", "128K")["models"][0]["max_model_len"] == 131_072
