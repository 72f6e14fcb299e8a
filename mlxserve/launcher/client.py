"""Talks to any OpenAI-compatible endpoint, and explains its errors. The chat and the Python API share it."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError

from mlxserve.core.errors import UserError
from mlxserve.core.terminal import encodable
from mlxserve.launcher.settings.keys import API_KEY_VARIABLE, ClientKey
from mlxserve.server.http.access import is_this_machine

_MESSAGE_CHARACTERS = 500
WHOLE_ENDINGS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
"""The finish reasons with which servers mark an answer that the model itself ended."""

_CONNECT_SECONDS = 10
# A server may first have to read the headers of a large library.
_LISTING_SECONDS = 45
_ANY_JSON: TypeAdapter[Any] = TypeAdapter(Any)
# A long prompt on a slow machine is silent for many minutes before its first token.
_READ_SECONDS = 1800


class ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None
    # Other servers have fields of these names, with other contents.
    state: Any = None
    capabilities: Any = None

    @property
    def chats(self) -> bool:
        return not (isinstance(self.capabilities, list) and self.state) or "completion" in self.capabilities


class ModelList(BaseModel):
    data: list[ModelCard]


class Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(BaseModel):
    delta: Delta | None = None
    finish_reason: str | None = None


class StreamUsage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class StreamChunk(BaseModel):
    choices: list[Choice] | None = None
    usage: StreamUsage | None = None
    error: Any = None


def explain_error(body: bytes, status: int | None) -> str:
    """Return the endpoint's own message and a remedy. `status` is None for a failure within a stream."""
    message, code = _message_and_code(body)
    message = " ".join(message.split())[:_MESSAGE_CHARACTERS].rstrip(".") or "No reason given"
    return f"{message}. {_remedy(status, code)}".rstrip()


def _message_and_code(body: bytes) -> tuple[str, object]:
    try:
        error = json.loads(body)
    except ValueError:
        return body.decode(errors="replace"), None
    if isinstance(error, dict):
        error = error.get("error", error)
    if isinstance(error, dict):
        return str(error.get("message") or error.get("detail") or error), error.get("code")
    return str(error), None


def _remedy(status: int | None, code: object) -> str:
    if code == "context_length_exceeded":
        return "Send less text; in a chat, /save keeps the conversation and /clear makes room."
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return "Try again in a moment."
    if status == HTTPStatus.NOT_FOUND:
        return "Check --url and --model."
    if status is None or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "Try again, and if it recurs look at the server's log."
    return ""


@dataclass(frozen=True, slots=True)
class RemoteModel:
    name: str
    context_tokens: int | None


