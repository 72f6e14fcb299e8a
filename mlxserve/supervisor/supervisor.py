"""Keeps one model's engine running, for good or while it is wanted, and streams each request's outputs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field, replace

from mlxserve.checkpoint.stamp import Stamp, total_bytes
from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, GaveUpError, UserError
from mlxserve.core.kv_cache.disk.files import cache_folder
from mlxserve.core.kv_cache.disk.space import remove_everywhere
from mlxserve.core.memory.tenant import SHARE_GRANTED, WAITING_FOR_MEMORY
from mlxserve.core.ranks import CONNECTING
from mlxserve.core.request import Output, Request
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.core.units import format_size
from mlxserve.power import StayAwake
from mlxserve.supervisor.client import REPLACED, State
from mlxserve.supervisor.exit_cause import ExitCause
from mlxserve.supervisor.oom_backoff import shorter_steps, smaller_budget
from mlxserve.supervisor.process import EngineProcess
from mlxserve.supervisor.request_state import OnPrefill
from mlxserve.supervisor.request_tracker import RequestTracker
from mlxserve.supervisor.timeouts import Timeouts
from mlxserve.supervisor.watchdog import CHECK_EVERY_SECONDS, Watchdog

logger = logging.getLogger(__name__)

_STOPPING = "The server is shutting down."
_DRAIN_CHECK_SECONDS = 0.05
_SPAWN_RETRY_SECONDS = 0.5
# A load that has waited this long for memory waits for a reply, since idle models unload sooner.
_STEP_ASIDE_SECONDS = 3
# Each failed start may use up one of the few protection domains of an RDMA device, until a reboot.
_MAX_JACCL_FAILURES = 3


async def _no_room() -> bool:
    return False


@dataclass
class Neighbours:
    """What the supervisors of one server share."""

    starts: asyncio.Semaphore = field(default_factory=asyncio.Semaphore)
    """Held for an on-demand engine from its start until it has a share. The headroom pays for it so long."""
    make_room: Callable[[], Awaitable[bool]] = _no_room
    """Frees what idle models hold, and returns whether there was anything."""
    queued: "set[Supervisor]" = field(default_factory=set)
    """Those that wait for `starts`."""


def _now() -> float:
    """Return the event loop's time, which in the server leaves out the time for which it was suspended."""
    return asyncio.get_running_loop().time()


