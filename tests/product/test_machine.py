"""The real server, while files are replaced, the terminal pauses, descriptors run out and time jumps."""

import json
import os
import pty
import resource
import select
import shutil
import signal
import socket
import string
import subprocess
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests import tiny
from tests.product.support import COMMAND, environment_for, running
from tests.waiting import wait_for

LAZY = '[models.lazy]\nmodel = "lazy"\nload = "on-demand"\nidle-timeout = {}\n'
ENDLESS = {"ignore_eos": True, "max_tokens": 60_000}
JUMPING_CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + 3600 * os.path.exists({flag!r})
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models that differ in their weights, their tokens' ids, their context and their defaults."""
    old = tiny.write_model(tmp_path_factory.mktemp("old"), max_position_embeddings=65536)
    new = tiny.write_model(tmp_path_factory.mktemp("new"), num_hidden_layers=1, max_position_embeddings=512)
    tokenizer = json.loads((new / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {piece: 255 - id_ for piece, id_ in tokenizer["model"]["vocab"].items()}
    (new / "tokenizer.json").write_text(json.dumps(tokenizer))
    tiny.edit_json(new / "generation_config.json", do_sample=True, temperature=0.25)
    return old, new


def letters_of(folder):
    tokenizer = tiny.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer, [tokenizer.token_to_id(letter) for letter in string.ascii_letters]


def answer(server, name, **fields):
    return server.client.completions.create(
        model=name, prompt="Hi you", temperature=0, max_tokens=6, **fields
    )


def check_answers_as(server, name, folder):
    """As transformers does with the folder's weights and tokenizer, when both may write only letters."""
    tokenizer, letters = letters_of(folder)
    tokens = tokenizer.encode("Hi you").ids
    for _ in range(6):
        tokens.append(letters[tiny.reference_logprobs(folder, tokens)[-1, letters].argmax()])
    reply = answer(server, name, logit_bias=dict.fromkeys(map(str, letters), 50))
    assert reply.choices[0].text == tokenizer.decode(tokens[-6:])


def status_of(server, name):
    return next(model for model in server.get("/status").json()["models"] if model["name"] == name)


def check_is_served_wholly(server, name, folder):
    check_answers_as(server, name, folder)
    status = status_of(server, name)
    assert (status["max_model_len"], status["sampling_defaults"]["temperature"]) == (512, 0.25)


def test_a_model_that_is_replaced_while_unloaded_is_served_as_the_new_one(tmp_path, versions):
    old, new = versions
    shutil.copytree(old, tmp_path / "lazy")
    (tmp_path / "server.toml").write_text(LAZY.format(0.2))
    with running(tmp_path, "serve", "--config", "server.toml", "--dtype", "float32") as server:
        check_answers_as(server, "lazy", old)
        wait_for(lambda: server.status()["state"] == "unloaded", "the unload")
        shutil.rmtree(tmp_path / "lazy")
        shutil.copytree(new, tmp_path / "lazy")
        check_is_served_wholly(server, "lazy", new)


def test_a_loaded_model_outlasts_its_files_but_no_other_finishes_its_reply(tmp_path, versions):
    old, new = versions
    folder = shutil.copytree(old, tmp_path / "model")
    with running(tmp_path, "serve", folder, "--served-model-name", "m", "--dtype", "float32") as server:
        for path in folder.iterdir():
            path.write_bytes(bytes(path.stat().st_size))  # in place, as `cp` does
        check_answers_as(server, "m", old)
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "yes"}}}
        assert json.loads(server.chat("Hi", response_format=schema).choices[0].message.content) == "yes"

        stream = server.chat("Hi", stream=True, **ENDLESS)
        next(stream)
        shutil.rmtree(folder)
        shutil.copytree(new, folder)
        os.kill(server.status()["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="files were replaced during this request"):
            list(stream)
        wait_for(lambda: server.get("/health").status_code == 200, "the new engine")
        check_is_served_wholly(server, "m", new)


def test_a_paused_terminal_holds_up_neither_a_load_nor_requests_nor_the_exit(tmp_path, tiny_qwen3):
    ours, theirs = pty.openpty()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [*COMMAND, "serve", str(tiny_qwen3), "--port", str(port)],
        env=environment_for(tmp_path, {"TERM": "xterm"}),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    shown = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    try:
        wait_for(lambda: shows(b"Starting"), "the progress bar")
        termios.tcflow(theirs, termios.TCOOFF)  # what Ctrl-S does
        wait_for(lambda: client.get("/health").status_code == 200, "the load")
        for _ in range(20):
            assert client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).status_code == 200
        assert not shows(b"Endpoint")
        termios.tcflow(theirs, termios.TCOON)
        wait_for(lambda: shows(b"Endpoint") and shown.count(b"/v1/completions") == 20, "the held lines")
        termios.tcflow(theirs, termios.TCOOFF)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        client.close()
        for descriptor in (ours, theirs):
            os.close(descriptor)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limits")
def test_without_file_descriptors_a_load_gets_a_503_and_all_else_goes_on(tmp_path, versions):
    shutil.copytree(versions[0], tmp_path / "lazy")
    (tmp_path / "server.toml").write_text(LAZY.format(900))
    arguments = [versions[0], "--served-model-name", "pinned", "--config", "server.toml"]
    with running(tmp_path, "serve", *arguments) as server, ThreadPoolExecutor() as pool:
        front = psutil.Process(server.process.pid)
        fields = {"model": "pinned", "prompt": "Hi", "stream": True, "extra_body": ENDLESS}
        stream = server.client.completions.create(**fields)
        next(stream)
        answer(server, "pinned")  # this opens the connection that the next requests use
        limits = front.rlimit(resource.RLIMIT_NOFILE)

        def check_refusal(words):
            front.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            with pytest.raises(openai.InternalServerError, match=words) as failure:
                answer(server, "lazy")
            assert failure.value.status_code == 503

        check_refusal("open files|file descriptor")
        front.rlimit(resource.RLIMIT_NOFILE, limits)
        server.client.post("../tokenize", cast_to=object, body={"model": "lazy", "prompt": "Hi"})
        check_refusal("engine could not be started: Too many open files")
        assert answer(server, "pinned").choices

        health = pool.submit(server.get, "/health")
        wait_for(lambda: "File descriptors are short" in server.log, "a connection that must wait")
        front.rlimit(resource.RLIMIT_NOFILE, limits)
        assert health.result().status_code == 200
        assert answer(server, "lazy").choices
        assert status_of(server, "pinned")["restarts_total"] == 0
        assert all(next(stream).choices for _ in range(2000))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("seconds", [6, pytest.param(70, marks=pytest.mark.slow)])
def test_a_suspension_and_a_jump_of_the_clock_end_no_request_and_no_engine(tmp_path, versions, seconds):
    shutil.copytree(versions[0], tmp_path / "lazy")
    (tmp_path / "server.toml").write_text(LAZY.format(900))
    (tmp_path / "sitecustomize.py").write_text(JUMPING_CLOCK.format(flag=str(tmp_path / "jumped")))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = ["--config", "server.toml", "--max-num-seqs", 1, "--queue-timeout", seconds - 1]
    with (
        running(tmp_path, "serve", *flags, environment={"PYTHONPATH": path}) as server,
        ThreadPoolExecutor() as pool,
    ):
        stream = server.chat("Hi", stream=True, **ENDLESS)
        next(stream)
        queued = pool.submit(server.complete, "Hi", 4, ignore_eos=True)
        before = wait_for(lambda: (status := server.status())["waiting"] and status, "a queued request")
        front = psutil.Process(server.process.pid)
        processes = [front, *front.children(recursive=True)]
        try:
            for process in processes:
                process.suspend()
            (tmp_path / "jumped").touch()
            time.sleep(seconds)
        finally:
            for process in reversed(processes):
                process.resume()
        generated = server.status()["generated_tokens_total"]
        wait_for(lambda: next(stream) and server.status()["generated_tokens_total"] > generated + 20)
        assert server.get("/health").status_code == 200
        stream.close()
        assert queued.result().usage.completion_tokens == 4
        assert (server.status()["pid"], server.status()["restarts_total"]) == (before["pid"], 0)
