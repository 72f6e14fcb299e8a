"""What queued jobs and their replies hold, against what they reserve."""

import asyncio
import contextlib
import gc
import json
import tracemalloc
from array import array
from dataclasses import replace

import pytest

from mlxserve.core.request import Logprobs, Output
from mlxserve.core.units import MIB
from mlxserve.server.app import create_app
from mlxserve.server.http.access import Access
from mlxserve.server.memory import FixedRoom, RequestMemory
from mlxserve.server.model import ServedModel
from mlxserve.server.openai import chat
from mlxserve.server.registry import ModelRegistry
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, INFO, MEMORY, MODEL, ScriptedEngine, serve, wait_for
from tests.text.support import smollm_assets

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
WIDTH = 4096


class LongEngine(ScriptedEngine):
    """Has a long context. It writes up to `most_tokens` once `may_run` is set, and then ends its turn."""

    def __init__(self, assets):
        super().__init__(assets)
        self.info = replace(INFO, max_model_len=262_144, embedding_size=WIDTH)
        self.may_run, self.most_tokens, self.begun, self.last_state = asyncio.Event(), 1 << 30, 0, 1.0
        self.may_run.set()

    async def generate(self, request, arrived_at, on_prefill):
        self.begun += 1
        await self.may_run.wait()
        if request.embeds:
            state = array("f", [self.last_state if request.prompt[0] == 1 else request.prompt[0]]) * WIDTH
            yield Output(0, "stop", embedding=state.tobytes())
            return
        scored = request.prompt[1:] if request.prompt_logprobs is not None else ()
        scores = Logprobs(self._logprob(token, request.prompt_logprobs) for token in scored)
        for count in range(1, min(request.max_tokens, self.most_tokens) + 1):
            await asyncio.sleep(0)
            token = 1000 + count % 50
            logprob = None if request.logprobs is None else self._logprob(token, request.logprobs)
            finish = (
                "length" if count == request.max_tokens else "stop" if count == self.most_tokens else None
            )
            yield Output(token, finish, logprob, prompt_logprobs=scores)
            scores = ()


class Front:
    """The app without a socket, so that all memory is the server's and every write can be seen."""

    def __init__(self, codec, room_bytes=1 << 40):
        self.engine = LongEngine(codec.assets)
        model = ServedModel(MODEL, self.engine, lambda: codec, codec.defaults)
        self.app = create_app(
            ModelRegistry([model]), lambda: MEMORY, Access(), RequestMemory(FixedRoom(room_bytes))
        )
        self.memory = self.app.state.request_memory

    async def post(self, path, body, write=None):
        """Return the status and the body, or hand the body's pieces to `write`."""
        unsent, status, pieces = [body if isinstance(body, bytes) else json.dumps(body).encode()], [], []

        async def receive():
            if not unsent:
                await asyncio.Event().wait()
            return {"type": "http.request", "body": unsent.pop()}

        async def send(message):
            if "status" in message:
                status.append(message["status"])
            elif write:
                await write(message["body"])
            else:
                pieces.append(message["body"])

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "scheme": "http"}
        await self.app(scope | {"headers": [(b"host", b"localhost")]}, receive, send)
        return status[0], b"".join(pieces)


@pytest.fixture(scope="module")
def codec():
    return TextCodec(smollm_assets())


@contextlib.contextmanager
def traced():
    gc.collect()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


async def until(condition):
    async with asyncio.timeout(300):  # only against a hang
        while not condition():
            await asyncio.sleep(0.001)


SCORING = {"prompt": list(range(1000, 2000)), "echo": True, "logprobs": 20, "max_tokens": 0}
LARGE = {
    "logprobs": (CHAT, {"messages": HELLO, "n": 4, "max_tokens": 150, "logprobs": True, "top_logprobs": 20}),
    "choices": (COMPLETIONS, {"prompt": "a", "n": 32, "max_tokens": 50}),
    "echo": (COMPLETIONS, SCORING),
    "streamed echo": (COMPLETIONS, SCORING | {"stream": True}),
    "response": ("/v1/responses", {"input": "a", "max_output_tokens": 1500, "stream": True, "store": False}),
    "message": ("/v1/messages", {"messages": HELLO, "max_tokens": 1500}),
    "embeddings": (EMBEDDINGS, {"input": [[token] for token in range(48)]}),
}


