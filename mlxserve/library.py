"""The Python API: a server in processes of its own, and a client of it."""

import collections
import contextlib
import logging
import os
import subprocess
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, Self

import httpx
import psutil

from mlxserve.cli import child
from mlxserve.cli.chat.wire import WHOLE_ENDINGS, Chunk, EventReader, ModelList, explain_error
from mlxserve.cli.flags import as_words
from mlxserve.cli.keys import as_variables, keys_in_environment
from mlxserve.cli.lineup import read_lineup
from mlxserve.cli.setting_values import from_keywords
from mlxserve.core.errors import UserError

logger = logging.getLogger("mlxserve.server")

_LIMIT_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)

Messages = str | Sequence[Mapping[str, Any]]


class ServerError(Exception):
    """The server did not start, or refused, failed or cut an answer. The text names the cause."""

    partial_text: str = ""
    """The part of the answer that had come."""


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
        headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        self._client = httpx.Client(headers=headers, timeout=timeout, trust_env=False)
        announced: Future[str] = Future()
        threading.Thread(target=_follow_log, args=(process.stdout, announced), daemon=True).start()
        try:
            self.url = announced.result(timeout)
            with self._response("GET", "models") as response:
                self.models = tuple(card.id for card in ModelList.model_validate_json(response.read()).data)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise ServerError(f"The server did not start in {timeout:g} s. Raise `timeout`.") from None
            raise

    def generate(self, messages: Messages, **fields: Any) -> str:
        """The answer to one user's message, or to a list of messages. Keywords are a chat completion's.

        Raises ServerError if the answer is cut by anything but the `max_tokens` of this call.
        """
        return "".join(self.stream(messages, **fields))

    def stream(self, messages: Messages, **fields: Any) -> Iterator[str]:
        """The same, piece by piece. Closing the iterator stops the model."""
        if beyond := sorted(fields.keys() & {"n", "tools", "logprobs", "top_logprobs", "stream"}):
            raise ServerError(f"This gives only text. For {beyond[0]}, point an OpenAI client at `url`.")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return self._pieces({"model": self.models[0], "messages": turns} | fields | streaming)

    def close(self) -> None:
        self._client.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pieces(self, body: dict[str, Any]) -> Iterator[str]:
        pieces: list[str] = []
        finish_reason, answer_tokens = None, 0
        try:
            with self._response("POST", "chat/completions", body) as response:
                for chunk in _chunks(response):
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
    def _response(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        if self._client.is_closed:
            raise ServerError("This server is closed. Make a new Server.")
        try:
            with self._client.stream(method, f"{self.url}/{path}", json=body) as response:
                if not response.is_success:
                    raise ServerError(explain_error(response.read(), response.status_code))
                yield response
        except httpx.HTTPError as error:
            raise ServerError(f"The server does not answer ({error}). See the {logger.name} log.") from None


def _chunks(response: httpx.Response) -> Iterator[Chunk]:
    reader = EventReader()
    for received in response.iter_bytes():
        for data in reader.feed(received):
            if data != b"[DONE]":
                if (chunk := Chunk.model_validate_json(data)).error:
                    raise ServerError(explain_error(data, None))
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
    """The command's words, and the variables that carry what must not show among them."""
    try:
        given = from_keywords(keywords)
        lineup = read_lineup(models, given, Path(config) if config else None, defaults={"port": 0})
    except UserError as error:
        raise ServerError(str(error)) from None
    given["port"] = lineup.flags.port
    given.pop("api_key", None)
    words = as_words(given | {"config": config})
    return ["serve" if lineup.models else "run", *words, "--", *models], as_variables(lineup.flags.api_key)


def _follow_log(output: IO[str], announced: Future[str]) -> None:
    recent: collections.deque[str] = collections.deque(maxlen=child.LOG_LINES)
    with output:
        for line in output:
            recent.append(line.rstrip())
            logger.log(logging.WARNING if " warning: " in line[:20] else logging.INFO, "%s", recent[-1])
            if line.startswith("Endpoint ") and not announced.done():
                announced.set_result(line.split()[1])
    if not announced.done():
        announced.set_exception(ServerError(f"The server did not start: {child.failure(list(recent))}"))
