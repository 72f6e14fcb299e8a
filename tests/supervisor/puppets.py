"""Engine processes whose every message the test writes."""

import asyncio

from mlxserve.core import wire
from mlxserve.core.request import Output
from mlxserve.core.status import EngineStats
from mlxserve.supervisor.exit_cause import ExitCause
from mlxserve.supervisor.watchdog import Activity

CRASH = ExitCause("it crashed")


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


class Puppet:
    last_output = ""

    def __init__(self, settings):
        self.settings, self.received, self.is_closed, self.was_closed_gently = settings, [], False, False
        self.requests = {}
        """Those that it has now, by id."""
        self._outbox = asyncio.Queue()
        self._decoder = wire.FrameReader()

    async def say(self, *messages):
        """A Death ends the process."""
        for message in messages:
            self._outbox.put_nowait(message)
            await settle()

    async def emit(self, token=7, finish_reason=None):
        """One step, with a token for every request."""
        events = [(each, Output(token, finish_reason)) for each in self.requests]
        if finish_reason:
            self.requests = {}
        await self.say(wire.Stepping(frozenset(dict(events))), wire.Report(events, EngineStats()))

    @property
    def prompts(self):
        return [request.prompt[0] for request in self.requests.values()]

    def send(self, message):
        if isinstance(message, wire.Ping):
            return
        (message,) = self._decoder.feed(wire.encode(message))
        self.received.append(message)
        if isinstance(message, wire.Add):
            self.requests[message.request_id] = message.request
        else:
            self.requests.pop(message.request_id, None)

    async def messages(self):
        while not isinstance(message := await self._outbox.get(), ExitCause):
            yield message
        self._crash = message

    async def explain_exit(self):
        return self._crash

    def observe(self):
        return Activity()

    async def close(self, gently):
        self.is_closed, self.was_closed_gently = True, gently
