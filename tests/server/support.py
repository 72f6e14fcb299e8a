"""The real app under real uvicorn, with an engine that follows a script."""

import asyncio
import contextlib
import json
import socket
import threading
import warnings
from array import array

import httpx
import openai
import uvicorn

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.memory.front import FixedRoom
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.request import Logprob, Output
from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.server.app import create_app
from mlxserve.server.http.access import Access
from mlxserve.server.http.connection import Connection
from mlxserve.server.memory import RequestMemory
from mlxserve.server.model import ServedModel
from mlxserve.server.registry import ModelRegistry
from tests import waiting
from tests.text.support import ids

MODEL = "maker/model"
CONTEXT_TOKENS = 256
HELLO = [{"role": "user", "content": "Hello"}]
STALL = object()
"""In a script: produce nothing more, as for a request that is queued or slow."""
INFO = EngineInfo(
    pid=4321,
    backend="mlx",
    device="test",
    notes=(),
    limit_bytes=9_000_000,
    weights_bytes=5_000,
    scratch_bytes=100,
    kv_bytes_per_token=10,
    kv_capacity_tokens=1024,
    page_tokens=16,
    max_model_len=CONTEXT_TOKENS,
    max_num_seqs=8,
    embedding_size=2,
)
MEMORY = LedgerState(
    (
        Entry("a", 1, 1, "http://front", fixed_bytes=1_000),
        Entry("b", 4321, 1, MODEL, is_engine=True, limit_bytes=9_000_000, fixed_bytes=5_500, pool_bytes=500),
    )
)


def wait_for(condition):
    """A longer wait would let the server's own timeouts meet the condition."""
    waiting.wait_for(condition, seconds=10)


class ScriptedEngine:
    """`script(request)` lists the tokens to produce; an exception among them is raised."""

    files, on_demand, queue_seconds, loading_seconds = (), False, 10, 0.0

    def __init__(self, assets):
        self.assets = assets
        self.reset()

    def reset(self):
        self.info, self.stats, self.trouble, self.state = INFO, EngineStats(), None, "ready"
        self.requests, self.running, self.cached_tokens, self.queue_limit = [], 0, 0, 1000
        self.forgotten, self.kept_seconds = [], None
        self.score = lambda token: -token / 1024  # exact in float32, as an engine's are
        self.say("Hi there")

    def say(self, text, then=None):
        tokens = [*ids(self.assets, text), max(self.assets.stop_token_ids) if then is None else then]
        self.script = lambda request: tokens
        return tokens

    async def check_files(self):
        pass

    async def unload_if_idle(self):
        return False

    unloads_in_seconds = 60.0

    def keep_for(self, seconds):
        self.kept_seconds = seconds

    async def load(self, arrived_at):
        self.state = "ready"

    async def unload(self):
        self.state = "unloaded"
        return True

    def problem(self):
        return self.trouble

    def admit(self, sequences, client=""):
        if self.trouble or sequences > self.queue_limit:
            raise EngineUnavailableError(self.trouble or "The queue is full.")

    async def describe(self, arrived_at):
        self.admit(1)
        while self.info is None:
            await asyncio.sleep(0.001)
        return self.info

    async def forget(self, keys):
        self.forgotten.append(keys)

    def _logprob(self, token, top):
        return Logprob(self.score(token), tuple((t, self.score(t)) for t in range(100, 100 + top)))

    async def generate(self, request, arrived_at, on_prefill=None):
        self.on_prefill = on_prefill
        self.running += 1
        self.requests.append(request)
        try:
            for count, token in enumerate(self.script(request), 1):
                await asyncio.sleep(3600 if token is STALL else 0)
                if isinstance(token, Exception):
                    raise token
                finish = "length" if count == request.max_tokens else None
                finish = "stop" if token in request.stop_token_ids else finish
                scored = request.prompt[1:] if count == 1 and request.prompt_logprobs is not None else ()
                yield Output(
                    token,
                    finish,
                    None if request.logprobs is None else self._logprob(token, request.logprobs),
                    self.cached_tokens,
                    tuple(self._logprob(t, request.prompt_logprobs) for t in scored),
                    array("f", [3, 4]).tobytes() if request.embeds else b"",
                )
                if finish:
                    return
        finally:
            self.running -= 1


class Endpoint:
    def __init__(self, app, engine, port):
        self.app, self.engine, self.port = app, engine, port
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20)
        self.sdk = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def chat(self, messages=HELLO, stream=False, **fields):
        return self._checked(self.sdk.chat.completions.create, stream, fields, messages=messages)

    def complete(self, prompt="Once upon", stream=False, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's legacy API
            return self._checked(self.sdk.completions.create, stream, fields, prompt=prompt)

    def _checked(self, create, stream, fields, **prompt):
        """The SDK builds its objects without checking them, so check them against its types here."""
        reply = create(model="any name", stream=stream, extra_body=fields, **prompt)
        parts = list(reply) if stream else [reply]
        for part in parts:
            data = part.to_dict(warnings=False)
            for choice in data["choices"] if data["object"] == "text_completion" else ():
                # OpenAI itself sends these nulls, though its types do not allow them.
                choice["finish_reason"] = choice["finish_reason"] or ("stop" if stream else None)
                if (
                    fields.get("echo")
                    and choice["logprobs"]
                    and choice["logprobs"]["token_logprobs"][0] is None
                ):
                    del choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0]
            type(part).model_validate(data, strict=True)
        return parts if stream else reply

    def connect(self, path, body, missing_bytes=0):
        """Send a request on a bare socket, which a test can close at any point."""
        data = json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + missing_bytes}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=10)
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def serve(codec, others=(), room_bytes=1 << 40, **access):
    engine = ScriptedEngine(codec.assets)
    app = create_app(
        ModelRegistry([ServedModel(MODEL, engine, lambda: codec, codec.defaults), *others]),
        lambda: MEMORY,
        Access(**access),
        RequestMemory(FixedRoom(room_bytes)),
    )
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, http=Connection, log_config=None, timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_for(lambda: server.started)
    endpoint = Endpoint(app, engine, server.servers[0].sockets[0].getsockname()[1])
    try:
        with endpoint.http, endpoint.sdk:
            yield endpoint
    finally:
        server.should_exit = True
        thread.join(10)


def streamed(chunks, field="content", index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)
