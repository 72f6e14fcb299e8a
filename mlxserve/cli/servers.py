"""Finds this user's running servers in the ledger, and asks them things over HTTP."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from mlxserve import system
from mlxserve.core.memory.ledger import Ledger, LedgerState
from mlxserve.launcher.client import Endpoint
from mlxserve.launcher.home import home_folder

_T = TypeVar("_T")


class OwnServer(NamedTuple):
    """Names a server that this user started on this machine."""

    pid: int
    url: str

    @property
    def port(self) -> int | None:
        return urlsplit(self.url).port


def read_ledger() -> LedgerState:
    return Ledger(home_folder(), system.is_stopped).read()


def own_servers() -> list[OwnServer]:
    """An entry counts only while its process holds its lock, so its pid cannot have passed to another."""
    fronts = (
        entry for entry in read_ledger().entries if not entry.is_engine and entry.name.startswith("http://")
    )
    return sorted(OwnServer(entry.pid, entry.name) for entry in fronts if system.is_own_process(entry.pid))


def ask(url: str, api_key: str | None, question: Callable[[Endpoint], Awaitable[_T]]) -> _T:
    async def run() -> _T:
        async with contextlib.aclosing(Endpoint(url, api_key)) as endpoint:
            return await question(endpoint)

    return asyncio.run(run())
