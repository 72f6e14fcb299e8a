"""The real memory of a server whose requests grow the engine beside its pool."""

import json
import random
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from mlxserve.core.units import MIB
from tests import tiny
from tests.product.support import running

pytestmark = pytest.mark.slow


def replies_and_peak(server, requests):
    """Sends each of the prompts and fields at once."""
    front = psutil.Process(server.process.pid)
    processes, peak_bytes = [front, *front.children(recursive=True)], 0
    client = server.client.with_options(timeout=900)
    with ThreadPoolExecutor(len(requests)) as threads:
        futures = [
            threads.submit(client.completions.create, model="any", prompt=prompt, extra_body=fields)
            for prompt, fields in requests
        ]
        while wait(futures, 0.02).not_done:
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in processes))
    print(f"peak: {peak_bytes // MIB} MiB")
    return [future.result().choices[0] for future in futures], peak_bytes


def test_48_schemas_with_long_strings_stay_within_the_limit(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=16384, **shape)
    schemas = [{"type": "string", "minLength": 2000, "maxLength": 8000 + number} for number in range(48)]
    with running(tmp_path, "serve", model, "--memory-limit", "450MiB") as server:
        replies, peak_bytes = replies_and_peak(
            server, [("a", {"guided_json": schema, "max_tokens": 2000}) for schema in schemas]
        )
        # Tokens of several characters let a reply reach its least length early, and end.
        assert all(
            reply.finish_reason == "length" or len(json.loads(reply.text)) >= 2000 for reply in replies
        )
        assert peak_bytes <= 450 * MIB
        properties = {f"p{number}": {"type": "boolean"} for number in range(501)}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        reply = server.complete("a", 12000, guided_json=schema, seed=0).choices[0]
        assert json.loads(reply.text).keys() <= properties.keys()


def test_the_compat_runners_copies_of_ragged_batches_stay_within_the_limit(tmp_path):
    shape = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 6}
    shape |= {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 3}
    shape |= {"model_type": "exaone4", "hidden_size": 64, "sliding_window_pattern": "LG"}
    model, rng = tiny.write_model(tmp_path / "model", **shape), random.Random(0)
    with running(tmp_path, "serve", model, "--memory-limit", "700MiB") as server:
        assert "Runner    compat" in server.log
        for _ in range(2):
            prompts = [rng.choices(range(256), k=rng.randrange(10, 130)) for _ in range(32)]
            _, peak_bytes = replies_and_peak(
                server, [(each, {"max_tokens": rng.randrange(3, 14), "ignore_eos": True}) for each in prompts]
            )
            assert peak_bytes <= 700 * MIB
