"""Keeps each model's codec in memory while it is needed, and only for the files that it was read from."""

import asyncio
import contextlib
import gc
from collections.abc import Callable

from mlxserve import system
from mlxserve.core.errors import EngineUnavailableError, UserError
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.memory.ledger import LedgerState
from mlxserve.server.http.errors import ApiError
from mlxserve.server.memory import RequestMemory, Reservation
from mlxserve.server.model import ModelVersion, ServedModel

IDLE_SECONDS = 10.0
"""How long a codec outlasts its last request if its model did not load, as for /tokenize."""
_SWEEP_SECONDS = 0.5
_POLL_SECONDS = 0.05
_AT_ONCE = 0.0
# Of the peak of reading a codec. The budget measures whatever stays beyond it.
_RESIDENT_SHARE = 1 / 3


class Tokenizers:
    """Reads codecs within the budget, one at a time, and drops those of unloaded and replaced models."""

    def __init__(self, memory: RequestMemory, snapshot: Callable[[], LedgerState]) -> None:
        self._memory = memory
        self._snapshot = snapshot
        self._held: dict[ModelVersion, ServedModel] = {}
        self._reading: dict[ServedModel, asyncio.Task[None]] = {}
        self._waiting: list[ServedModel] = []
        """A model for each request that waits for its codec."""
        self._timeouts: dict[ServedModel, asyncio.Timeout] = {}
        """Of the reads that still wait for their turn or for memory."""
        self._turn = asyncio.Lock()
        self._next_sweep: asyncio.TimerHandle | None = None
        memory.when_short(self._give_way)

    @property
    def spare_bytes(self) -> int:
        """How much the models that wait to load may hold. Half the RAM stands for an unknown limit."""
        return headroom_bytes(self._snapshot().limit_bytes or system.total_memory_bytes() // 2)

    async def use(self, model: ServedModel, reservation: Reservation) -> ModelVersion:
        """Return the model's present version, whose codec stays until the reservation is released."""
        engine = model.engine
        if engine.state != "ready":
            await engine.check_files()
        self._waiting.append(model)
        try:
            while model.version is None or model.version.files != engine.files:
                if model not in self._reading:
                    self._reading[model] = asyncio.create_task(self._read_in_turn(model))
                    # If every request has left, nobody else takes its error.
                    self._reading[model].add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.shield(self._reading[model])
        finally:
            self._waiting.remove(model)
            timeout = self._timeouts.get(model)
            if timeout and not timeout.expired() and model not in self._waiting:
                timeout.reschedule(_AT_ONCE)  # its last request has left, and other models wait behind it
        version, loop = model.version, asyncio.get_running_loop()

        def release() -> None:
            version.users -= 1
            version.kept_until = 0 if engine.state == "ready" else loop.time() + IDLE_SECONDS
            self.sweep_later()

        version.users += 1
        reservation.on_release(release)
        return version

    async def read(
        self, model: ServedModel, size_bytes: int = 0, reservation: Reservation | None = None
    ) -> None:
        """Read the codec of the model's present files. Raises UserError if they are faulty or change."""
        files = model.engine.files
        try:
            codec = await asyncio.to_thread(model.make_codec)
        finally:
            await asyncio.to_thread(system.release_freed_memory)
            await model.engine.check_files()
        if model.engine.files != files:
            raise UserError("Its files changed while they were read. Try again once they are in place.")
        reservation = reservation or self._memory.reserve()
        # A pinned model's codec is part of the front's size at rest.
        reservation.try_hold("tokenizer", int(_RESIDENT_SHARE * size_bytes) if model.engine.on_demand else 0)
        model.version, model.defaults = (
            ModelVersion(model, files, codec, size_bytes, reservation),
            codec.defaults,
        )
        model.version.kept_until = asyncio.get_running_loop().time() + IDLE_SECONDS
        self._held[model.version] = model
        self.sweep_later()

    async def make_room(self) -> bool:
        """Unload the idle on-demand models and drop their codecs. Return whether there were any.

        The ledger unloads a model for another's need by itself, but does not know that its codec goes too.
        """
        unloaded = [
            await model.engine.unload_if_idle()
            for version, model in [*self._held.items()]
            if not version.users
        ]
        return self._drop_unused(is_short=True) or any(unloaded)

    async def _read_in_turn(self, model: ServedModel) -> None:
        reservation, is_read = self._memory.reserve(), False
        try:
            async with contextlib.AsyncExitStack() as turn:
                async with asyncio.timeout(model.engine.queue_seconds) as timeout:
                    self._timeouts[model] = timeout
                    try:
                        if model.engine.on_demand:
                            await turn.enter_async_context(self._turn)
                        size_bytes = await self._book(model, reservation)
                    finally:
                        del self._timeouts[model]
                await self.read(model, size_bytes, reservation)
                is_read = True
        except TimeoutError:
            if timeout.when() != _AT_ONCE:
                raise EngineUnavailableError(
                    f"{model.name} could not be loaded: other models held its memory for all of "
                    f"--queue-timeout. {self._memory.room.holdings()}"
                ) from None
        except UserError as error:
            raise EngineUnavailableError(f"{model.name} could not be loaded. {error}") from None
        finally:
            if not is_read:
                reservation.release()
            del self._reading[model]

    async def _book(self, model: ServedModel, reservation: Reservation) -> int:
        """Wait for the memory that reading the codec takes, and return its size."""
        await model.engine.check_files()
        size_bytes = await asyncio.to_thread(model.codec_bytes)
        while not self._may_wait_to_load(model, size_bytes):
            await asyncio.sleep(_POLL_SECONDS)
        while True:
            self._drop_unused()
            try:
                await reservation.hold("tokenizer", size_bytes, load_seconds=model.engine.queue_seconds)
                return size_bytes
            except ApiError as error:
                has_rivals = any(each is not model and each.engine.on_demand for each in self._held.values())
                if not (await self.make_room() or has_rivals):
                    raise UserError(f"Its tokenizer does not fit. {error}") from None
            await asyncio.sleep(_SWEEP_SECONDS)

    def _may_wait_to_load(self, model: ServedModel, size_bytes: int) -> bool:
        """Codecs of models that wait to load must not take the memory that the first of them needs."""
        waiting_bytes = sum(
            version.size_bytes
            for version, other in self._held.items()
            if other is not model
            and other.engine.state != "ready"
            and (version.users or other in self._waiting)
        )
        return (
            not (waiting_bytes and model.engine.on_demand) or waiting_bytes + size_bytes <= self.spare_bytes
        )

    def _give_way(self) -> None:
        self._drop_unused(is_short=True)
        for version in self._held:
            version.clear_caches()

    def sweep_later(self) -> None:
        def sweep() -> None:
            self._next_sweep = None
            self._drop_unused()
            if any(model.engine.on_demand for model in self._held.values()):
                self.sweep_later()

        self._next_sweep = self._next_sweep or asyncio.get_running_loop().call_later(_SWEEP_SECONDS, sweep)

    def _drop_unused(self, is_short: bool = False) -> bool:
        now, has_dropped = asyncio.get_running_loop().time(), False
        for version, model in list(self._held.items()):
            engine = model.engine
            is_replaced = version.files != engine.files or (model.is_retired and not model.open_requests)
            is_unloaded = engine.state in ("unloaded", "failed") and engine.on_demand
            is_wanted = model in self._waiting or not (
                is_unloaded and (is_short or now >= version.kept_until)
            )
            if version.users or (is_wanted and not is_replaced):
                continue
            del self._held[version]
            version.drop()
            if model.version is version:
                model.version = None
            has_dropped = True
        if has_dropped:
            gc.collect()  # a codec's parts refer to each other
            system.release_freed_memory()
        return has_dropped