class Supervisor:
    """Starts, watches and restarts one model's engine process. It is the server's EngineClient."""

    def __init__(
        self,
        settings: EngineSettings,
        timeouts: Timeouts | None = None,
        prefix: str = "",
        files: Stamp = (),
        stamp: Callable[[Stamp], Stamp] | None = None,
        joins_late: bool = False,
    ) -> None:
        """`prefix` tells its log lines from other models'.

        `stamp` looks at the model's `files` again. Without it they are taken never to change. A pinned model
        that `joins_late` is new to a running server: its requests wait for it, and its failure ends nothing.
        """
        self.info: EngineInfo | None = None
        self.on_demand = settings.sharing.unloadable
        self.queue_seconds = settings.sharing.queue_seconds
        self.files, self._stamp, self._looking = files, stamp, asyncio.Lock()
        self._state: State = "unloaded" if self.on_demand else "loading"
        self._state_since, self._loading_seconds = time.monotonic(), 0.0
        self._has_loaded = self._has_process = self._must_end = False
        self._lacks_share = self._has_waited = False
        """Whether an on-demand engine has yet to get its share of memory, and has begun to wait for it."""
        self._waiting_since = math.inf
        """When the starting engine began to wait for memory."""
        self._passed_by: set[Supervisor] = set()
        """The smaller models that the present load has let go first."""
        self._neighbours = Neighbours()
        self.prefix = prefix
        self._settings = settings
        self._timeouts = timeouts or Timeouts()
        self._stats = EngineStats()
        self._requests = RequestTracker()
        self._watchdog = Watchdog(self._timeouts)
        self._is_stopping = False
        self._joins_late = joins_late
        self._outage = None if self.on_demand or joins_late else "The model is still loading."
        self._idle_seconds = self._timeouts.idle_seconds
        self._was_unloaded = self._is_unloading = False
        self._holds_until = 0.0
        """Until then, requests wait for an outage to end."""
        self._last_exit: ExitCause | None = None
        self._restarts = 0
        self._failed_connections = 0
        """The starts in a row that ended while the ranks were connecting, and one that is doing so now."""
        self._awake = StayAwake()
        self._delay_seconds = self._load_seconds = self._ready_at = 0.0

    @property
    def state(self) -> State:
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._loading_seconds = self.loading_seconds
        self._state, self._state_since = state, time.monotonic()

    @property
    def loading_seconds(self) -> float:
        return self._loading_seconds + (time.monotonic() - self._state_since) * (self._state == "loading")

    @property
    def stats(self) -> EngineStats:
        stats = self._stats if self.state == "ready" else EngineStats()
        held_back = len(self._requests) - self._requests.sent
        return replace(stats, waiting=stats.waiting + held_back, restarts_total=self._restarts)

    @property
    def unloads_in_seconds(self) -> float:
        return max(self._idle_seconds - self._requests.idle_seconds, 0)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def keep_for(self, seconds: float) -> None:
        if self.on_demand and self.state == "ready" and not self._is_unloading:
            self._idle_seconds = seconds

    def set_pinned_siblings(self, siblings: tuple[EngineSettings, ...]) -> None:
        """The next engine is sized beside these."""
        self._settings = replace(self._settings, pinned_siblings=siblings)

    async def run(
        self,
        on_progress: Callable[[wire.Progress], None],
        on_ready: Callable[[], None],
        neighbours: Neighbours | None = None,
    ) -> None:
        """Run engines until cancelled.

        Raises UserError if a pinned model's first load fails, or JACCL keeps failing.
        """
        self._neighbours = neighbours or self._neighbours
        try:
            while True:
                if self.on_demand or self._was_unloaded:
                    self._awake.release()
                    await self._requests.wait()
                    self._was_unloaded = False
                try:
                    with self._awake:
                        crash = await self._run_engine(on_progress, on_ready)
                    must_back_off = crash is not None
                except UserError as error:
                    if not (self.on_demand or self._has_loaded or self._joins_late):
                        raise UserError(f"{self.prefix}{error}") from None
                    if self._lacks_share and self._has_waited and await self._neighbours.make_room():
                        continue
                    self._note_failed_load(str(error))
                    must_back_off = not self.on_demand
                self._stop_if_jaccl_keeps_failing()
                if must_back_off:
                    await self._back_off()
        finally:
            self._awake.release()
            self._is_stopping = True
            self._requests.fail_all(_STOPPING)

    async def drain(self) -> None:
        """Take no more requests, and return when the open ones have ended."""
        self._is_stopping = True
        while self._requests:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    async def check_files(self) -> None:
        if self._stamp is None:
            return
        async with self._looking:
            if (files := await asyncio.to_thread(self._stamp, self.files)) == self.files:
                return
            if self.files:
                self._log(logging.INFO, "The model's files have changed, and are read anew.")
            self.files, self.info, self._must_end = files, None, True
            self._requests.fail_all(REPLACED)
            if self.state == "ready":
                self.state = "unloaded" if self.on_demand else "loading"
                if not self.on_demand:
                    self._note_outage("The model's files were replaced, and it is loading them.")

    async def unload_if_idle(self) -> bool:
        if not self.on_demand or self.state != "ready" or self._requests:
            return False
        await self._end_engine("to make room for another model")
        return True

    async def unload(self) -> None:
        if self._requests or self.state == "loading":
            self._idle_seconds, self._is_unloading = 0, True
        elif self.state == "ready":
            await self._end_engine("on request")

    async def _end_engine(self, reason: str) -> None:
        self._must_end = True
        self._requests.detach()
        self._note_unloaded(reason)
        while self._has_process and self._must_end:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    async def load(self, arrived_at: float) -> None:
        if self.state != "ready":
            await self.check_files()
        self._refuse_if_out()
        while self.state != "ready":
            await self._wait_for_engine(arrived_at)
        self._requests.note_activity()

    async def _wait_for_engine(self, arrived_at: float) -> None:
        with self._requests.open(None, arrived_at) as state:
            await state.next()

    def problem(self) -> str | None:
        if self._is_stopping:
            return _STOPPING
        if self.state == "ready" and self._watchdog.is_unhealthy:
            return f"The engine has completed no step for {self._watchdog.seconds:.0f} s."
        return self._outage

    def admit(self, sequences: int, client: str = "") -> None:
        self._refuse_if_out()
        self._requests.check_room(client, sequences, self._timeouts.max_open_sequences)

    def _refuse_if_out(self) -> None:
        if self._is_stopping or self._is_out:
            raise EngineUnavailableError(self.problem())

    async def describe(self, arrived_at: float) -> EngineInfo:
        self._refuse_if_out()
        while self.info is None:
            await self._wait_for_engine(arrived_at)
        return self.info

    async def generate(
        self, request: Request, arrived_at: float, on_prefill: OnPrefill = lambda tokens: None
    ) -> AsyncGenerator[Output, None]:
        self.admit(1, request.origin.client)
        self._awake.hold()
        with self._requests.open(request, arrived_at) as state:
            state.on_prefill = on_prefill
            while output := await self._requests.next(state):
                if output.finish_reason:
                    self._delay_seconds = 0
                yield output
                if output.finish_reason:
                    return

    async def forget(self, keys: frozenset[bytes]) -> None:
        self._requests.forget(keys)
        if home := self._settings.sharing.home:
            await asyncio.to_thread(remove_everywhere, cache_folder(home), keys)

    @property
    def _is_out(self) -> bool:
        return self._outage is not None and _now() >= self._holds_until

    async def _run_engine(
        self, on_progress: Callable[[wire.Progress], None], on_ready: Callable[[], None]
    ) -> ExitCause | None:
        """Run one process from its start to its end, and return any crash.

        Raises UserError if it cannot load.
        """
        # What looked like a stall may have been a slow step, so the next engine gets longer.
        had_stalled = self._last_exit and self._last_exit.is_stall
        self._watchdog = Watchdog(self._timeouts, self._watchdog.seconds if had_stalled else 0)
        self.state, self._stats = "loading", EngineStats()
        with contextlib.ExitStack() as start:
            if self.on_demand:
                await self._wait_to_start()
                start.callback(self._neighbours.starts.release)
            await self.check_files()
            if self.on_demand and not self._requests:
                self.state, self._outage = "unloaded", None
                return None
            self._must_end = False
            process = await self._spawn()
            self._has_process, self._lacks_share = True, self.on_demand

            def on_share() -> None:
                self._lacks_share = False
                self._passed_by.clear()
                start.close()

            reader = asyncio.create_task(self._read(process, on_progress, on_ready, on_share))
            try:
                if crash := await self._watch(process, reader):
                    self._handle_crash(crash, process.last_output)
                return crash
            except asyncio.CancelledError:
                self._is_stopping = True
                self._requests.fail_all(_STOPPING)
                raise
            finally:
                reader.cancel()
                self._requests.detach()
                await process.close(gently=self.state in ("ready", "unloaded") and not self._lacks_share)
                self._has_process = False
                if self._must_end and self.on_demand:
                    self.state = "unloaded"

    async def _wait_to_start(self) -> None:
        self._lacks_share = self._has_waited = False
        self._waiting_since = math.inf
        self._neighbours.queued.add(self)
        try:
            async with asyncio.timeout(self.queue_seconds):
                await self._neighbours.starts.acquire()
        except TimeoutError:
            raise UserError(
                "The models before it were still waiting for memory after --queue-timeout. Try again."
            ) from None
        finally:
            self._neighbours.queued.remove(self)

    def _steps_aside(self) -> bool:
        """Return whether a load that waits for memory should let a smaller model, which may fit, start first.

        It does so once for each such model, so that it is not starved.
        """
        if _now() - self._waiting_since < _STEP_ASIDE_SECONDS:
            return False
        queued = self._neighbours.queued - self._passed_by
        smaller = {other for other in queued if total_bytes(other.files) < total_bytes(self.files)}
        self._passed_by |= smaller
        return bool(smaller)

    async def _spawn(self) -> EngineProcess:
        """Start a process, and keep trying for as long as requests wait for a restart.

        Raises UserError after that.
        """
        while True:
            sharing = replace(self._settings.sharing, needed_since=self._requests.oldest_arrival)
            try:
                return await EngineProcess.spawn(replace(self._settings, sharing=sharing))
            except OSError as error:
                if self._outage is None or self._is_out:
                    raise UserError(
                        f"Its engine could not be started: {error.strerror}. Try again shortly, or raise "
                        "the system's limits (`ulimit -a`)."
                    ) from None
            await asyncio.sleep(_SPAWN_RETRY_SECONDS)

    async def _watch(self, process: EngineProcess, reader: asyncio.Task[None]) -> ExitCause | None:
        """Wait until the engine ends or must be ended. Return the cause, or None if that was on purpose."""
        while not (await asyncio.wait([reader], timeout=CHECK_EVERY_SECONDS))[0] and not self._must_end:
            if self._lacks_share and not self._requests:  # other models wait to start behind it
                self.state = "unloaded"
                self._passed_by.clear()
                return None
            if self._lacks_share and self._steps_aside():
                return None
            self._requests.drop_unread(self._timeouts.unread_seconds)
            if self._outage and self._is_out:
                self._requests.fail_all(self._outage)
            if crash := self._check_watchdog(process):
                return crash
            if self.state == "ready" and self._requests.idle_seconds > self._timeouts.awake_seconds:
                self._awake.release()
            if self.state == "ready" and self._requests.idle_seconds > self._idle_seconds:
                self._note_unloaded(f"after {self._idle_seconds:g} s without a request")
                return None
        if self._must_end:
            if reader.done():
                reader.exception()  # what it says of the old files no longer matters
            return None
        if self.state == "ready" and isinstance(fatal := reader.exception(), UserError):
            return ExitCause(str(fatal).rstrip("."))
        reader.result()
        if self.state == "ready":  # the cause takes a moment to find
            self._note_outage("The engine stopped and is restarting.")
        return None if self.state == "unloaded" else await process.explain_exit()

    def _check_watchdog(self, process: EngineProcess) -> ExitCause | None:
        # A client that gives up on a stalled engine does not make it healthy.
        if self.state == "ready" and not self._requests.sent and not self._watchdog.seconds:
            if self._watchdog.note_idle():
                return None
            process.send(wire.Ping())
        return self._watchdog.check(process.observe(), is_loading=self.state == "loading")

    async def _read(
        self,
        process: EngineProcess,
        on_progress: Callable[[wire.Progress], None],
        on_ready: Callable[[], None],
        on_share: Callable[[], None],
    ) -> None:
        began_at, stage = _now(), ""
        async for message in process.messages():
            match message:
                case wire.Report(events, stats, prefilled):
                    # One with nothing running is waiting for memory, which --queue-timeout bounds.
                    if events or stats.steps_total != self._stats.steps_total or not stats.running:
                        self._watchdog.reset(was_step=True)
                    self._stats = stats
                    self._requests.note_prefilled(prefilled)
                    self._requests.deliver(events)
                case wire.Stepping():
                    self._requests.note_stepping(message.request_ids)
                case wire.Wiring():
                    self._watchdog.allow_for_wiring(message.size_bytes)
                case wire.Progress():
                    self._watchdog.reset()
                    if message.label == CONNECTING:
                        self._failed_connections += 1
                    elif stage == CONNECTING:
                        self._failed_connections = 0
                    if message.label == SHARE_GRANTED:
                        on_share()
                    elif message.label == WAITING_FOR_MEMORY:
                        self._waiting_since = min(self._waiting_since, _now())
                    stage, self._has_waited = message.label, True
                    on_progress(replace(message, label=self.prefix + message.label))
                case wire.Log():
                    self._log(message.level, message.text)
                case wire.Fatal():
                    raise UserError(message.message)
                case wire.Unloading():
                    self._note_unloaded("to make room for another model")
                    return
                case EngineInfo():
                    on_share()
                    # What it read may be of two versions.
                    await self.check_files()
                    if self._must_end:
                        return
                    self._note_ready(message, _now() - began_at)
                    self._requests.attach(process.send, message.max_model_len)
                    on_ready()

    def _note_ready(self, info: EngineInfo, load_seconds: float) -> None:
        if self._outage and self._last_exit:
            self._log(logging.INFO, f"The engine is back. Requests to resume: {len(self._requests)}.")
        self.info, self.state, self._outage, self._has_loaded = info, "ready", None, True
        self._load_seconds, self._ready_at = load_seconds, _now()
        self._watchdog.is_gpu = info.is_gpu
        self._watchdog.reset()

    def _note_unloaded(self, reason: str) -> None:
        self.state, self._last_exit, self._was_unloaded = "unloaded", None, True
        self._idle_seconds, self._is_unloading = self._timeouts.idle_seconds, False
        self._log(logging.INFO, f"Unloaded {reason}.")

    def _note_outage(self, reason: str) -> None:
        self._outage = reason
        seconds = self._timeouts.resume_seconds + 2 * self._load_seconds
        if self._settings.ranks:  # a machine that is gone may never be back
            # A GPU's stall takes longer to notice than requests would wait.
            waited_seconds = 0 if self._watchdog.is_gpu else self._watchdog.seconds
            seconds = min(seconds, self._timeouts.rank_loss_seconds - waited_seconds)
        self._holds_until = _now() + seconds

    def _note_failed_load(self, reason: str) -> None:
        self._log(logging.ERROR, reason)
        stopped = f"The engine stopped ({self._last_exit.cause}). " if self._last_exit else ""
        message = f"{stopped}{self._settings.sharing.name} could not be loaded. {reason}"
        self._requests.fail_all(message)
        self._passed_by.clear()
        self.state, self._holds_until = "failed", 0
        self._idle_seconds, self._is_unloading = self._timeouts.idle_seconds, False
        self._outage = None if self.on_demand else f"{message} The server keeps trying."

    def _handle_crash(self, crash: ExitCause, last_output: str) -> None:
        """Find any request that caused the crash, and lower the settings that may have. Then restart."""
        crash = crash.in_group(self._settings.ranks)
        is_mended = crash.step_was_too_long and self._shorten_steps()
        if self.state == "loading" and not (is_mended or (crash.is_from_outside and self._has_loaded)):
            self._log(logging.DEBUG, f"The engine's last output:\n{last_output}")
            advice = "Close other programs, or try --quantize 4 or a smaller model. " * crash.lacked_memory
            raise UserError(
                f"The engine failed to start: {crash.cause}. {advice}MLXSERVE_DEBUG=1 shows the details."
            )
        self._log(logging.ERROR, f"The engine stopped: {crash.cause}.\n{last_output}")
        has_culprit = not (crash.is_from_outside or crash.step_was_too_long) and self._requests.note_crash(
            crash.cause
        )
        if has_culprit:
            self._log(logging.ERROR, "One request has now stopped the engine twice, and is refused.")
        elif crash.step_was_too_long and not is_mended:
            self._requests.fail_all(
                "macOS ended even the shortest steps, because they held up the display. Let the display "
                "sleep, or close other programs that use the GPU, and try again."
            )
        elif crash.lacked_memory and self.info:
            self._lower_budget(self.info)
        is_stable = self.state == "ready" and _now() - self._ready_at > self._timeouts.stable_seconds
        if has_culprit or is_stable or is_mended:
            self._delay_seconds = 0
        self.state, self._last_exit = "loading", crash
        self._restarts += 1
        self._note_outage(f"The engine stopped ({crash.cause}) and is restarting. Try again shortly.")

    def _lower_budget(self, info: EngineInfo) -> None:
        self._settings = smaller = smaller_budget(self._settings, info, self._stats.kv_allocated_tokens)
        self._log(
            logging.WARNING,
            f"Memory ran out, so until the server is restarted the KV cache grows to at most "
            f"{format_size(smaller.memory.kv_bytes or 0)}, and a step has at most {smaller.max_step_tokens} "
            "tokens. Close other programs, or lower --memory-limit.",
        )

    def _shorten_steps(self) -> bool:
        """Halve the next engine's steps. Return False if they were already as short as they can be."""
        shorter = shorter_steps(self._settings, self.info)
        if shorter.max_step_tokens == self._settings.max_step_tokens:
            return False
        self._settings = shorter
        self._log(
            logging.WARNING,
            "macOS ended a step that held up the display, so until the server is restarted steps are half as "
            f"long, with at most {shorter.max_step_tokens} tokens (--max-num-batched-tokens).",
        )
        return True

    def _stop_if_jaccl_keeps_failing(self) -> None:
        ranks = self._settings.ranks
        if ranks and ranks.backend != "ring" and self._failed_connections >= _MAX_JACCL_FAILURES:
            raise GaveUpError(
                f"{self.prefix}The ranks failed to connect {_MAX_JACCL_FAILURES} times in a row. The server "
                "stops, because failed starts of JACCL can use up an RDMA device until its Mac is rebooted. "
                "Mend the cause in the log, and start it again."
            )

    async def _back_off(self) -> None:
        """Wait before a restart: not at all after one failure, and twice as long for each further one."""
        timeouts, seconds = self._timeouts, self._delay_seconds
        self._delay_seconds = min(2 * seconds or timeouts.first_delay_seconds, timeouts.longest_delay_seconds)
        if seconds:
            self._log(logging.INFO, f"Restarting the engine in {seconds:g} s.")
        if self._outage and seconds > timeouts.resume_seconds / 2:
            self._holds_until = 0
            self._requests.fail_all(self._outage)
        await asyncio.sleep(seconds)
        if self.on_demand and not self._requests:
            self.state, self._outage = "failed", None

    def _log(self, level: int, text: str) -> None:
        logger.log(level, "%s%s", self.prefix, text)
