"""Trained embedders and a reranker, served together, against transformers."""

import httpx
import numpy as np
import openai
import pytest
import torch
import transformers

from tests.product.support import running
from tests.support import hub_model

pytestmark = pytest.mark.slow

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Paris is the capital of France.", "Héllo 🌍, 東京!", "A long text about many rivers. " * 30, "a"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    names = (*EMBEDDERS, RERANKER)
    with running(
        tmp_path_factory.mktemp("home"), "serve", *map(hub_model, names), "--served-model-name", *names
    ) as server:
        yield server


def reference(name, kind, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(hub_model(name))(*texts, return_tensors="pt")
    with torch.no_grad():
        return kind.from_pretrained(hub_model(name))(**inputs)[0][0]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_equal_transformers(server, name):
    for text, each in zip(TEXTS, server.client.embeddings.create(model=name, input=TEXTS).data, strict=True):
        expected = reference(name, transformers.AutoModel, text).mean(0).numpy()
        assert np.dot(each.embedding, expected) / np.linalg.norm(expected) > 0.9999


def test_scores_equal_transformers_and_the_best_comes_first(server):
    body = {"model": RERANKER, "query": "What is France's capital?", "documents": TEXTS[::-1], "top_n": 3}
    results = httpx.post(f"{server.url}/v1/rerank", json=body, timeout=60).json()["results"]
    kind = transformers.AutoModelForSequenceClassification
    expected = [float(reference(RERANKER, kind, body["query"], text).sigmoid()) for text in body["documents"]]
    assert [each["index"] for each in results] == np.argsort(expected)[:0:-1].tolist()
    for each in results:
        assert each["relevance_score"] == pytest.approx(expected[each["index"]], rel=0.01)


def test_each_model_does_only_its_own_work(server):
    with pytest.raises(openai.BadRequestError, match="rerank"):
        server.client.embeddings.create(model=RERANKER, input="a")
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        server.client.completions.create(model=EMBEDDERS[0], prompt="a")
    body = {"model": EMBEDDERS[0], "query": "a", "documents": ["b"]}
    assert httpx.post(f"{server.url}/v1/rerank", json=body).status_code == 400
