"""The Python API, on real processes."""

import re
import subprocess
import sys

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


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(mlxserve.ServerError, match="Did you mean max_model_len"):
        mlxserve.Server("any", max_model_length=5)
    with pytest.raises(mlxserve.ServerError, match=r"did not start: .*missing\.gguf"):
        mlxserve.Server(tmp_path / "missing.gguf")


def test_the_manuals_example_runs_and_its_server_ends_with_a_killed_program(tmp_path, tiny_qwen3):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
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
