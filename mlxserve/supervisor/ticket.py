"""One open request, with all that it takes to carry it on in another engine."""

import asyncio
import time
from dataclasses import replace

from mlxserve.core.request import Output, Request


class Ticket:
    def __init__(self, request: Request | None, arrived_at: float) -> None:
        self.request = request
        """None for a caller that waits only for the model to load."""
        self.arrived_at = arrived_at
        self.queued_at = time.monotonic()
        self.generated: list[int] = []
        self.sent_as: int | None = None
        """Its id while an engine has it. Each sending gets a new one, so late outputs are not taken twice."""
        self.paused_at: float | None = None
        self.crashes = 0
        """How many deaths of the engine it may have caused."""
        self._inbox: asyncio.Queue[Output | Exception | None] = asyncio.Queue()

    @property
    def unread(self) -> int:
        return self._inbox.qsize()

    def remainder(self) -> Request:
        assert self.request is not None
        if not self.generated:
            return self.request
        # The prompt's logprobs came with the first output.
        return replace(self.request, generated=tuple(self.generated), prompt_logprobs=None)

    def put(self, item: Output | Exception | None) -> None:
        if isinstance(item, Output):
            self.generated.append(item.token)
        self._inbox.put_nowait(item)

    async def next(self) -> Output | None:
        item = await self._inbox.get()
        if isinstance(item, Exception):
            raise item
        return item
