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
from mlxserve.cli.chat.endpoint import API_KEY_VARIABLE
from mlxserve.cli.chat.wire import Chunk, ModelList, explain_error
from mlxserve.cli.flags import as_words
from mlxserve.cli.lineup import read_lineup
from mlxserve.cli.setting_values import from_keywords
from mlxserve.core.errors import UserError

logger = logging.getLogger("mlxserve.server")

Messages = str | Sequence[Mapping[str, Any]]


class ServerError(Exception):
    """The server did not start, or refused or failed a request. The text names the cause."""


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
        key = environment.get(API_KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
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
        """The answer to one user's message, or to a list of messages. Keywords are a chat completion's."""
        return "".join(self.stream(messages, **fields))

    def stream(self, messages: Messages, **fields: Any) -> Iterator[str]:
        """The same, piece by piece. Closing the iterator stops the model."""
        if beyond := sorted(fields.keys() & {"n", "tools", "logprobs", "top_logprobs", "stream"}):
            raise ServerError(f"This gives only text. For {beyond[0]}, point an OpenAI client at `url`.")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return self._pieces({"model": self.models[0], "messages": turns, "stream": True} | fields)

    def close(self) -> None:
        self._client.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pieces(self, body: dict[str, Any]) -> Iterator[str]:
        with self._response("POST", "chat/completions", body) as response:
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                data = line.removeprefix("data: ").encode()
                chunk = Chunk.model_validate_json(data)
                if chunk.error:
                    raise ServerError(explain_error(data, None))
                for choice in chunk.choices or ():
                    if choice.delta and choice.delta.content:
                        yield choice.delta.content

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
    key = lineup.flags.api_key
    return ["serve" if lineup.models else "run", *words, "--", *models], {
        API_KEY_VARIABLE: key
    } if key else {}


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
