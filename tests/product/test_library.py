"""The Python API, on real processes."""

import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

import mlxserve
from tests.product.support import environment_for
from tests.support import ROOT
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))


def test_it_generates_what_the_sdk_gets_and_leaves_nothing_behind(tiny_qwen3):
    before = set(psutil.Process().children(recursive=True))
    with mlxserve.Server(
        tiny_qwen3, served_model_name="tiny", max_model_len=128, api_key=["k3y", "other"]
    ) as server:
        started = set(psutil.Process().children(recursive=True)) - before
        assert server.models == ("tiny",)
        assert len(started) >= 2
        assert not any("k3y" in " ".join(process.cmdline()) for process in started)
        assert httpx.get(f"{server.url}/models", trust_env=False).status_code == 401

        fields = {"max_tokens": 12, "temperature": 0}
        messages = [{"role": "user", "content": "Hello"}]
        client = openai.OpenAI(base_url=server.url, api_key="other")
        expected = client.chat.completions.create(model="tiny", messages=messages, **fields)
        pieces = list(server.stream(messages, **fields))
        assert len(pieces) > 1
        assert server.generate("Hello", **fields) == "".join(pieces) == expected.choices[0].message.content

        with pytest.raises(mlxserve.ServerError, match="was cut") as cut:
            server.generate("Hello", temperature=0, ignore_eos=True)
        assert cut.value.partial_text.startswith("".join(pieces[:-1]))
        with pytest.raises(mlxserve.ServerError, match="128"):
            server.generate("many words " * 200)
        with pytest.raises(mlxserve.ServerError, match="For tools, point an OpenAI client"):
            server.generate("Hello", tools=[])
    assert not psutil.wait_procs(started, 20)[1]
    with pytest.raises(mlxserve.ServerError, match="closed"):
        server.generate("Hello")


def test_a_team_has_names_in_the_log_and_caches_of_its_own(tmp_path, tiny_qwen3, caplog):
    caplog.set_level(logging.INFO, "mlxserve.server")
    (config := tmp_path / "team.toml").write_text('[keys]\nann = "s3cret-a"\nbob = "s3cret-b"')
    config.chmod(0o644)
    question = "many words " * 10
    with mlxserve.Server(tiny_qwen3, config=config, max_model_len=256) as server:
        for _ in range(2):
            server.generate(question, max_tokens=2)
        with openai.OpenAI(base_url=server.url, api_key="s3cret-b") as bob:
            bob.chat.completions.create(
                model="m", messages=[{"role": "user", "content": question}], max_tokens=2
            )
        wait_for(lambda: "client=bob" in caplog.text)
        started = psutil.Process().children(recursive=True)
        assert not any("s3cret" in " ".join(process.cmdline()) for process in started if is_alive(process))
    line = r"\d{4}-\d\d-\d\d \S+ request id=\w+ client=(\w+) method=POST .* cached_tokens=(\d+) "
    chats = [(client, int(cached) > 0) for client, cached in re.findall(line, caplog.text)]
    assert chats == [("ann", False), ("ann", True), ("bob", False)]
    assert any("chmod 600" in each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert ("s3cret" in caplog.text, "many words" in caplog.text) == (False, False)


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_2000_prompts_from_256_threads_all_return_ten_times(tiny_qwen3):
    prompts = [f"Hi {number % 50}" for number in range(2000)]
    fields = {"max_tokens": 2, "temperature": 0}
    with mlxserve.Server(tiny_qwen3, max_model_len=128, dtype="float32", timeout=120) as server:
        expected = [server.generate(prompt, **fields) for prompt in prompts[:50]] * 40
        open_files = psutil.Process().num_fds()
        for _ in range(10):
            with ThreadPoolExecutor(256) as threads:
                assert (
                    list(threads.map(lambda prompt: server.generate(prompt, **fields), prompts)) == expected
                )
        assert server.generate_batch(prompts, **fields) == expected
        assert psutil.Process().num_fds() <= open_files


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(mlxserve.ServerError, match="Did you mean max_model_len"):
        mlxserve.Server("any", max_model_length=5)
    with pytest.raises(mlxserve.ServerError, match=r"did not start: .*missing\.gguf"):
        mlxserve.Server(tmp_path / "missing.gguf")


def test_the_manuals_example_runs_and_its_server_ends_with_a_killed_program(tmp_path, tiny_qwen3):
    example = re.search(r"## Python\n.*?```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1]
    example = example.replace('"qwen3:4b"', repr(str(tiny_qwen3))) + "    print('\\nwaiting'); input()"
    command = [sys.executable, "-u", "-c", example]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(command, env=environment_for(tmp_path), **pipes) as program:
        assert b"waiting\n" in program.stdout
        started = program.children(recursive=True)
        program.kill()
    assert started
    wait_for(lambda: not any(map(is_alive, started)), "the server's end", 30)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