def api_root(typed: str) -> httpx2.URL:
    """Return the URL that ends in /v1, from an address with or without scheme, /v1 or a last slash."""
    text = typed.strip()
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    except (httpx2.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise UserError(f"{typed!r} is not an HTTP address. Give one like http://127.0.0.1:8000.")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return url.copy_with(path=f"{path}/v1", query=None, fragment=None)


class _KeyAuth(httpx2.Auth):
    """Sends a request again with the key, if it went without and the endpoint asks for one."""

    def __init__(self, key: ClientKey) -> None:
        self._key = key

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers.update(sent := self._key.headers())
        response = yield request
        is_asked = response.status_code == httpx2.codes.UNAUTHORIZED and not sent
        if is_asked and (headers := self._key.note_asked()):
            request.headers.update(headers)
            yield request


class Endpoint:
    """An asynchronous client of one endpoint. Every failure is a UserError that says what to do."""

    def __init__(self, typed_url: str, api_key: str | None) -> None:
        root = api_root(typed_url)
        self.url = str(root.copy_with(userinfo=b""))
        key = ClientKey(api_key, root.host)
        try:
            self._client = httpx2.AsyncClient(
                base_url=root,
                # A user and password in the URL take the place of a key.
                auth=None if root.userinfo else _KeyAuth(key),
                follow_redirects=False,
                timeout=httpx2.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS),
                # A kept connection would go stale while the user types.
                limits=httpx2.Limits(max_keepalive_connections=0),
                trust_env=not is_this_machine(root.host),
            )
        except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
            raise UserError(f"Cannot use the proxy or certificate variables: {error}. Unset them.") from None

    async def aclose(self) -> None:
        await self._client.aclose()

    async def call(self, path: str, body: object = None, seconds: float = _LISTING_SECONDS) -> Any:
        """Return the JSON of a route from the server's root, which is posted to if there is a body."""
        url, method = self.url.removesuffix("/v1") + path, "GET" if body is None else "POST"
        with self._explained():
            response = await self._client.request(method, url, json=body, timeout=seconds)
            await self._check(response)
            return _ANY_JSON.validate_json(response.content)

    async def models(self, seconds: float = _LISTING_SECONDS) -> list[ModelCard]:
        with self._explained():
            return ModelList.model_validate(await self.call("/v1/models", seconds=seconds)).data

    async def card(self, name: str) -> ModelCard:
        """Return the model of this name. One that is not listed may be another name that the server knows."""
        if listed := next((card for card in await self.models() if card.id == name), None):
            return listed
        with self._explained():
            return ModelCard.model_validate(
                await self.call(f"/v1/models/{quote(encodable(name), safe='/:@')}")
            )

    async def find_model(self, name: str | None) -> RemoteModel:
        """Without a name, take the first that chats, and one that is loaded if there is any."""
        cards = await self.models()
        if name is None:
            if not (chatting := [card for card in cards if card.chats]):
                raise UserError(
                    f"{self.url} lists no model to chat with. Load one there, or name one with --model."
                )
            name = min(chatting, key=lambda card: card.state in ("unloaded", "failed")).id
        # An unlisted name may be an alias, and a server with one model answers to any.
        matches = [card for card in cards if card.id == name or len(cards) == 1]
        return RemoteModel(name, matches[0].max_model_len if matches else None)

    async def stream(
        self, model: RemoteModel, fields: dict[str, Any], receive: Callable[[StreamChunk], None]
    ) -> None:
        """Hands over each chunk of one answer. Cancelling closes the connection, which stops the model."""
        body = {"model": model.name, "stream": True, "stream_options": {"include_usage": True}} | fields
        finished = False
        with self._explained():
            async with self._client.sse("chat/completions", method="POST", json=body) as events:
                await self._check(events.response)
                # Small servers leave this header out or get it wrong, and httpx2 would refuse their stream.
                events.response.headers["Content-Type"] = "text/event-stream"
                async for event in events:
                    if not (data := event.data.strip()):
                        continue
                    if data == "[DONE]":
                        break
                    chunk = StreamChunk.model_validate_json(data)
                    if chunk.error:
                        raise UserError(explain_error(data.encode(), None))
                    finished = finished or any(choice.finish_reason for choice in chunk.choices or ())
                    receive(chunk)
        if not finished:
            raise UserError(f"{self.url} ended the answer early. Look at the server's log, and try again.")

    async def _check(self, response: httpx2.Response) -> None:
        if not response.is_success:
            explanation = explain_error(await response.aread(), response.status_code)
            if response.status_code == httpx2.codes.UNAUTHORIZED:
                explanation += f" Give the endpoint's key with --api-key or {API_KEY_VARIABLE}."
            elif response.status_code == httpx2.codes.FORBIDDEN:
                explanation += " If the endpoint needs a key, give it with --api-key."
            elif response.has_redirect_location:
                explanation = f"it redirects to {response.headers['Location']}. Give that address as --url."
            raise UserError(f"{self.url} answered {response.status_code}: {explanation}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise UserError(
                f"Cannot reach {self.url} ({str(error) or 'timed out'}). "
                "Start a server with `mlxserve serve`, or check --url."
            ) from None
        except httpx2.TimeoutException:
            raise UserError(f"{self.url} does not answer. Look at the server's log.") from None
        except (httpx2.SSEError, ValidationError):
            raise UserError(f"{self.url} does not answer as an OpenAI endpoint does. Check --url.") from None
        except httpx2.HTTPError:
            raise UserError(f"The connection to {self.url} broke. Check that the server runs.") from None
