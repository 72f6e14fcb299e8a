"""Pages of the real engine, on each implementation, through the disk and back."""

import contextlib
import json
import shutil

import pytest

from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import SharingSettings
from mlxserve.runtime import disk_cache
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate

REQUEST = Request(tuple(range(5, 55)), 3, Sampling(temperature=0), logprobs=1)


def ask(implementation, folder, home, **settings):
    sharing = SharingSettings(home=home)
    with engine_on(implementation, folder, sharing=sharing, **settings) as engine, contextlib.closing(engine):
        (outputs,) = generate(engine, [REQUEST])
    return outputs[0].cached_tokens, [(output.token, output.logprob) for output in outputs]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_a_new_engine_gives_the_very_same_logprobs_from_the_disk(
    tiny_qwen3, tmp_path, implementation, settings
):
    cold_cached, cold = ask(implementation, tiny_qwen3, tmp_path, **settings)
    assert cold_cached == 0
    assert ask(implementation, tiny_qwen3, tmp_path, **settings) == (48, cold)


def test_nothing_hits_after_a_change_to_what_shapes_a_page(tiny_qwen3, tmp_path, monkeypatch):
    folder, home = shutil.copytree(tiny_qwen3, tmp_path / "model"), tmp_path / "home"

    def cached(**settings):
        return ask("cpu" if "cpu" in IMPLEMENTATIONS else "mlx", folder, home, **settings)[0]

    assert [cached(), cached()] == [0, 48]
    assert cached(swap_bytes=0) == 0
    assert cached(quantize_bits=8) == 0
    assert cached(dtype="float16") == 0
    assert cached(dtype="bfloat16") == 0
    assert cached(kv_cache_dtype="int8") == 0
    monkeypatch.setattr(disk_cache, "__version__", "99.0")
    assert cached() == 0
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert cached() == 0
    # Other weights of the same size and date, as `cp -p` would leave them.
    weights = min(folder.glob("*.safetensors"))
    data = weights.read_bytes()
    weights.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    shutil.copystat(tiny_qwen3 / weights.name, weights)
    assert cached() == 0
