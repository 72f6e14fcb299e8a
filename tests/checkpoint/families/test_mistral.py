"""Mistral's models on the paged runner, from the config that Mistral publishes for Ministral 3 3B."""

import asyncio
import json
import shutil
import sys

import pytest
import transformers

from mlxserve.checkpoint.compat.config import CompatConfig, parse_any_config
from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.gguf.byte_level import PRE_TOKENIZERS, read_pre_tokenizer
from mlxserve.checkpoint.layer_spec import QueryScaling
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.request import Request, Sampling
from mlxserve.models.rope import score_gain
from mlxserve.sizing.rank_budget import rank_footprint
from tests import llama_cpp, tiny, to_gguf
from tests.checkpoint.gguf.support import write
from tests.runtime.ranks import support as ranks
from tests.runtime.support import IMPLEMENTATIONS, UnwiredGpu, engine_on, generate, logprob_errors
from tests.support import third_party_data
from tests.weights.test_layout import errors

TOLERANCE = 0.01
FASTEST = "cpu" if sys.platform == "linux" else "mlx"
# In place of 16,384, so that a short prompt crosses it several times.
TRAINED_TOKENS = 16
TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 32}


def published(**text_changes):
    values = json.loads(third_party_data("configs/Ministral-3-3B.json").read_text())
    return values | {"text_config": values["text_config"] | text_changes}


def write_text_model(folder, trained_tokens=TRAINED_TOKENS, **rope):
    """Only the sizes differ from the published language model's."""
    text = published()["text_config"]
    rope = text["rope_parameters"] | {"original_max_position_embeddings": trained_tokens} | rope
    kept = {key: text[key] for key in ("head_dim", "rms_norm_eps", "sliding_window", "tie_word_embeddings")}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    context = {"max_position_embeddings": 16 * trained_tokens, "pad_token_id": None}
    return tiny.write_model(folder, "ministral3", rope=rope, **kept | heads | context)


