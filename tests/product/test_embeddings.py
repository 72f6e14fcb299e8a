"""An embedding model as Qwen saves one, served beside a chat model."""

import numpy as np
import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from tests import tiny
from tests.product.support import running
from tests.waiting import wait_for

TEXTS = ["Paris", "A longer text, read in several chunks. " * 12, "héllo 🌍", "Paris"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, tiny_qwen3):
    folder = tmp_path_factory.mktemp("embedder")
    transformers.AutoModel.from_pretrained(tiny_qwen3).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer


@pytest.fixture(scope="module")
def server(tmp_path_factory, embedder, tiny_qwen3):
    names = ("--served-model-name", "embed", "chat")
    with running(
        tmp_path_factory.mktemp("home"), "serve", embedder[0], tiny_qwen3, *names, "--dtype", "float32"
    ) as server:
        yield server


def reference(embedder, text, dimensions):
    folder, tokenizer = embedder
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        state = model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0, -1, :dimensions]
    return torch.nn.functional.normalize(state, dim=0).numpy()


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float", "dimensions": 32}], ids=["base64", "cut"]
)
def test_embeddings_equal_those_of_transformers(server, embedder, options):
    reply = server.client.embeddings.create(model="embed", input=TEXTS, **options)
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == sum(len(text.encode()) + 1 for text in TEXTS)
    for text, each in zip(TEXTS, reply.data, strict=True):
        np.testing.assert_allclose(
            each.embedding, reference(embedder, text, options.get("dimensions")), atol=1e-4
        )


def test_a_large_batch_of_token_ids_keeps_its_order(server):
    inputs = [[index, 7] for index in range(150)]
    batch = server.client.embeddings.create(model="embed", input=inputs).data
    (alone,) = server.client.embeddings.create(model="embed", input=inputs[140]).data
    np.testing.assert_allclose(batch[140].embedding, alone.embedding, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "at least 1"),
        ({"input": ["a", []]}, r"input\[1\] is empty"),
        ({"input": [1, "a"]}, "list of token ids"),
        ({"input": [[9999]]}, "token id 9999"),
        ({"input": "a" * 3000}, "maximum context length"),
        ({"input": "a", "dimensions": 129}, "this model has 128"),
    ],
)
def test_bad_input_is_refused(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.embeddings.create(model="embed", **fields)


def test_only_the_chat_model_chats_and_its_misses_are_logged(server):
    def chat(model, time):
        messages = [{"role": "system", "content": time}, {"role": "user", "content": TEXTS[1]}]
        return server.client.chat.completions.create(model=model, messages=messages, max_tokens=1)

    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        chat("embed", "")
    for time in ("10:01", "10:02"):
        assert chat("chat", time).usage.completion_tokens == 1
    wait_for(lambda: "at token 12, in message 1 of 2 (system)" in server.log, "the log line", 10)
