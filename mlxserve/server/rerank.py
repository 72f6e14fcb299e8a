"""Serves POST /v1/rerank, as Cohere, Jina, vLLM and llama.cpp do."""

import math
import time
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Origin, packed
from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.status import EngineInfo
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import json_response, until_disconnect
from mlxserve.server.job_memory import retained_bytes
from mlxserve.server.memory import reservation_of
from mlxserve.server.monitoring.record import RequestRecord, record_of
from mlxserve.server.openai.embeddings import LONGEST_TOKEN_CHARS, MAX_INPUTS
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.parsing.known_fields import RERANK_FIELDS, FieldTable
from mlxserve.server.parsing.options import Integer, Priority
from mlxserve.server.pooled import PooledBatch
from mlxserve.server.registry import addressed, present_version
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec

RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")


def _text_of(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and "text" in document else document


class RerankOptions(RequestFields):
    """The fields of a request for a ranking."""

    known: ClassVar[FieldTable] = RERANK_FIELDS

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(max_length=MAX_INPUTS, fail_fast=True)
    top_n: Integer = Field(0, ge=0)
    """0 is all."""
    return_documents: bool = False
    max_tokens_per_doc: Integer | None = Field(None, ge=1)
    priority: Priority = 0


class _PairFormat:
    """Puts a tokenizer's own marks around a query and a document, which it learns from a pair of letters."""

    def __init__(self, codec: TextCodec, limit_tokens: int) -> None:
        sample = codec.assets.tokenizer.encode("a", "b")
        first, second = ([at for at, owner in enumerate(sample.sequence_ids) if owner == n] for n in (0, 1))
        self._before, self._after = sample.ids[: first[0]], sample.ids[second[-1] + 1 :]
        self._between = sample.ids[first[-1] + 1 : second[0]]
        # The marks between the two may belong to either, and RoBERTa has only one type.
        self._first_marks = sample.type_ids.index(1) - len(first) if 1 in sample.type_ids else None
        self._codec = codec
        self._room_tokens = max(limit_tokens - len(self._before + self._between + self._after), 0)

    def tokens(self, text: str) -> list[int]:
        """Return as many of a text's tokens as could fit."""
        with cancellation.scratch():
            return self._codec.encode(text[: self._room_tokens * LONGEST_TOKEN_CHARS], False)[
                : self._room_tokens
            ]

    def request(self, query: list[int], document: list[int], priority: int) -> EngineRequest:
        """The document is cut to fit. A query is cut too only where it would take over half of the room."""
        query = query[: max(self._room_tokens // 2, self._room_tokens - len(document))]
        document = document[: self._room_tokens - len(query)]
        prompt = packed([*self._before, *query, *self._between, *document, *self._after])
        cancellation.reserve(2 * prompt.itemsize * len(prompt))
        return EngineRequest(
            prompt,
            max_tokens=1,
            embeds=True,
            first_segment_tokens=None if self._first_marks is None else self._first_marks + len(query),
            origin=Origin(priority=priority),
        )


def _prepare(
    body: bytes, codec: TextCodec, info: EngineInfo, record: RequestRecord
) -> tuple[PooledBatch | None, RerankOptions, int]:
    """Return the batch, the options without the texts that the reply will not repeat, and their size."""
    options, pairs = parse_body(body, RerankOptions), _PairFormat(codec, info.max_model_len)
    query = pairs.tokens(options.query)
    requests = [
        pairs.request(query, pairs.tokens(document)[: options.max_tokens_per_doc], options.priority)
        for document in options.documents
    ]
    kept = options.model_copy(update={"query": ""} | ({} if options.return_documents else {"documents": []}))
    batch = PooledBatch(requests, info, record, dimensions=1, normalizes=False) if requests else None
    return batch, kept, retained_bytes(kept)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit)) if logit >= 0 else (odds := math.exp(logit)) / (1 + odds)


async def rerank(request: Request) -> Response:
    arrived_at, record = time.time(), record_of(request)
    async with addressed(request, exact_name=True) as (served, body):
        model = await present_version(request, served)
        if "rerank" not in served.describe().capabilities:
            message = f"{served.name} is no reranker. Use one such as cross-encoder/ms-marco-MiniLM-L6-v2."
            raise ApiError(message, param="model")
        info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
        batch, options, kept_bytes = await body.in_thread(
            lambda data: _prepare(data, model.codec(), info, record)
        )
    await reservation_of(request).hold("documents", 2 * kept_bytes)
    logits = await until_disconnect(request.receive, batch.run(request, model, arrived_at)) if batch else []
    best = sorted(range(len(logits)), key=lambda index: -logits[index][0])[: options.top_n or None]
    results = (
        {"index": index, "relevance_score": _sigmoid(logits[index][0])}
        | ({"document": {"text": options.documents[index]}} if options.return_documents else {})
        for index in best
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), batch.tokens if batch else 0)
    return json_response({"id": record.id, "model": model.name, "results": results, "usage": usage})
