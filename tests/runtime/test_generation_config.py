"""A checkpoint's generation config and output head, on both runners, against transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.opening import open_model
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.request_defaults import request_defaults
from mlxserve.runtime.compat.probe import probe_sizes
from mlxserve.sizing.compat_probe import Recipe
from mlxserve.sizing.footprint import estimate_footprint
from mlxserve.sizing.preflight import read_headers
from tests import tiny
from tests.runtime.compat.support import IMPLEMENTATIONS, start
from tests.runtime.support import UnwiredGpu, generate, logprob_errors, tokens_of

PROMPT = (5, 6, 7, 5, 6, 8, 5)
LENGTH = 12
SMALL = {"vocab_size": tiny.TOKENS, "num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16}
TYPES = {"paged": {"model_type": "qwen3"}, "compat": {"model_type": "mistral", "sliding_window": 1024}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        runner: tiny.write_model(tmp_path_factory.mktemp(runner), **kind | SMALL)
        for runner, kind in TYPES.items()
    }


@pytest.fixture
def copy_of(models, tmp_path):
    return lambda runner: shutil.copytree(models[runner], tmp_path / runner)


def transformers_reply(folder, prompt=PROMPT):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, do_sample=False, pad_token_id=0)
    return tokens[0, len(prompt) :].tolist()


def our_reply(folder, implementation, prompt=PROMPT, **fields):
    text = open_model(folder).text
    sampling = Sampling(temperature=0, repetition_penalty=text.sampling.repetition_penalty)
    engine, _ = start(implementation, folder, max_num_seqs=1, max_model_len=64)
    return tokens_of(generate(engine, [Request(prompt, LENGTH, sampling, text.stop_token_ids, **fields)])[0])


RULES = {
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[0], plain[2], 99_999]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:6]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:4], [plain[6]]]},
    "sequence_bias": lambda plain: {
        "sequence_bias": [[[9], 4.0], [[plain[1], 11], 50.0]],
        "repetition_penalty": 1.3,
    },
    "no_repeat_ngram_size": lambda plain: {
        "sequence_bias": [[[5], 40.0], [[6], 30.0]],
        "no_repeat_ngram_size": 3,
    },
    "min_length": lambda plain: {"sequence_bias": [[[tiny.IM_END], 50.0]], "min_length": len(PROMPT) + 4},
    "min_new_tokens": lambda plain: {
        "sequence_bias": [[[tiny.IM_END], 50.0]],
        "min_new_tokens": 3,
        "min_length": 15,
    },
}


@pytest.mark.parametrize(
    ("key", "runner", "implementation"),
    [
        *((key, "paged", IMPLEMENTATIONS[index % len(IMPLEMENTATIONS)]) for index, key in enumerate(RULES)),
        ("suppress_tokens", "compat", IMPLEMENTATIONS[-1]),
        ("bad_words_ids", "compat", "mlx"),
        ("no_repeat_ngram_size", "paged", IMPLEMENTATIONS[-1]),
    ],
)
def test_a_rule_gives_the_reply_of_transformers(copy_of, key, runner, implementation):
    folder = copy_of(runner)
    rules = RULES[key](transformers_reply(folder))
    tiny.edit_json(folder / "generation_config.json", **rules | {key: None})
    without = transformers_reply(folder)
    tiny.edit_json(folder / "generation_config.json", **rules)
    assert our_reply(folder, implementation) == transformers_reply(folder) != without


def test_a_forced_token_follows_a_prompt_of_one_token(copy_of):
    folder = copy_of("paged")
    tiny.edit_json(folder / "generation_config.json", forced_bos_token_id=77)
    second = transformers_reply(folder, (5,))[1]
    tiny.edit_json(folder / "generation_config.json", begin_suppress_tokens=[second])
    reply = our_reply(folder, "mlx", (5,))
    assert reply == transformers_reply(folder, (5,))
    assert (reply[0], reply[1] == second) == (77, False)


def test_config_json_counts_only_where_there_is_no_generation_config(copy_of):
    folder = copy_of("paged")
    plain = transformers_reply(folder)
    written_by_default = {
        "do_sample": False,
        "top_k": 50,
        "temperature": 1.0,
        "num_beams": 1,
        "max_length": 20,
    }
    tiny.edit_json(folder / "config.json", suppress_tokens=plain[:1], **written_by_default)
    assert open_model(folder).text.token_rules.banned == ()
    assert transformers_reply(folder) == plain
    (folder / "generation_config.json").unlink()
    assert our_reply(folder, "mlx") == transformers_reply(folder) != plain
    assert open_model(folder).text.sampling_source != "config.json"


def test_a_grammar_wins_over_a_ban_and_a_least_length(copy_of):
    folder = copy_of("paged")
    tokens = open_model(folder).text.tokenizer.encode("a").ids
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=tokens, min_new_tokens=5)
    assert our_reply(folder, "mlx", grammar='start: "a"') == [*tokens, tiny.IM_END]


def test_the_limit_and_the_stop_strings_become_defaults(copy_of):
    folder = copy_of("paged")
    tiny.edit_json(folder / "generation_config.json", max_new_tokens=40, stop_strings="END", typical_p=0.9)
    defaults = request_defaults(open_model(folder).text, None, ServerFlags())
    assert (defaults.max_tokens, defaults.max_new_tokens, defaults.stop) == (40, None, ("END",))
    assert defaults.sampling.typical_p == 0.9


@pytest.mark.parametrize("runner", TYPES)
@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 4},
        {"force_words_ids": [[3]]},
        {"guidance_scale": 1.5},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"top_h": 0.4, "do_sample": True},
        {"watermarking_config": {"bias": 2.0}},
        {"forced_eos_token_id": 0},
        {"exponential_decay_length_penalty": [5, 1.1]},
        {"suppress_tokens": "3"},
        {"bad_words_ids": [3]},
        {"sequence_bias": [[[3], float("nan")]]},
        {"stop_strings": [3]},
        {"min_length": -2},
    ],
    ids=lambda values: next(iter(values)),
)
def test_what_cannot_be_obeyed_is_refused_by_name(copy_of, runner, values):
    folder = copy_of(runner)
    (folder / "generation_config.json").write_text(json.dumps(values))
    with pytest.raises(UserError, match=f"generation_config.json: {next(iter(values))}"):
        open_model(folder)


def test_every_key_of_transformers_is_accounted_for():
    """A new release's new key fails here, so that someone decides what it needs."""
    obeyed = """max_new_tokens min_length min_new_tokens stop_strings do_sample temperature top_k top_p min_p
        typical_p epsilon_cutoff eta_cutoff repetition_penalty no_repeat_ngram_size bad_words_ids
        forced_bos_token_id suppress_tokens begin_suppress_tokens sequence_bias eos_token_id"""
    refused = """num_beams top_h encoder_repetition_penalty forced_eos_token_id token_healing guidance_scale
        exponential_decay_length_penalty watermarking_config encoder_no_repeat_ngram_size penalty_alpha
        dola_layers constraints force_words_ids"""
    for_beams = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"
    for_the_caller = """max_length max_time num_return_sequences return_dict_in_generate pad_token_id
        bos_token_id decoder_start_token_id renormalize_logits remove_invalid_values transformers_version"""
    for_speed = (
        "cache",
        "assistant",
        "compile",
        "output_",
        "look",
        "matching",
        "mtp",
        "speculation",
        "batching",
    )
    known = {
        *f"{obeyed} {refused} {for_beams} {for_the_caller}".split(),
        "prefill_chunk_size",
        "_from_model_config",
    }
    keys = vars(transformers.GenerationConfig()).keys() - known
    assert [key for key in keys if not any(word in key for word in for_speed)] == []


