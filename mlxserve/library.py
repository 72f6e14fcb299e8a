"""The Python API starts a server in processes of its own, and generates from it over HTTP."""

import collections
import contextlib
import difflib
import itertools
import logging
import os
import queue
import re
import ssl
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any, Self, cast

import httpx2
import psutil

from mlxserve.core.errors import UserError
from mlxserve.launcher import child
from mlxserve.launcher.client import WHOLE_ENDINGS, ModelList, StreamChunk, explain_error
from mlxserve.launcher.settings.flags import as_words
from mlxserve.launcher.settings.keys import as_variables, keys_in_environment
from mlxserve.launcher.settings.server_config import read_server_config
from mlxserve.launcher.settings.values import from_keywords
from mlxserve.server.http.errors import RETRY_AFTER_SECONDS
from mlxserve.server.openai.chat import ChatOptions

logger = logging.getLogger("mlxserve.server")

_LIMIT_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)
_FIELDS = {name.partition(".")[0] for name in (*ChatOptions.model_fields, *ChatOptions.known)} - {"messages"}
_BEYOND_TEXT = {"n", "tools", "logprobs", "top_logprobs", "stream"}
# macOS lets a program open 256 files.
_MAX_CONNECTIONS = 128
# More than the default batch, which so stays full, and few enough to leave connections for other calls.
_BATCH_THREADS = 96
_WARNING = re.compile(r"[\d :-]*warning: ")
_UNAVAILABLE_CODES = ("engine_unavailable", "out_of_memory", "too_many_open_files")

Messages = str | Sequence[Mapping[str, Any]]


class ServerError(Exception):
    """The server did not start, or refused, failed or cut an answer. The text names the cause."""

    partial_text: str = ""
    """The part of the answer that had come."""
    answers: Sequence[str | None] = ()
    """From `generate_batch`: every answer in order, with None for each that failed."""
    errors: Mapping[int, Exception] = MappingProxyType({})
    """From `generate_batch`: why each of those failed, by its index."""
    _is_unavailable = False
    """It was a 503, so the same request may succeed later."""


class Server:
    """Runs `mlxserve serve` until `close()`, the end of a `with`, or the end of this process.

    Keywords are its flags, as in `Server("qwen3:4b", quantize=4)`. `timeout` bounds the start, downloads
    included, and any silence within an answer.
    """

    url: str
    """The base URL for an OpenAI client, ending in /v1."""
    models: tuple[str, ...]

    def __init__(
        self,
        *models: str | os.PathLike[str],
        config: str | os.PathLike[str] | None = None,
        timeout: float = 3600,
        **flags: Any,
    ) -> None:
        words, environment = _launch([os.fspath(model) for model in models], config, flags)
        process = psutil.Popen(
            [*child.COMMAND, *words],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Ctrl-C in a notebook or a REPL is for the answer, not for the server.
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, child.stop, process)
        keys = keys_in_environment(environment)
        self._headers = {"Connection": "close"} | ({"Authorization": f"Bearer {keys[0]}"} if keys else {})
        self._timeout = timeout
        # Never used, but each client would otherwise load the system's certificates.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._connections = _ConnectionLimit()
        announced: Future[str] = Future()
        threading.Thread(target=_follow_log, args=(process.stdout, announced), daemon=True).start()
        try:
            self.url = announced.result(timeout)
            with self._response("GET", "/v1/models") as response:
                self.models = tuple(card.id for card in ModelList.model_validate_json(response.read()).data)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise ServerError(f"The server did not start in {timeout:g} s. Raise `timeout`.") from None
            raise

    def generate(self, messages: Messages, **fields: Any) -> str:
        """Return the answer to one user's message, or to a list of them. Keywords are a chat completion's.

        Raises ServerError if the answer is cut by anything but the `max_tokens` of this call.
        """
        return "".join(self.stream(messages, **fields))

    def generate_batch(self, conversations: Iterable[Messages], **fields: Any) -> list[str]:
        """Return the answers to a list of what `generate` takes, in order. It waits while the server is full.

        One failure stops no other item. The ServerError at the end, or a KeyboardInterrupt, has the finished
        answers in `answers`.
        """
        if isinstance(conversations, str | Mapping):
            raise ServerError("generate_batch takes a list of conversations. For one, call generate.")
        _check_fields(fields)
        batch = _Batch([self._body(each, fields) for each in conversations], self._pieces, self._is_healthy)
        return batch.run(self._timeout)

    def stream(self, messages: Messages, **fields: Any) -> Iterator[str]:
        """Yield the answer piece by piece. Closing the iterator stops the model."""
        _check_fields(fields)
        return self._pieces(self._body(messages, fields))

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _body(self, messages: Messages, fields: dict[str, Any]) -> dict[str, Any]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": self.models[0], "messages": turns} | fields | streaming

    def _is_healthy(self, model: str) -> bool:
        """Returns whether a 503 from this model means only that the server is full."""
        with self._response("GET", "/status") as response:
            response.read()
        listed = response.json()["models"]
        meant = [each for each in listed if each["name"] == model] or listed
        return all(each["state"] != "failed" and not each["problem"] for each in meant)

    def _pieces(self, body: dict[str, Any], stop: threading.Event | None = None) -> Iterator[str]:
        pieces: list[str] = []
        finish_reason, answer_tokens = None, 0
        try:
            with self._response("POST", "/v1/chat/completions", body) as response:
                for chunk in _chunks(response, stop):
                    answer_tokens = chunk.usage.completion_tokens if chunk.usage else answer_tokens
                    for choice in chunk.choices or ():
                        finish_reason = choice.finish_reason or finish_reason
                        if choice.delta and choice.delta.content:
                            pieces.append(choice.delta.content)
                            yield choice.delta.content
            _check_whole(finish_reason, answer_tokens, body)
        except ServerError as error:
            error.partial_text = "".join(pieces)
            raise

    @contextlib.contextmanager
    def _response(self, method: str, path: str, body: object = None) -> Iterator[httpx2.Response]:
        """Send a request on a client of its own.

        A shared pool closes, as idle, a connection that it has just given to another thread. That thread then
        uses a closed descriptor, or waits on one that now belongs to a third.
        """
        if not self._stop.alive:
            raise ServerError("This server is closed. Make a new Server.")
        try:
            with (
                self._connections.hold(self._timeout),
                httpx2.Client(timeout=self._timeout, verify=self._tls, trust_env=False) as client,
                client.stream(
                    method, self.url.removesuffix("/v1") + path, json=body, headers=self._headers
                ) as response,
            ):
                if not response.is_success:
                    refusal = ServerError(explain_error(response.read(), response.status_code))
                    refusal._is_unavailable = response.status_code == httpx2.codes.SERVICE_UNAVAILABLE
                    raise refusal
                yield response
        except httpx2.HTTPError as error:
            raise ServerError(f"The server does not answer ({error}). See the {logger.name} log.") from None


