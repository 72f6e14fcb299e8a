"""Who may use the server. The command line imports this, so it needs only the standard library."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from mlxserve.core.errors import UserError

ANY_ORIGIN = "*"
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::\d{1,5})?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_AUTHORITY.pattern}")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# How containers on a Mac reach its loopback. No web page can own a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def checked_key(key: str, source: str = "The API key") -> str:
    """No message quotes it."""
    if not (key := key.strip()):
        raise UserError(f"{source} is empty. Give a key, or leave it out.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{source} holds characters that no HTTP header can carry. Use printable ASCII.")
    return key


def read_origins(values: Iterable[str]) -> tuple[str, ...]:
    """As browsers write them. A value may list several, with commas or, as for vLLM, in JSON."""
    origins = []
    for value in values:
        for typed in re.findall(r"""[^\s,"']+""", re.sub(r"^\s*\[|(?<=[\s\"'*\[])\]\s*$", "", value)):
            origin = typed.lower().removesuffix("/")
            if origin not in (ANY_ORIGIN, "null") and not _ORIGIN.fullmatch(origin):
                raise UserError(
                    f"--allowed-origins: {typed!r} is not an origin. Write a scheme, a host and any port, "
                    "as in http://localhost:3000, or * for every page."
                )
            origins.append(origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], "")))
    return tuple(origins)


def _host_of(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match["v6"] or match["name"]) if match else None


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    """Of the pages that may call the server, beside its own."""
    loopback_name: str | None = "localhost"
    """--host, if that is on loopback. A server that listens wider cannot know its names."""

    def takes_key(self, offered: bytes) -> bool:
        """Digests are compared, so that not even the key's length shows in the time."""
        ours, theirs = (hashlib.sha256(key).digest() for key in ((self.api_key or "").encode(), offered))
        return hmac.compare_digest(ours, theirs)

    def takes_host(self, authority: str) -> bool:
        """A page can point its own name at 127.0.0.1. The browser then takes the server for the page's."""
        if self.loopback_name is None:
            return True
        if (host := _host_of(authority)) is None:
            return False
        trusted = (_host_of(origin.partition("://")[2]) for origin in self.origins)
        return is_this_machine(host) or host in (self.loopback_name.lower(), *_CONTAINER_HOSTS, *trusted)

    def takes_origin(self, origin: str, authority: str) -> bool:
        own = (f"http://{authority.lower()}", f"https://{authority.lower()}")
        return ANY_ORIGIN in self.origins or origin in self.origins or origin in own
