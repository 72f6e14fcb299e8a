"""BERT and its kin in the real engine, against transformers and llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mlxserve.checkpoint.opening import open_model
from mlxserve.core.request import Request
from tests import llama_cpp, tiny, to_gguf
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate
from tests.support import hub_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The lengths are on both sides of a page, and of what MLX attends to in one call.
TEXTS = [tuple(token + 3 for token in tiny.random_tokens(size, size)) for size in (1, 5, 16, 17, 300, 40)]


def write_encoder(folder, model_type, kind=transformers.AutoModel, **changes):
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 80}
    sizes |= {"vocab_size": tiny.VOCAB_SIZE, "max_position_embeddings": 320}
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes | changes)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.data.normal_(0, 0.3 if parameter.ndim == 1 else 0.2, generator=generator)
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


def outputs_of(implementation, path, texts, **fields):
    with engine_on(implementation, path) as engine:
        outputs = generate(engine, [Request(text, 1, embeds=True, **fields) for text in texts])
    return np.stack([np.frombuffer(each.embedding, np.float32) for (each,) in outputs])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "nomic_bert"])
def test_a_batch_without_padding_equals_transformers(tmp_path, model_type, implementation):
    model = write_encoder(tmp_path, model_type)
    with torch.no_grad():
        expected = [model(torch.tensor([text])).last_hidden_state[0].mean(0) for text in TEXTS]
    np.testing.assert_allclose(outputs_of(implementation, tmp_path, TEXTS), np.stack(expected), atol=2e-4)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_cross_encoder_gives_transformers_logit(tmp_path, model_type, implementation):
    model = write_encoder(tmp_path, model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    first = 3 if model_type == "bert" else None
    with torch.no_grad():
        expected = [
            model(tokens, token_type_ids=(torch.arange(len(text))[None] >= (first or 999)).long()).logits[0]
            for text in TEXTS[1:]
            for tokens in [torch.tensor([text])]
        ]
    scores = outputs_of(implementation, tmp_path, TEXTS[1:], first_segment_tokens=first)
    np.testing.assert_allclose(scores, np.stack(expected), atol=5e-4)


def test_it_is_pooled_as_its_files_say(tmp_path):
    model = write_encoder(tmp_path, "bert")
    kinds = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    kinds.append({"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"})
    (tmp_path / "modules.json").write_text(json.dumps(kinds))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(
        json.dumps({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    )
    with torch.no_grad():
        expected = model(torch.tensor([TEXTS[1]])).last_hidden_state[:, 0]
    np.testing.assert_allclose(outputs_of("mlx", tmp_path, TEXTS[1:2]), expected, atol=2e-4)
    assert not open_model(tmp_path).text.embedding.normalizes


def minilm_as_gguf(out):
    folder = hub_model(MINILM)
    writer, names = gguf.GGUFWriter(out, "bert"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 6)
    for key, value in {
        "block_count": 6,
        "context_length": 512,
        "embedding_length": 384,
        "pooling_type": 1,
    }.items():
        writer.add_uint32(f"bert.{key}", value)
    writer.add_feed_forward_length(1536)
    writer.add_head_count(12)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [t if t in special else t[2:] if t.startswith("##") else f"\u2581{t}" for t in vocabulary]
    )
    writer.add_token_types([3 if token in special else 1 for token in vocabulary])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "pooler" not in name and (target := names.get_name(name, (".weight", ".bias"))):
            writer.add_tensor(target, tensor.numpy())
    to_gguf.save(writer)
    return out


def test_a_quantised_gguf_file_gives_llama_cpps_vectors(tmp_path):
    path = llama_cpp.quantize(minilm_as_gguf(tmp_path / "f32.gguf"), tmp_path / "q8.gguf", "Q8_0")
    texts = ["The Café's unbelievably good croissants, 3.50 each!", "東京 is far away"]
    flags = ("--embd-output-format", "array", "--device", "none", "-t", 1)
    theirs = np.array(
        json.loads(llama_cpp.run("llama-embedding", "-m", path, "-p", "\n".join(texts), *flags))
    )
    tokens = [each.ids for each in open_model(path).text.tokenizer.encode_batch(texts)]
    assert tokens == [each.ids for each in open_model(hub_model(MINILM)).text.tokenizer.encode_batch(texts)]
    ours = outputs_of(IMPLEMENTATIONS[-1] if len(IMPLEMENTATIONS) > 2 else "mlx", path, tokens)
    assert ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1)).min() > 0.999
