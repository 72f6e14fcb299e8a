"""Refuses a request for its host, origin or key, before any of its body is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.server.http.access import (
    SANDBOXED_ORIGIN,
    Access,
    ApiClient,
    admits_any_site,
    is_nameable,
    origin_regex,
)
from mlxserve.server.http.errors import ApiError, error_response
from mlxserve.server.monitoring.record import ID_HEADER, record_of

_QUOTED_HEADER_CHARS = 300


def guards(access: Access) -> list[Middleware]:
    """Return the middleware that checks headers, outermost first.

    The key is checked last, since a browser's preflight has none and its page should be able to read a 401.
    All go inside `RecordRequests`, which looks the key up. Without it, no key lets a request in.
    """
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_origin_regex=origin_regex(access.origins),
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After", ID_HEADER),
    )
    return [
        Middleware(_Guard, partial(_other_sites_page, access)),
        *([cors] if access.origins else []),
        Middleware(_Guard, _wrong_key),
    ]


class StripRootPath:
    """Middleware that serves every route under `--root-path` too, for a proxy that leaves that path on."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope.get("path", "")
        if path == self._root_path:  # the dashboard's links are relative
            app = RedirectResponse(f"{path}/")
        elif path.startswith(f"{self._root_path}/"):
            scope["path"] = path.removeprefix(self._root_path)
        await app(scope, receive, send)


class _Guard:
    """Middleware that answers with the error that `refusal` returns, if there is one."""

    def __init__(self, app: ASGIApp, refusal: Callable[[Request], ApiError | None]) -> None:
        self._app = app
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (error := self._refusal(Request(scope))):
            app = await error_response(Request(scope), error)
        await app(scope, receive, send)


def _other_sites_page(access: Access, request: Request) -> ApiError | None:
    # Only HTTP/1.0 may leave it out, and no browser does.
    host = request.headers.get("Host", "localhost")
    if not access.takes_host(host):
        message = f"The Host {host[:_QUOTED_HEADER_CHARS]!r} is not this machine. Use localhost."
        if flag := _flag_allowing(f"https://{host}"):
            message += f" Behind a proxy, start the server with {flag}."
        return ApiError(message, code="host_not_allowed", status=403)
    origin = request.headers.get("Origin")
    if origin is not None and not access.takes_origin(origin, host):
        message = f"Pages from {origin[:_QUOTED_HEADER_CHARS]!r} may not use this server."
        if origin == SANDBOXED_ORIGIN:
            message += (
                " A local file has that origin, but any site can take it too. Serve the page from localhost, "
                f"or start the server with a key and --allowed-origins '{origin}'."
            )
        elif flag := _flag_allowing(origin):
            message += f" Start it with {flag}."
        return ApiError(message, code="origin_not_allowed", status=403)
    return None


def require_trusted_page(request: Request) -> None:
    """Refuse a page that only a pattern for every site lets in, on a route that changes the server."""
    access: Access = request.app.state.access
    named = replace(access, origins=tuple(each for each in access.origins if not admits_any_site([each])))
    if error := _other_sites_page(named, request):
        raise error


def _flag_allowing(origin: str) -> str | None:
    is_quotable = len(origin) <= _QUOTED_HEADER_CHARS and is_nameable(origin)
    return f"--allowed-origins '{origin}'" if is_quotable else None


def is_let_in(access: Access, request: Request) -> bool:
    """Return whether the request has a valid key, or the server asks for none."""
    return not access.api_keys or client_of(access, request) is not None


def client_of(access: Access, request: Request) -> ApiClient | None:
    """Return the client of the request's first valid key, if it has one."""
    offered = (key.strip().encode() for key in _offered_keys(request) if key)
    return next(filter(None, map(access.client_with, offered)), None)


def _offered_keys(request: Request) -> list[str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Claude Code may send both, with a stand-in for one.
    return [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]


def _wrong_key(request: Request) -> ApiError | None:
    # The keys are looked up each time, since SIGHUP may change them.
    if record_of(request).client or not request.app.state.access.api_keys:
        return None
    path = request.scope["path"]
    if request.method in ("GET", "HEAD") and (path in ("/", "/health") or path.startswith("/dashboard/")):
        return None
    fault = "The API key is wrong." if any(_offered_keys(request)) else "This server needs an API key."
    message = f"{fault} Send one that it was started with, as Authorization: Bearer KEY or in x-api-key."
    return ApiError(message, code="invalid_api_key", status=401)
