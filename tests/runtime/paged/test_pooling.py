"""Embedding folders and GGUF files: the vector that their files ask for, or a refusal."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

from mlxserve.checkpoint.opening import open_model
from mlxserve.checkpoint.text.embedding import Embedding
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from mlxserve.sizing.preflight import refuse_unrunnable
from tests import llama_cpp, tiny, to_gguf
from tests.runtime.compat.support import IMPLEMENTATIONS
from tests.runtime.support import engine_on, generate

# The long one takes several chunks, and the next begins as it does, which must not be skipped as cached.
LONG = tiny.random_tokens(0, 70)
INPUTS = [LONG, (*LONG[:40], 1, 2), (9,)]
POOLINGS = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
}


def modules(*kinds):
    return [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" * bool(index),
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]


@pytest.fixture
def folder_with(tmp_path, tiny_qwen3):
    def write(files):
        folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
        usual = {
            "modules.json": modules("Normalize"),
            "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        }
        for name, values in (usual | files).items():
            if name == "config.json":
                tiny.edit_json(folder / name, **values)
            elif values is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(json.dumps(values))
        return folder

    return write


def vectors(path, implementation, inputs):
    requests = [Request(tokens, 1, embeds=True) for tokens in inputs]
    with engine_on(implementation, path) as engine:
        outputs = generate(engine, requests) + generate(engine, requests[:1])
    return [np.frombuffer(output.embedding, np.float32) for (output,) in outputs]


@pytest.mark.parametrize(
    ("pooling", "mode", "implementation"),
    [
        *(({"pooling_mode_mean_tokens": True}, "mean", each) for each in IMPLEMENTATIONS),
        *(({"pooling_mode": mode}, mode, IMPLEMENTATIONS[-1]) for mode in POOLINGS if mode != "mean"),
    ],
)
def test_pooling_equals_that_of_transformers_states(folder_with, pooling, mode, implementation):
    folder = folder_with({"1_Pooling/config.json": pooling})
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    for tokens, vector in zip([*INPUTS, LONG], vectors(folder, implementation, INPUTS), strict=True):
        states = model(torch.tensor([tokens])).last_hidden_state[0].detach().numpy()
        np.testing.assert_allclose(vector, POOLINGS[mode](states), atol=2e-3)


@pytest.mark.parametrize("kind", ["MEAN", "CLS", "LAST"])
def test_a_gguf_file_pools_as_in_llama_cpp(tiny_qwen3, tmp_path, monkeypatch, kind):
    write_config = to_gguf.write_config
    monkeypatch.setattr(
        to_gguf,
        "write_config",
        lambda writer, config: (
            write_config(writer, config),
            writer.add_pooling_type(gguf.PoolingType[kind]),
        ),
    )
    path, text = to_gguf.convert(tiny_qwen3, tmp_path / "m.gguf", "F32", "qwen2"), "A short text"
    options = ("--device", "none", "-t", 1, "--embedding", "--save-logits", "--logits-output-dir", tmp_path)
    llama_cpp.run("llama-debug", "-m", path, "-p", text, *options)
    expected = np.fromfile(tmp_path / "llamacpp-m-embeddings.bin", np.float32)
    vector = vectors(path, "mlx", [tuple(open_model(path).text.tokenizer.encode(text).ids)])[0]
    np.testing.assert_allclose(vector / np.linalg.norm(vector), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"modules.json": modules()}, Embedding(normalizes=False)),
        (
            {"sentence_bert_config.json": {"max_seq_length": 99, "do_lower_case": False}},
            Embedding(max_tokens=99),
        ),
        (
            {"config_sentence_transformers.json": {"prompts": {"q": "Query: "}, "default_prompt_name": "q"}},
            Embedding(prompt="Query: "),
        ),
        ({"config_sentence_transformers.json": {"prompts": {"q": "Query: "}}}, Embedding()),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, Embedding(lowercases=True)),
        ({"1_Pooling/config.json": None}, Embedding()),  # as mlx-lm converts Qwen3-Embedding
        (
            {
                "modules.json": modules("LogitScore"),
                "config_sentence_transformers.json": {"model_type": "CrossEncoder"},
            },
            Embedding(),
        ),
    ],
)
def test_the_other_steps_are_read(folder_with, files, expected):
    assert open_model(folder_with(files)).text.embedding == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": {"is_causal": False}}, "is_causal = False"),
        ({"config.json": {"model_type": "gemma3_text", "use_bidirectional_attention": True}}, "not causal"),
        ({"config.json": {"auto_map": {"AutoModel": "modeling.Encoder"}}}, "its own Python code"),
        ({"modules.json": modules("Dense", "Normalize")}, "'Dense'"),
        ({"modules.json": {}}, "JSON list"),
        ({"modules.json": [modules()[0], modules()[1] | {"path": "../other"}]}, "a folder beside it"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "the pooling .'max'"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "cls"]}}, "the pooling .'mean', 'cls'"),
        (
            {"1_Pooling/config.json": None, "config.json": {"model_type": "qwen2"}},
            "1_Pooling/config.json is missing",
        ),
        ({"sentence_bert_config.json": {"config_kwargs": {"is_causal": False}}}, "config_kwargs"),
        (
            {
                "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
                "config_sentence_transformers.json": {
                    "prompts": {"q": "Query: "},
                    "default_prompt_name": "q",
                },
            },
            "include_prompt",
        ),
    ],
)
def test_a_step_that_we_lack_is_refused_before_a_download_too(folder_with, files, words):
    folder = folder_with(files)
    with pytest.raises(UserError, match=words):
        open_model(folder)
    with pytest.raises(UserError, match=words):
        refuse_unrunnable(folder, "maker/model")
