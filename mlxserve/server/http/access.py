"""Decides who may use the server. The command line imports this, so it needs only the standard library."""

import contextlib
import hashlib
import hmac
import ipaddress
import itertools
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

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

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::\d{1,5})?")
# How containers on a Mac reach its loopback. No web page can own a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def read_origins(values: Iterable[str]) -> tuple[str, ...]:
    """Return origins as browsers write them. A value may list several, with commas or in JSON."""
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
    """Return whether giving this text to `--allowed-origins` would let in that origin and no other."""
    return "*" not in origin and _ORIGIN.fullmatch(origin.lower()) is not None and bool(_normalised(origin))


def admits_any_site(origins: Iterable[str]) -> bool:
    return any(
        origin in (ANY_ORIGIN, SANDBOXED_ORIGIN) or re.fullmatch(r"https?://\*(:.*)?", origin)
        for origin in origins
    )


def origin_regex(origins: Iterable[str]) -> str:
    """Return a regular expression for the whole of an Origin header. With no origins it matches nothing."""
    # Safari writes an extension's id in capitals.
    return f"(?ai:{'|'.join(map(_origin_regex, origins)) or '(?!)'})"


def names_host(origins: Iterable[str], host: str) -> bool:
    """Return whether a web origin names this host. An app's origin or a bare star names no real one."""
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


def is_this_machine(host: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # the system also reads short forms, such as 127.1
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def checked_key(key: str, source: str = "The API key") -> str:
    """Return the key without white space around it, or raise a UserError that does not quote it."""
    if not (key := key.strip()):
        raise UserError(f"{source} is empty. Give a key, or leave it out.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{source} holds characters that no HTTP header can carry. Use printable ASCII.")
    return key


class NamedKey(str):
    """An API key that carries its client's name. It is a string, so it goes wherever a plain key does."""

    name: str

    def __new__(cls, key: str, name: str = "") -> Self:
        self = super().__new__(cls, key)
        self.name = name
        return self


def by_name(keys: Sequence[str]) -> dict[str, str]:
    """Return each key under its name. Plain keys are numbered, as a digest would let a key be guessed."""
    taken = {key.name for key in keys if isinstance(key, NamedKey)}
    free = (name for number in itertools.count(1) if (name := f"key-{number}") not in taken)
    return {key.name if isinstance(key, NamedKey) else next(free): str(key) for key in keys}


@dataclass(frozen=True)
class ApiClient:
    """Whoever holds one API key, or everyone on a server without keys."""

    name: str = ""
    cache_scope: str = field(default="", repr=False)
    """A digest of the key alone, so that neither a name nor a place in the list hands over a disk cache."""


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"mlxserve client\0" + key).hexdigest()


def _host_of(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match["v6"] or match["name"]) if match else None


@dataclass(frozen=True)
class Access:
    """The keys, hosts and origins that a server lets in."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Any of them lets a client in. With none, no key is asked for."""
    origins: tuple[str, ...] = ()
    """Of the pages that may call the server, beside its own."""
    loopback_name: str | None = "localhost"
    """--host, if that is on loopback. A server that listens wider cannot know its names."""
    root_path: str = ""
    """The path under which a proxy offers the server, with no slash at its end."""

    @cached_property
    def clients(self) -> tuple[ApiClient, ...]:
        """The client of each key."""
        return tuple(ApiClient(name, _digest(key.encode())) for name, key in by_name(self.api_keys).items())

    def client_with(self, offered: bytes) -> ApiClient | None:
        """Return the key's client. Digests are compared, so not even a key's length shows in the time."""
        theirs = _digest(offered)
        matches = [client for client in self.clients if hmac.compare_digest(client.cache_scope, theirs)]
        return matches[0] if matches else None

    def takes_host(self, authority: str) -> bool:
        """Return whether a Host header names this server.

        A page can point its own name at 127.0.0.1, and the browser then takes the server for that page's own.
        """
        if self.loopback_name is None:
            return True
        if (host := _host_of(authority)) is None:
            return False
        is_own = is_this_machine(host) or host in (self.loopback_name.lower(), *_CONTAINER_HOSTS)
        return is_own or names_host(self.origins, host)

    def takes_origin(self, origin: str, authority: str) -> bool:
        own = (f"http://{authority.lower()}", f"https://{authority.lower()}")
        return origin in own or re.fullmatch(origin_regex(self.origins), origin) is not None