@pytest.mark.parametrize(("path", "body"), LARGE.values(), ids=LARGE)
def test_a_large_reply_is_small_reserved_and_sent_in_pieces(codec, path, body):
    async def run():
        front, sizes = Front(codec), array("I")

        async def write(piece):
            sizes.append(len(piece))

        await front.post(path, body)  # fills the caches of the vocabulary and of pydantic
        front.engine.may_run.clear()
        front.engine.begun = 0
        with traced():
            posting = asyncio.create_task(front.post(path, body, write))
            await until(lambda: front.engine.begun)
            tracemalloc.reset_peak()  # preparing has a reservation of its own
            front.engine.may_run.set()
            most_reserved = 0
            while not posting.done():
                most_reserved = max(most_reserved, front.memory.held_bytes)
                await asyncio.sleep(0)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        assert posting.result()[0] == 200
        assert peak_bytes < min(most_reserved, 3 * MIB)
        assert max(sizes) < 200_000

    asyncio.run(run())


def test_a_reply_in_pieces_equals_its_stream(codec):
    async def run():
        front = Front(codec)
        body = SCORING | {"max_tokens": 40, "n": 2}
        whole = json.loads((await front.post(COMPLETIONS, body))[1])["choices"]
        frames = (await front.post(COMPLETIONS, body | {"stream": True}))[1].split(b"\n\n")[:-2]
        chunks = [json.loads(frame.removeprefix(b"data: "))["choices"][0] for frame in frames]
        for choice in whole:
            own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
            assert choice["text"] == "".join(chunk["text"] for chunk in own)
            assert choice["logprobs"]["token_logprobs"][:3] == [None, -1001 / 1024, -1002 / 1024]
            for name, values in choice["logprobs"].items():
                assert len(values) == 1040
                assert values == [value for chunk in own for value in chunk["logprobs"][name]]

    asyncio.run(run())


