"""What is derived from the declarations on the settings' fields."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import pytest

from mlxserve.core.ranks import Host, RankSettings
from mlxserve.core.settings import EngineSettings, KvEffect, Runners, declared

PLAIN = EngineSettings(Path("model"))


@pytest.mark.parametrize(
    "kind", [int, Annotated[int, Runners()], Annotated[int, KvEffect.NONE, KvEffect.CHANGES_PAGES]]
)
def test_a_new_field_must_declare_once_whether_it_shapes_the_kv(kind):
    @dataclass(frozen=True)
    class Extended(EngineSettings):
        adapter: kind = 0

    with pytest.raises(TypeError, match=r"Extended\.adapter needs one KvEffect"):
        declared(Extended, KvEffect)


@pytest.mark.parametrize(
    ("changes", "shapes"),
    [
        ({"hf_overrides": '{"rope_theta": 5}'}, True),
        ({"page_tokens": 16}, True),
        ({"dtype": "float16"}, True),
        ({"kv_cache_dtype": "int8"}, True),
        ({"quantize_bits": 4}, True),
        ({"max_num_seqs": 2, "threads": 3, "speculative": "off", "swap_bytes": 9, "wire": False}, False),
    ],
)
def test_only_settings_that_shape_pages_change_the_fingerprints_part(changes, shapes):
    assert (replace(PLAIN, **changes).kv_shaping() != PLAIN.kv_shaping()) == shapes


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8"),
        ({"attention": "kernel"}, "--attention kernel"),
        ({"draft_model_path": Path("draft")}, "--draft-model"),
        ({"ranks": RankSettings((Host(), Host()))}, "Running on several ranks"),
        ({"attention": "gather", "quantize_bits": 4, "speculative": "off"}, None),
    ],
)
def test_the_compat_runner_refuses_what_only_the_paged_one_does(changes, refused):
    runners = replace(PLAIN, **changes).refused_by_compat()
    assert (runners and runners.paged_only) == refused