class _ConnectionLimit:
    """Bounds the open connections. A caller waits for its turn, unless that could never come."""

    def __init__(self) -> None:
        # Unlike a semaphore, this is safe when the garbage collector closes a stream and so frees its place.
        self._places: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            self._places.put(None)
        self._holders: dict[object, threading.Thread] = {}
        self._waiting: set[threading.Thread] = set()

    @contextlib.contextmanager
    def hold(self, timeout: float) -> Iterator[None]:
        place, thread = object(), threading.current_thread()
        self._waiting.add(thread)
        try:
            holders = self._holders.copy().values()
            if len(holders) == _MAX_CONNECTIONS and self._waiting.issuperset(holders):
                raise ServerError(
                    f"{_MAX_CONNECTIONS} streams are open, and each thread that holds one waits for more. "
                    "Finish or close some first, or use generate_batch."
                )
            self._places.get(timeout=timeout)
        except queue.Empty:
            raise ServerError(
                f"{_MAX_CONNECTIONS} other answers stayed open for {timeout:g} s. Close the streams "
                "that you no longer read, or raise `timeout`."
            ) from None
        finally:
            self._waiting.discard(thread)
        self._holders[place] = thread
        try:
            yield
        finally:
            del self._holders[place]
            self._places.put(None)


class _Batch:
    """One call of `generate_batch`: a fixed number of threads, each of which takes the next request."""

    def __init__(
        self,
        bodies: Sequence[dict[str, Any]],
        pieces: Callable[[dict[str, Any], threading.Event], Iterator[str]],
        is_healthy: Callable[[str], bool],
    ) -> None:
        self._unclaimed = collections.deque(enumerate(bodies))
        self._pieces = pieces
        self._is_healthy = is_healthy
        self._answers: list[str | None] = [None] * len(bodies)
        self._errors: dict[int, Exception] = {}
        self._stop = threading.Event()
        self._answered_at = time.monotonic()

    def run(self, timeout: float) -> list[str]:
        count = min(len(self._answers), _BATCH_THREADS)
        threads = [threading.Thread(target=self._work, args=(timeout,), daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt as interrupt:
            interrupt.answers = list(self._answers)  # type: ignore[attr-defined]
            raise
        finally:
            self._stop.set()
        if self._errors:
            first = min(self._errors)
            error = ServerError(
                f"{len(self._errors):,} of {len(self._answers):,} conversations failed, and this error's "
                f"`answers` holds the rest. The first, at index {first}: {self._errors[first]}"
            )
            error.answers, error.errors = self._answers, dict(sorted(self._errors.items()))
            raise error
        return cast(list[str], self._answers)

    def _work(self, timeout: float) -> None:
        while not self._stop.is_set():
            try:
                index, body = self._unclaimed.popleft()
            except IndexError:
                return
            try:
                self._answers[index] = self._answer(body, timeout)
                self._answered_at = time.monotonic()
            except Exception as error:
                self._errors[index] = error.with_traceback(None)

    def _answer(self, body: dict[str, Any], timeout: float) -> str:
        """Tries again while the server is full, until no item has been answered for `timeout`."""
        while True:
            try:
                return "".join(self._pieces(body, self._stop))
            except ServerError as error:
                may_retry = error._is_unavailable and time.monotonic() - self._answered_at < timeout
                if not (may_retry and self._is_healthy(body["model"])) or self._stop.wait(
                    RETRY_AFTER_SECONDS
                ):
                    raise


def _check_fields(fields: Mapping[str, Any]) -> None:
    """Refuse a misspelt field. The server passes over one, as it serves clients that it does not know."""
    if beyond := sorted(fields.keys() & _BEYOND_TEXT):
        raise ServerError(f"This gives only text. For {beyond[0]}, point an OpenAI client at `url`.")
    if unknown := sorted(fields.keys() - _FIELDS):
        close = difflib.get_close_matches(unknown[0], _FIELDS, n=1)
        advice = f"Did you mean {close[0]}?" if close else "Leave it out."
        raise ServerError(
            f"{unknown[0]} is not a keyword here: they are a chat completion's fields. {advice}"
        )


class _Stoppable(httpx2.SyncByteStream):
    """A response's bytes until `stop` is set. It also sees the comments that a waiting request gets."""

    def __init__(self, stream: httpx2.SyncByteStream, stop: threading.Event) -> None:
        self._stream, self._stop = stream, stop

    def __iter__(self) -> Iterator[bytes]:
        return itertools.takewhile(lambda _: not self._stop.is_set(), self._stream)

    def close(self) -> None:
        self._stream.close()


def _chunks(response: httpx2.Response, stop: threading.Event | None) -> Iterator[StreamChunk]:
    if stop:
        response.stream = _Stoppable(cast(httpx2.SyncByteStream, response.stream), stop)
    for event in httpx2.EventSource(response, max_event_size=None):
        if event.data not in ("", "[DONE]"):
            if (chunk := StreamChunk.model_validate_json(event.data)).error:
                failure = ServerError(explain_error(event.data.encode(), None))
                code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
                failure._is_unavailable = code in _UNAVAILABLE_CODES
                raise failure
            yield chunk


def _check_whole(finish_reason: str | None, answer_tokens: int, body: Mapping[str, Any]) -> None:
    if finish_reason is None:
        raise ServerError(f"The answer broke off before its end. See the {logger.name} log, and try again.")
    fields = {**(body.get("options") or {}), **body}
    limits = (limit for name in _LIMIT_FIELDS if isinstance(limit := fields.get(name), int | float))
    if finish_reason not in WHOLE_ENDINGS and not any(0 <= limit <= answer_tokens for limit in limits):
        raise ServerError(
            f"The answer was cut after {answer_tokens:,} tokens, by the end of the context or the server's "
            "own limit. Shorten the prompt, raise the server's max_model_len or limit, or pass a max_tokens "
            "that fits. The error's partial_text holds what had come."
        )


def _launch(
    models: list[str], config: str | os.PathLike[str] | None, keywords: dict[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """Return the command's words, and the variables that carry what must not show among them."""
    try:
        given = from_keywords(keywords)
        served = read_server_config(models, given, Path(config) if config else None, defaults={"port": 0})
    except UserError as error:
        raise ServerError(str(error)) from None
    given["port"] = served.flags.port
    given.pop("api_key", None)
    words = as_words(given | {"config": config})
    return [served.command, *words, "--", *models], as_variables(served.flags.api_key)


def _follow_log(output: IO[str], announced: Future[str]) -> None:
    recent: collections.deque[str] = collections.deque(maxlen=child.LOG_LINES)
    with output:
        for line in output:
            recent.append(line.rstrip())
            logger.log(logging.WARNING if _WARNING.match(line) else logging.INFO, "%s", recent[-1])
            if line.startswith("Endpoint ") and not announced.done():
                announced.set_result(line.split()[1])
    if not announced.done():
        announced.set_exception(ServerError(f"The server did not start: {child.failure(list(recent))}"))