def tie_in_name(folder, change):
    """Says tied in the config, and stores `change(embedding)` as the head."""
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    tensors["lm_head.weight"] = change(tensors["model.embed_tokens.weight"].clone())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)


def planned_bytes(folder, runner):
    settings, device = EngineSettings(folder, dtype="float32"), UnwiredGpu.info
    if runner == "compat":
        return probe_sizes(Recipe.of(*read_headers(folder), settings, device)).weights_bytes
    return estimate_footprint(*read_headers(folder), settings, device).weights_bytes


@pytest.mark.parametrize("runner", TYPES)
def test_a_head_that_differs_in_one_row_is_used_and_a_copy_is_not_loaded(copy_of, runner):
    folder = copy_of(runner)
    tie_in_name(folder, lambda embedding: embedding)
    tied_bytes = planned_bytes(folder, runner)
    tie_in_name(folder, lambda embedding: embedding.index_fill(0, torch.tensor([tiny.TOKENS - 1]), 1.0))
    engine, info = start("mlx", folder)
    request = Request(PROMPT, 3, Sampling(temperature=0), logprobs=2, prompt_logprobs=0)
    assert max(logprob_errors(folder, request, generate(engine, [request])[0])) < 0.002
    assert planned_bytes(folder, runner) == info.weights_bytes == tied_bytes + tiny.TOKENS * 64 * 4


def test_a_head_of_its_own_is_refused_where_the_class_always_ties(tmp_path):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": tiny.TOKENS, "tie_word_embeddings": False}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    tiny.write_tokenizer(tmp_path)
    with pytest.raises(UserError, match="an output head that differs from the embedding is not supported"):
        start("mlx", tmp_path)
