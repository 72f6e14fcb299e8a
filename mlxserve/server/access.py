"""Who may use the server. The command line imports this, so it needs only the standard library."""

import contextlib
import hashlib
import hmac
import ipaddress
import itertools
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from mlxserve.core.errors import UserError
from mlxserve.server.origins import names_host, origin_regex

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::\d{1,5})?")
# How containers on a Mac reach its loopback. No web page can own a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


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
    """No message quotes it."""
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
    """Returns each key under its name. Plain keys are numbered, as a digest would let a key be guessed."""
    taken = {key.name for key in keys if isinstance(key, NamedKey)}
    free = (name for number in itertools.count(1) if (name := f"key-{number}") not in taken)
    return {key.name if isinstance(key, NamedKey) else next(free): str(key) for key in keys}


@dataclass(frozen=True)
class Client:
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
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Any of them lets a client in. With none, no key is asked for."""
    origins: tuple[str, ...] = ()
    """Of the pages that may call the server, beside its own."""
    loopback_name: str | None = "localhost"
    """--host, if that is on loopback. A server that listens wider cannot know its names."""
    root_path: str = ""
    """The path under which a proxy offers the server, with no slash at its end."""

    @cached_property
    def clients(self) -> tuple[Client, ...]:
        """One for each key."""
        return tuple(Client(name, _digest(key.encode())) for name, key in by_name(self.api_keys).items())

    def client_with(self, offered: bytes) -> Client | None:
        """Returns the key's client. Digests are compared, so not even a key's length shows in the time."""
        theirs = _digest(offered)
        matches = [client for client in self.clients if hmac.compare_digest(client.cache_scope, theirs)]
        return matches[0] if matches else None

    def takes_host(self, authority: str) -> bool:
        """A page can point its own name at 127.0.0.1. The browser then takes the server for the page's."""
        if self.loopback_name is None:
            return True
        if (host := _host_of(authority)) is None:
            return False
        is_own = is_this_machine(host) or host in (self.loopback_name.lower(), *_CONTAINER_HOSTS)
        return is_own or names_host(self.origins, host)

    def takes_origin(self, origin: str, authority: str) -> bool:
        own = (f"http://{authority.lower()}", f"https://{authority.lower()}")
        return origin in own or re.fullmatch(origin_regex(self.origins), origin) is not None