QUEUED = {
    "ordinary": (CHAT, {"messages": HELLO, "stream": True}),
    "token ids": (COMPLETIONS, {"prompt": [1000] * 20_000}),
    "choices": (COMPLETIONS, {"prompt": [1000] * 20_000, "n": 32, "max_tokens": 1}),
    "biases": (CHAT, {"messages": HELLO, "logit_bias": {str(token): 0.5 for token in range(2000)}}),
    "stops": (CHAT, {"messages": HELLO, "stop": [f"{index}😀" * 300 for index in range(64)]}),
    "messages": ("/v1/messages", {"messages": HELLO * 200, "max_tokens": 32_000, "stream": True}),
    "response": ("/v1/responses", {"input": "word " * 2000, "stream": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("path", "body"), QUEUED.values(), ids=QUEUED)
def test_a_queued_job_reserves_what_it_holds(codec, path, body):
    async def run():
        front, data, count = Front(codec), json.dumps(body).encode(), 4
        front.engine.most_tokens = 1
        await front.post(path, data)
        front.engine.may_run.clear()
        front.engine.begun, before_bytes = 0, front.memory.held_bytes
        with traced():
            posts = asyncio.gather(*(front.post(path, data) for _ in range(count)))
            await until(lambda: front.engine.begun == count * body.get("n", 1))
            gc.collect()
            held_bytes = tracemalloc.get_traced_memory()[0]
        assert held_bytes < front.memory.held_bytes - before_bytes < count * 2 * MIB
        front.engine.may_run.set()
        assert {status for status, _ in await posts} == {200}

    asyncio.run(run())


@pytest.mark.parametrize("count", [64, pytest.param(4000, marks=pytest.mark.slow)])
def test_ordinary_chats_reserve_little_and_are_not_cut_short(codec, count):
    async def run():
        front = Front(codec, 16 * MIB + count * (256 << 10))
        front.engine.may_run.clear()
        front.engine.most_tokens = 100
        posts = asyncio.gather(*(front.post(CHAT, {"messages": HELLO}) for _ in range(count)))
        await until(lambda: front.engine.begun == count)
        assert front.memory.held_bytes < count * (64 << 10)
        front.engine.may_run.set()
        assert {json.loads(body)["usage"]["completion_tokens"] for _, body in await posts} == {100}
        assert front.memory.held_bytes == 0

    asyncio.run(run())


def test_a_running_reply_grows_though_newcomers_have_filled_the_room(codec):
    async def run():
        front = Front(codec, 16 * MIB)
        front.engine.may_run.clear()
        front.engine.most_tokens = 2000
        posting = asyncio.create_task(front.post(CHAT, {"messages": HELLO}))
        await until(lambda: front.engine.begun)
        while front.memory.reserve("").try_hold("queue", 32 << 10):
            pass
        front.engine.may_run.set()
        assert json.loads((await posting)[1])["usage"]["completion_tokens"] == 2000

    asyncio.run(run())


@pytest.mark.parametrize(
    ("path", "body", "remedy"),
    [
        (CHAT, LARGE["logprobs"][1] | {"max_tokens": 100_000}, "lower n, the number of logprobs, max_tokens"),
        (COMPLETIONS, {"prompt": "a", "n": 256, "max_tokens": 100_000}, "lower n, max_tokens"),
        (COMPLETIONS, SCORING | {"n": 200, "stream": True}, "lower n, the number of logprobs or the length"),
        (EMBEDDINGS, {"input": [[5]] * 2048}, "fewer or shorter inputs"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_work(codec, path, body, remedy):
    async def run():
        front = Front(codec, 32 * MIB)
        status, reply = await front.post(path, body)
        assert (status, front.engine.begun, front.memory.held_bytes) == (413, 0, 0)
        assert remedy in json.loads(reply)["error"]["message"]
        assert (await front.post(CHAT, {"messages": HELLO, "max_tokens": 5}))[0] == 200

    asyncio.run(run())


def test_a_reply_that_outgrows_the_room_is_an_error_and_not_a_short_answer(codec):
    async def run():
        front = Front(codec, 4 * MIB)
        status, reply = await front.post(CHAT, {"messages": HELLO})
        assert status in (413, 503)
        assert "max_tokens" in json.loads(reply)["error"]["message"]

    asyncio.run(run())


def test_the_reservation_falls_as_choices_finish(codec):
    async def run():
        front, reserved = Front(codec), []

        async def write(piece):
            reserved.append(front.memory.held_bytes)

        body = {"prompt": [[1000 + index] * 200 for index in range(100)], "max_tokens": 2, "stream": True}
        await front.post(COMPLETIONS, body, write)
        assert reserved[-1] < max(reserved) / 4

    asyncio.run(run())


def test_a_bad_last_vector_is_an_error_before_any_is_sent(codec):
    async def run():
        front = Front(codec)
        front.engine.last_state = float("nan")
        status, reply = await front.post(EMBEDDINGS, {"input": [[5]] * 100 + [[1]]})
        assert (status, json.loads(reply)["error"]["code"]) == (500, "engine_failed")

    asyncio.run(run())


def test_others_are_served_while_a_large_reply_is_written(codec):
    async def run():
        front, written, turns = Front(codec), [], 0

        async def write(piece):
            written.append(turns)

        posting = asyncio.create_task(front.post(*LARGE["embeddings"], write))
        while not posting.done():
            turns += 1
            await asyncio.sleep(0)
        assert len(set(written)) == len(written) > 10

    asyncio.run(run())


def test_a_reply_is_encoded_only_as_far_as_its_client_reads(codec, monkeypatch):
    encoded, entry = [], chat.ParsedChat._entry
    monkeypatch.setattr(chat.ParsedChat, "_entry", lambda *given: encoded.append(0) or [entry(*given)] * 50)
    with serve(codec) as endpoint:
        endpoint.engine.script, memory = lambda request: [1000] * 200, endpoint.app.state.request_memory
        with endpoint.connect(CHAT, LARGE["logprobs"][1] | {"n": 8}) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            for _ in range(20):
                assert endpoint.http.get("/health").status_code == 200
            assert memory.held_bytes > 0
        wait_for(lambda: memory.held_bytes == 0)
    assert 0 < len(encoded) < 8 * 150 / 4
