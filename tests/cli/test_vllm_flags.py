"""Command lines that were written for vLLM, with only the program's name changed."""

import json
import os
import shlex

import pytest
from typer.testing import CliRunner

from mlxserve.cli.main import app, own_words
from mlxserve.core.errors import UserError
from mlxserve.launcher import logs, serve

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def start(monkeypatch, caplog):
    """The config that a command line would start."""
    started = []
    monkeypatch.setattr(serve, "run_server", lambda config, chat=None: started.append(config) or 0)
    monkeypatch.setattr(logs, "log_to_terminal", lambda: None)
    monkeypatch.setattr("os.environ", dict(os.environ))
    caplog.set_level("INFO")

    def read(line):
        result = CliRunner().invoke(app, own_words(shlex.split(line)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop()

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"serve m/n --rope-scaling '{json.dumps(YARN)}' --max-model-len 131072",
            {"hf_overrides": json.dumps({"rope_scaling": YARN}), "max_model_len": 131072},
        ),
        (
            "serve --port 9 --model m/n --max_model_len=32k --gpu_memory_utilization 0.9 --seed 7",
            {"port": 9, "max_model_len": 32000, "gpu_memory_utilization": 0.9, "seed": 7},
        ),
        (
            "serve m/n --hf-overrides.rope_scaling.factor 4 --hf_overrides.rope_scaling.rope_type=yarn",
            {"hf_overrides": '{"rope_scaling": {"factor": 4, "rope_type": "yarn"}}'},
        ),
        (
            "serve m/n -tp 2 -ep --kv-cache-dtype fp8_e4m3 --device-memory-utilization .5 --root-path /llm",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True, "kv_cache_dtype": "int8"}
            | {"gpu_memory_utilization": 0.5, "root_path": "/llm"},
        ),
        (
            """serve m/n --speculative-config '{"model": "m/small", "num_speculative_tokens": 5}'""",
            {"draft_model": "m/small"},
        ),
        ("serve m/n -dp 8 --enable-expert-parallel --max-model-len -1", {"enable_expert_parallel": False}),
        ("serve m/n --enable-expert-parallel", {"enable_expert_parallel": False}),
        ("serve m/n -tp 1 -dp 8 -ep", {"enable_expert_parallel": False, "tensor_parallel_size": 1}),
        (
            "serve m/n --tensor-parallel 4 --gpu-memory-util 0.9 --enable-expert --speculative off",
            {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.9, "enable_expert_parallel": True}
            | {"speculative": "off"},
        ),
        (
            "serve m/n --swap-space 16 --no-enable-prefix-caching",
            {"swap_space": None, "no_enable_prefix_caching": True},
        ),
        (
            "serve m/n --rope-scaling.rope_type yarn --rope-scaling.factor 4.0",
            {"hf_overrides": '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'},
        ),
        ("serve m/n --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("""serve m/n --speculative-config '{"model": "m/n-speculator.eagle3"}'""", {"draft_model": None}),
        ("serve m/n --speculative-model m/small --num-speculative-tokens 5", {"draft_model": "m/small"}),
        ("serve m/n --system_prompt '--be_brief' --api_key a_b c", {"system_prompt": "--be_brief"}),
        ("serve m/n --api_key a_b c --port 9", {"api_key": ["a_b", "c"], "port": 9}),
    ],
)
def test_a_line_carries_over(start, line, expected):
    (choice,) = start(line).models
    assert choice.model == "m/n"
    assert {name: getattr(choice.flags, name) for name in expected} == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer_mode mistral --config_format mistral --load_format mistral",
        "--async-scheduling --no-enable-chunked-prefill --no-enforce-eager --scheduling-policy priority",
        """--limit-mm-per-prompt '{"image": 0}' --mm-encoder-tp-mode data --cuda-graph-sizes 1 2 4""",
        """--speculative-config '{"method": "qwen3_next_mtp"}' --quantization fp8 --runner pooling""",
        "--kv-cache-dtype bfloat16 --no-enable-expert-parallel --no-enable-auto-tool-choice --no-enable-lora",
        "--disable-frontend-multiprocessing --enable-server-load-tracking",
        "--distributed-executor-backend ray --pipeline-parallel-size 2 --generation-config auto",
    ],
)
def test_a_flag_without_effect_is_taken_with_a_line_in_the_log(start, caplog, flags):
    plain = start("serve m/n --port 9")
    assert start(f"serve m/n {flags} --port 9") == plain
    named = [word.replace("_", "-") for word in shlex.split(flags) if word.startswith("--")]
    assert [name for name in named if f"{name} changes nothing: " not in caplog.text] == []


def test_short_flags_without_effect_are_named_in_full(start, caplog):
    assert start("serve m/n -O3 -O.level=3 -q awq -cc.cudagraph_mode=FULL") == start("serve m/n")
    assert "--optimization-level changes" in caplog.text
    assert "--compilation-config changes" in caplog.text


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--ssl-keyfile k.pem", "proxy with TLS"),
        ("--enable-lora --lora-modules a=b", "--adapter-path FOLDER"),
        ("--tokenizer other/one", "model's folder"),
        ("--task classify", "change the replies"),
        ("--generation-config ./folder", "--override-generation-config"),
        ("""--hf-overrides '{"architectures": ["X"]}'""", "model_type chooses"),
        ("--root-path 'a b'", "such as /llm"),
    ],
)
def test_a_flag_that_would_change_the_replies_or_their_secrecy_is_refused(start, flags, remedy):
    with pytest.raises(UserError, match=remedy):
        start(f"serve m/n {flags}")


@pytest.mark.parametrize("flag", ["--max-num", "--kv-cache", "--no-max-model-len"])
def test_the_start_of_several_flags_or_of_none_is_not_guessed_at(flag):
    assert own_words(["serve", "m/n", flag, "4"]) == ["serve", "m/n", flag, "4"]


def test_expert_parallelism_stays_when_a_variable_gives_the_ranks(start):
    os.environ["MLXSERVE_TENSOR_PARALLEL_SIZE"] = "2"
    assert start("serve m/n -ep").flags.ranks().expert_parallel


def test_a_model_is_never_taken_for_the_value_of_a_flag_that_is_left_out(start):
    with pytest.raises(UserError, match="Put the MODELs first"):
        start("serve --async-scheduling m/n")


def test_vllms_own_sampling_defaults_lie_under_the_overrides(start):
    line = """serve m/n --override-generation-config '{"top_k": 5}' --generation-config vllm"""
    values = start(line).flags.generation_overrides()
    assert (values["temperature"], values["top_p"], values["top_k"]) == (1, 1, 5)


def test_the_hubs_flags_become_its_variables(start):
    start("serve m/n --download-dir /models --hf-token secret")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/models", "secret")


def test_a_yaml_file_lies_under_the_command_line(start, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "model: m/n\nport: 6379\nmax_num_seqs: 4\nuvicorn-log-level: info\nenable-prefix-caching: false\n"
        "api-key: [a, b]\nhf-overrides: {rope_theta: 5}\ntrust-remote-code: false\n"
    )
    (choice,) = start(f"serve --max-num-seqs 2 --config {path}").models
    flags = choice.flags
    assert (choice.model, flags.port, flags.max_num_seqs, flags.api_key) == ("m/n", 6379, 2, ["a", "b"])
    assert flags.no_enable_prefix_caching
    assert flags.hf_overrides == '{"rope_theta": 5}'
    assert [each.model for each in start(f"serve m/other --config {path}").models] == ["m/other"]


def test_several_ranks_on_one_machine_get_a_warning(start):
    (warning,) = start("serve m/n --tensor-parallel-size 8").flags.warnings()
    assert "8 ranks share this machine" in warning
    assert "--tensor-parallel-size 1 is faster" in warning
    assert start("serve m/n -tp 1").flags.warnings() == []
