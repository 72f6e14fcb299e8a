"""Several models in one real server."""

import contextlib
import shutil
import sys

import openai
import psutil
import pytest

from tests.product.support import running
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
