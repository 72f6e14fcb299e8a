"""Several models in one real server."""

import contextlib
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests import tiny
from tests.product.support import running
from tests.support import third_party_data
from tests.waiting import wait_for

CONFIG = """
[models.lazy]
model = "lazy"
load = "on-demand"
idle-timeout = 1
max-model-len = 100
"""


def children_of(front):
    """Leaves out the power assertions of a Mac."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [each for each in front.children() if any("mlxserve" in word for word in each.cmdline())]
    return []


def test_a_pinned_model_and_one_on_demand(tmp_path, tiny_qwen3):
    weights = next(shutil.copytree(tiny_qwen3, tmp_path / "lazy").glob("*.safetensors"))
    (tmp_path / "server.toml").write_text(CONFIG)
    arguments = [tiny_qwen3, "--served-model-name", "pinned", "--config", "server.toml"]
    with running(tmp_path, "serve", *arguments, "--memory-limit", "2GiB") as server:

        def states():
            return [model["state"] for model in server.get("/status").json()["models"]]

        def answer(name):
            return server.client.completions.create(model=name, prompt=[1, 2], temperature=0).choices[0].text

        assert "lazy, loaded on demand" in server.log
        assert (states(), server.get("/health").status_code) == (["ready", "unloaded"], 200)

        moved = weights.rename(tmp_path / "moved")
        message = f"lazy could not be loaded.*{weights.name} is missing"
        with pytest.raises(openai.InternalServerError, match=message) as failure:
            answer("lazy")
        assert failure.value.status_code == 503
        moved.rename(weights)

        assert answer("lazy") == answer("pinned")
        assert [card.max_model_len for card in server.client.models.list()] == [2048, 100]
        front = psutil.Process(server.process.pid)
        # One engine is left, with its reaper.
        wait_for(lambda: states() == ["ready", "unloaded"] and len(children_of(front)) == 2, "the unload")
        assert answer("lazy") == answer("pinned")

        memory = server.get("/status").json()["memory"]
        (own,) = [entry for entry in memory["entries"] if entry["pid"] == front.pid]
        assert (own["name"], memory["limit_bytes"]) == (server.url, 2 << 30)
        assert own["fixed_bytes"] == pytest.approx(front.memory_info().rss, abs=32 << 20)
        if sys.platform == "linux":
            assert not any("libtorch" in mapping.path for mapping in front.memory_maps())
    assert not [path for path in tmp_path.glob("home/ledger/*.json") if server.url in path.read_text()]


@contextlib.contextmanager
def on_demand(tmp_path, folder, count, limit_mib):
    """Yields a server of `count` models. All its processes together must stay within the limit."""
    tables = (f'[models.m{n}]\nmodel = "{folder}"\nload = "on-demand"\n' for n in range(count))
    (tmp_path / "server.toml").write_text("".join(tables))
    flags = ["--memory-limit", f"{limit_mib}MiB", "--max-model-len", 256, "--max-num-seqs", 4]
    with running(tmp_path, "serve", "--config", "server.toml", *flags) as server:
        front, sizes, has_ended = psutil.Process(server.process.pid), [], threading.Event()

        def watch():
            while not has_ended.wait(0.05):
                with contextlib.suppress(psutil.NoSuchProcess):
                    # A child shows its parent's memory until it has started its own program.
                    children = [each for each in front.children() if each.cmdline() != front.cmdline()]
                    sizes.append(sum(each.memory_info().rss for each in (front, *children)))

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield server
        finally:
            has_ended.set()
            print(f"Peak {max(sizes) >> 20} MiB, front now {front.memory_info().rss >> 20} MiB")
        assert max(sizes) <= limit_mib << 20
        assert server.get("/health").status_code == 200


def generated_tokens(server, number):
    fields = {"prompt": "Hello", "max_tokens": 4, "extra_body": {"ignore_eos": True}, "timeout": 400}
    return server.client.completions.create(model=f"m{number}", **fields).usage.completion_tokens


@pytest.mark.slow
def test_models_that_are_asked_at_once_wait_without_a_process(tmp_path, tiny_qwen3):
    count = 12
    with on_demand(tmp_path, tiny_qwen3, count, 340) as server, ThreadPoolExecutor(count) as pool:
        assert list(pool.map(lambda number: generated_tokens(server, number), range(count))) == [4] * count


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 5])
def test_unloaded_models_leave_no_tokenizer_behind(tmp_path, at_once):
    folder = tiny.write_model(tmp_path / "model", vocab_size=151936, num_hidden_layers=1, hidden_size=64)
    shutil.copytree(third_party_data("tokenizers/qwen3"), folder, dirs_exist_ok=True)
    with on_demand(tmp_path, folder, 5, 640) as server, ThreadPoolExecutor(at_once) as pool:
        assert list(pool.map(lambda number: generated_tokens(server, number % 5), range(6))) == [4] * 6