def with_vision(source, folder, **options):
    """The language model beside a vision tower, under the published config with its sizes."""
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    values, small = published(), json.loads((source / "config.json").read_text())
    values["text_config"] = {key: small[key] for key in values["text_config"]}
    values["vision_config"] |= TOWER
    if not small["tie_word_embeddings"]:
        values["tie_word_embeddings"] = False
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_text(json.dumps(values))
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each, the path to serve and the folder that transformers reads."""
    new = tmp_path_factory.mktemp
    ministral = write_text_model(new("ministral3"))
    mistral = tiny.write_model(new("mistral"), "mistral", sliding_window=None)
    folders = {
        "mistral": mistral,
        "ministral3": ministral,
        "mistral3": with_vision(ministral, new("mistral3")),
        "mistral3-small": with_vision(mistral, new("small")),
        "mistral3-new-names": with_vision(mistral, new("new"), save_original_format=False),
    }
    return {name: (folder, folder) for name, folder in folders.items()} | {
        f"{name}-gguf": (to_gguf.convert(folders[name], new("gguf") / "m.gguf", "F32"), folders[name])
        for name in ("mistral", "ministral3")
    }


def worst_error(path, reference, implementation=FASTEST):
    """A deep prompt in chunks, beside a shallow one whose decodes cross the trained length."""
    requests = [
        Request(tiny.random_tokens(n, n), 4, Sampling(seed=n), logprobs=5, prompt_logprobs=1)
        for n in (14, 52)
    ]
    with engine_on(implementation, path, max_step_tokens=24, max_num_seqs=2) as engine:
        results = generate(engine, requests)
    return max(max(logprob_errors(reference, *each)) for each in zip(requests, results, strict=True))


def cases():
    """The two that have everything run on every back end. The rest differ only in how they are read."""
    others = ("mistral", "ministral3", "mistral3-small", "mistral3-new-names", "mistral-gguf")
    for each in IMPLEMENTATIONS:
        (implementation,), marks = ((each,), []) if isinstance(each, str) else (each.values, list(each.marks))
        for name in ("mistral3", "ministral3-gguf", *others):
            is_slow = implementation != FASTEST and name in others
            yield pytest.param(name, implementation, marks=marks + [pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("name", "implementation"), list(cases()))
def test_it_equals_transformers(models, name, implementation):
    assert worst_error(*models[name], implementation) < TOLERANCE


def test_the_comparison_would_notice_unscaled_queries(models, tmp_path):
    source, _ = models["ministral3"]
    folder = shutil.copytree(source, tmp_path / "model")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    tiny.edit_json(folder / "config.json", rope_parameters=rope | {"llama_4_scaling_beta": 0})
    assert worst_error(folder, source) > 10 * TOLERANCE


@pytest.mark.slow
def test_past_the_published_trained_length(tmp_path):
    folder = write_text_model(tmp_path, trained_tokens=16384)
    request = Request(tiny.random_tokens(0, 16400), 4, Sampling(seed=0), logprobs=5)
    with engine_on(FASTEST, folder, max_step_tokens=512, max_model_len=17000) as engine:
        [outputs] = generate(engine, [request])
    assert max(logprob_errors(folder, request, outputs)) < TOLERANCE


@pytest.mark.slow
def test_two_ranks_scale_their_queries(models):
    folder, _ = models["mistral3"]

    async def scenario():
        async with ranks.supervised(ranks.settings_for(folder, ranks.local(2))) as group:
            await ranks.like_transformers(group, folder, ranks.request(tiny.random_tokens(0, 52), 3))

    asyncio.run(scenario())


@pytest.mark.parametrize("rope", [{}, {"mscale_all_dim": 0.4, "beta_fast": 2.0, "beta_slow": 0.5}])
def test_gguf_equals_llama_cpp(rope, tmp_path):
    path = to_gguf.convert(write_text_model(tmp_path, **rope), tmp_path / "m.gguf", "F32", pre="tekken")
    text = "Far beyond the trained length, each query grows a little longer."
    prompt, logprobs = llama_cpp.next_logprobs(path, text, tmp_path)
    assert list(prompt) == open_checkpoint(path).text.tokenizer.encode(text).ids
    assert max(errors(path, [logprobs], prompt)) < 0.02


def test_the_published_config_is_read_in_full():
    config = parse_any_config(published(), "config.json")
    (attention,) = set(config.attentions)
    assert (len(config.layers), config.tie_word_embeddings, config.kv_bytes_per_token(2)) == (
        26,
        True,
        106_496,
    )
    assert (attention.query_scaling, score_gain(attention.rope)) == (QueryScaling(0.1, 16384), 1)


@pytest.mark.parametrize("name", ["mistral3", "mistral3-small", "mistral3-new-names"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_vision_tower_is_not_counted(models, name, rank):
    checkpoint = open_checkpoint(folder := models[name][0])
    assert any("vision_tower" in each for each in checkpoint.tensors)
    settings = ranks.settings_for(folder, ranks.local(2))
    by_files, by_config = (
        rank_footprint((checkpoint.config, tensors), settings, UnwiredGpu.info, rank).weights_bytes
        for tensors in (checkpoint.tensors, None)
    )
    assert by_files == by_config


def test_ollamas_names_for_the_settings_mean_the_same(tmp_path):
    yarn = {"type": "yarn", "factor": 16.0, "original_context_length": 64}
    own = {"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0, "yarn_log_multiplier": 1.0}
    ollamas = {"beta_fast": 4.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}

    def written(name, scaling, others):
        metadata = {f"mistral3.rope.scaling.{key}": value for key, value in scaling.items()}
        return write(tmp_path / name, metadata | others, arch="mistral3")

    first = written("a.gguf", yarn | own, {"mistral3.attention.temperature_scale": 0.1})
    second = written(
        "b.gguf", yarn | ollamas, {"mistral3.rope.scaling_beta": 0.1, "tokenizer.ggml.pre": "default"}
    )
    config = open_checkpoint(second).config
    assert config == open_checkpoint(first).config
    (attention,) = config.attentions
    assert (attention.query_scaling, attention.rope.parameters["beta_fast"]) == (QueryScaling(0.1, 64), 4)
    assert score_gain(attention.rope) == pytest.approx(1)
    assert read_pre_tokenizer(read_header(second).fields) == PRE_TOKENIZERS["tekken"]
    # For Mistral Small, which has no scaling.
    plain = open_checkpoint(written("c.gguf", {"type": "default", "factor": 0.0}, {})).config.attentions[0]
    assert (plain.rope.kind, plain.query_scaling) == ("default", None)


def without(values, key):
    return {name: value for name, value in values.items() if name != key}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text | {"sliding_window": 4096}, "sliding-window attention"),
        (
            lambda text: without(text, "sliding_window") | {"model_type": "mistral"},
            "sliding-window attention",
        ),
        (lambda text: text | {"model_type": "mistral"}, "llama_4_scaling_beta in a mistral model"),
        (lambda text: text | {"model_type": "mistral4"}, "the language model 'mistral4'"),
        (lambda text: text | {"attention_bias": True}, "a Mistral model with biases"),
        (lambda text: text | {"hidden_act": "gelu"}, "the activation 'gelu'"),
        (lambda text: without(text, "rope_parameters"), "a ministral3 model without rope_parameters"),
        (
            lambda text: text | {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}},
            "fp8 quantisation other than block-scaled e4m3",
        ),
    ],
)
def test_what_the_decoder_lacks_goes_to_the_compat_runner(change, reason):
    values = published()
    config = parse_any_config(values | {"text_config": change(values["text_config"])}, "config.json")
    assert (type(config), config.reason) == (CompatConfig, reason)


def test_a_window_as_long_as_the_context_is_no_window():
    assert parse_any_config(published(sliding_window=262144), "c") == parse_any_config(published(), "c")


def test_a_window_for_each_layer_goes_to_the_compat_runner():
    assert (
        parse_any_config(published(sliding_window=[None, 4096]), "config").reason
        == "sliding-window attention"
    )


@pytest.mark.parametrize(
    ("outer", "inner", "is_tied"),
    [
        (None, None, True),
        (False, True, True),
        (True, False, True),
        (False, None, False),
        (None, False, False),
    ],
)
def test_either_level_of_the_config_may_tie_the_embedding(outer, inner, is_tied):
    key = "tie_word_embeddings"
    values = without(published(), key)
    values["text_config"] = without(values["text_config"], key)
    for level, given in ((values, outer), (values["text_config"], inner)):
        level |= {} if given is None else {key: given}
    assert parse_any_config(values, "config").tie_word_embeddings == is_tied
