"""`pull` and `list` as commands, with real processes to interrupt."""

import contextlib
import json
import signal
import subprocess

import pytest

from tests import to_gguf
from tests.catalog.support import add_to_ollama
from tests.mock_hub import Fault, mock_hub
from tests.product.support import COMMAND, environment_for, run_command, running
from tests.waiting import wait_for

MODEL = "maker/tiny:Q8_0"
PIECE_BYTES = 10_000
# Nothing goes wrong with the request for the header, with which each pull begins.
HEADER = Fault()


@pytest.fixture
def weights(tmp_path, tiny_qwen3):
    (tmp_path / "repo").mkdir()
    return to_gguf.convert(tiny_qwen3, tmp_path / "repo" / "tiny-Q8_0.gguf", "Q8_0")


@pytest.fixture
def hub(tmp_path, weights):
    with mock_hub({"maker/tiny": weights.parent}, tmp_path) as hub:
        yield hub


@contextlib.contextmanager
def pulling(log_path, hub):
    environment = environment_for(log_path.parent, hub.environment)
    with log_path.open("w") as log:
        process = subprocess.Popen([*COMMAND, "pull", MODEL], env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_pieces(folder, count):
    wait_for(
        lambda: [path.stat().st_size for path in folder.rglob("*.incomplete")] == [count * PIECE_BYTES],
        "the download to stall",
    )


def test_a_pull_survives_ctrl_c_and_kill_and_is_then_listed(tmp_path, hub, weights):
    for count, stop in enumerate((signal.SIGINT, signal.SIGKILL), 1):
        hub.faults += [HEADER, Fault(cut_after_bytes=PIECE_BYTES, stall=True)]
        with pulling(tmp_path / "log", hub) as process:
            wait_for_pieces(tmp_path, count)
            process.send_signal(stop)
            assert process.wait(20) != 0
        assert "Traceback" not in (tmp_path / "log").read_text()
    result = run_command(tmp_path, "pull", MODEL, environment=hub.environment)
    assert "resuming after 20 KiB" in result.stderr
    assert f"mlxserve run {MODEL}" in result.stdout
    assert [transfer.start for transfer in hub.transfers[1::2]] == [0, PIECE_BYTES, 2 * PIECE_BYTES]

    (model,) = json.loads(run_command(tmp_path, "list", "--json", environment=hub.environment).stdout)[
        "models"
    ]
    expected = {"name": MODEL, "source": "hf", "size_bytes": weights.stat().st_size, "runnable": True}
    assert expected.items() <= model.items()


def test_two_pulls_at_once_download_once(tmp_path, hub, weights):
    hub.faults += [HEADER, Fault(cut_after_bytes=PIECE_BYTES, stall=True)]
    with pulling(tmp_path / "first", hub) as first:
        wait_for_pieces(tmp_path, 1)
        with pulling(tmp_path / "second", hub) as second:
            wait_for(lambda: "Waiting for another" in (tmp_path / "second").read_text(), "it to wait")
            hub.release.set()
            assert (first.wait(60), second.wait(60)) == (0, 0)
    assert hub.downloads == [weights.name] * 3  # two headers, and the file


def test_a_model_of_ollamas_is_served_by_its_name(tmp_path, hub, weights):
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/30b", weights.read_bytes())
    with running(tmp_path, "serve", "qwen3:30b", environment=hub.environment) as server:
        assert "from Ollama's folder" in server.log
        reply = server.chat("Hello", max_tokens=3, ignore_eos=True)
        assert (reply.model, reply.usage.completion_tokens) == ("qwen3:30b", 3)
    assert not hub.tokens
