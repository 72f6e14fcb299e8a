"""The web origins of `--allowed-origins`, and which requests they stand for."""

import re
from collections.abc import Iterable

from mlxserve.core.errors import UserError

ANY_ORIGIN = "*"
SANDBOXED_ORIGIN = "null"
"""A local file's origin in a browser, which any site can also give to a frame of its own."""
_NAME = r"[a-z0-9._~%+-]+"
_HOST = rf"(?:\[[0-9a-f:.]+\]|{_NAME})"
_ANY_PORT = r"(?::[0-9]{1,5})?"
# A star stands for a whole host, its first labels or the port. `http://local*` would let in localevil.net.
_ORIGIN = re.compile(
    rf"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>\*|\*\.{_NAME}|{_HOST}|)(?P<port>:[0-9]{{1,5}}|:\*)?"
)
_WEB_PORTS = {"http": ":80", "https": ":443"}


def read_origins(values: Iterable[str]) -> tuple[str, ...]:
    """Returns them as browsers write them. A value may list several, with commas or, as for vLLM, in JSON."""
    origins = []
    for value in values:
        for typed in re.findall(r"""[^\s,"']+""", re.sub(r"^\s*\[|(?<=[\s\"'*\[])\]\s*$", "", value)):
            if (origin := _normalised(typed)) is None:
                raise UserError(
                    f"--allowed-origins: {typed!r} is not an origin. Write a scheme, a host and any port, "
                    "as in http://localhost:3000. A * may stand for the port, the host or the start of a "
                    "name: http://localhost:*, moz-extension://*, https://*.example.net."
                )
            origins.append(origin)
    return tuple(origins)


def is_nameable(origin: str) -> bool:
    """Returns whether giving this text to `--allowed-origins` would let in that origin and no other."""
    return "*" not in origin and _ORIGIN.fullmatch(origin.lower()) is not None and bool(_normalised(origin))


def admits_any_site(origins: Iterable[str]) -> bool:
    return any(
        origin in (ANY_ORIGIN, SANDBOXED_ORIGIN) or re.fullmatch(r"https?://\*(:.*)?", origin)
        for origin in origins
    )


def origin_regex(origins: Iterable[str]) -> str:
    """Returns a regular expression for the whole of an Origin header. With no origins it matches nothing."""
    # Safari writes an extension's id in capitals.
    return f"(?ai:{'|'.join(map(_origin_regex, origins)) or '(?!)'})"


def names_host(origins: Iterable[str], host: str) -> bool:
    """Returns whether a web origin names this host. An app's origin or a bare star names no real one."""
    parts = (match for origin in origins if (match := _ORIGIN.fullmatch(origin)))
    named = (match["host"] for match in parts if match["scheme"] in _WEB_PORTS and match["host"] != "*")
    return any(re.fullmatch(_host_regex(each.strip("[]")), host) for each in named)


def _normalised(typed: str) -> str | None:
    origin = typed.lower()
    if origin in (ANY_ORIGIN, SANDBOXED_ORIGIN):
        return origin
    match = _ORIGIN.fullmatch(origin) or _ORIGIN.fullmatch(origin.removesuffix("/"))
    if match is None or (not match["host"] and (match["port"] or match["scheme"] in _WEB_PORTS)):
        return None
    # After a star, no port means any port.
    return match[0] if match["host"] == "*" else match[0].removesuffix(_WEB_PORTS.get(match["scheme"], ""))


def _origin_regex(origin: str) -> str:
    if (match := _ORIGIN.fullmatch(origin)) is None:
        return ".*" if origin == ANY_ORIGIN else re.escape(origin)
    scheme, host, port = match.groups("")
    default_port = _WEB_PORTS.get(scheme, "")
    if port == ":*" or (host == "*" and not port):
        port = _ANY_PORT
    elif port in ("", default_port):
        port = f"(?:{default_port})?"
    return f"{re.escape(scheme)}://{_host_regex(host)}{port}"


def _host_regex(host: str) -> str:
    if host == "*":
        return f"{_HOST}?"
    return _NAME + re.escape(host[1:]) if host.startswith("*.") else re.escape(host)
