"""Takes requests in. One with a grammar joins the engine once a thread has compiled that."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from mlxserve.core import wire
from mlxserve.core.elastic import ElasticEngine
from mlxserve.core.request import Failure
from mlxserve.core.scheduler import Event
from mlxserve.runtime.grammar import Grammars

# Several, so that a large grammar does not hold up a small one either.
_THREADS = 4


class Intake:
    def __init__(self, engine: ElasticEngine, grammars: Grammars) -> None:
        self._engine = engine
        self._grammars = grammars
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiling: dict[str, tuple[Future[str], dict[int, wire.Add]]] = {}
        """By grammar, with the requests that wait for it."""

    @property
    def busy(self) -> bool:
        return bool(self._compiling)

    def take(self, messages: list[object]) -> list[Event]:
        """Returns the failures of requests that the engine refused."""
        events = []
        for message in messages:
            if isinstance(message, wire.Cancel):
                self._cancel(message.request_id)
            elif isinstance(message, wire.Forget):
                self._engine.forget(message.keys)
            elif isinstance(message, wire.Add):
                if (grammar := message.request.grammar) is None:
                    events += self._add(message)
                    continue
                if grammar not in self._compiling:
                    self._compiling[grammar] = (self._threads.submit(self._grammars.compile, grammar), {})
                self._compiling[grammar][1][message.request_id] = message
        for grammar in [grammar for grammar, (future, _) in self._compiling.items() if future.done()]:
            future, waiting = self._compiling.pop(grammar)
            for add in waiting.values():
                events += self._add(replace(add, request=replace(add.request, grammar=future.result())))
        return events

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _cancel(self, request_id: int) -> None:
        self._engine.cancel(request_id)
        for grammar, (future, waiting) in list(self._compiling.items()):
            if waiting.pop(request_id, None) and not waiting and future.cancel():
                del self._compiling[grammar]

    def _add(self, message: wire.Add) -> list[Event]:
        try:
            self._engine.add(message.request_id, message.request, message.arrived_at, message.waited_seconds)
        except ValueError as error:
            return [(message.request_id, Failure(str(error)))]
        return []
