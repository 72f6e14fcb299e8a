"""Serves the dashboard's files at GET / and /dashboard/{file}."""

from importlib import resources
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser itself refuses to read any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # A browser may look up a link's host before any click, and a model chooses the links in its reply.
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


def dashboard_routes() -> list[Route]:
    """Return a route for each file.

    The files are read now, so that the page still matches /status after an upgrade under a running server.
    """
    return [
        _route("/" if file.name == "index.html" else f"/dashboard/{file.name}", file.read_bytes(), media_type)
        for file in (resources.files(__package__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def send(request: Request) -> Response:
        # Ollama's apps look for these words here. Only a browser asks for HTML.
        if path == "/" and "text/html" not in request.headers.get("Accept", ""):
            return Response("Ollama is running", headers=_HEADERS, media_type="text/plain")
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, send)
