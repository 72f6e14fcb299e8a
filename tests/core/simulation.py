"""A machine with a virtual clock, on which the real engines, schedulers and ledger share one budget."""

import contextlib
import itertools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.core.memory.elastic import ElasticEngine, EngineDeps
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.memory.thrash_detector import SystemStats
from mlxserve.core.request import Failure
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.settings import SharingSettings
from tests.core.simulated_runner import SimulatedRunner, expected_tokens
from tests.core.windowed_runner import WindowedRunner


@dataclass(frozen=True)
class Model:
    fixed_bytes: int
    page_bytes: int
    capacity_pages: int
    limits: SchedulerConfig
    unloadable: bool = False
    overlaps: bool = True
    step_seconds: float = 0.02
    queue_seconds: float = 10**6
    server_pid: int = 0
    server_limit_bytes: int = 0


@dataclass
class Call:
    """One request, as its client sees it."""

    request: object
    arrived_at: float
    tokens: list = field(default_factory=list)
    outcome: str | None = None
    failure: str | None = None
    first_token_at: float | None = None


class Instance:
    """An engine process and the supervisor's record of its requests."""

    def __init__(self, machine, name, model):
        self.machine, self.name, self.model = machine, name, model
        self.calls = {}
        self.loads = 0
        self.slowdown = lambda step: 1
        self.tenant = self.engine = self.runner = None
        self.pid = self.wake_at = 0

    @property
    def open_calls(self):
        return {id_: call for id_, call in self.calls.items() if call.outcome is None}

    @property
    def real_bytes(self):
        if not self.engine:
            return 0
        window = self.model.limits.window
        window_pages = self.runner.window_store.pool_pages * window.page_cost if window else 0
        return self.model.fixed_bytes + (self.runner.pool_pages + window_pages) * self.model.page_bytes

    def spawn(self):
        machine, self.pid = self.machine, next(self.machine.pids)
        since = min((call.arrived_at for call in self.open_calls.values()), default=machine.now)
        entry = Entry(
            pid=self.pid,
            name=self.name,
            limit_bytes=machine.limit_bytes,
            since=since,
            unloadable=self.model.unloadable,
            is_engine=True,
            server_pid=self.model.server_pid,
            server_limit_bytes=self.model.server_limit_bytes,
            least_pool_bytes=self.model.page_bytes,
        )
        self.tenant = Tenant(
            Ledger(machine.home, machine.stopped.__contains__), entry, machine.clock, machine.clock
        )
        self.wake_at = machine.now

    def send(self, request):
        self.calls[id_ := len(self.calls)] = call = Call(request, self.machine.now)
        if self.engine:
            self.engine.add(id_, request, call.arrived_at)
        elif not self.tenant:
            self.spawn()
        self.wake_at = min(self.wake_at, self.machine.now)
        return call

    def cancel(self, id_):
        self.calls[id_].outcome = "cancelled"
        if self.engine:
            self.engine.cancel(id_)

    def kill(self):
        self._exit()
        for call in self.open_calls.values():
            call.outcome = "killed"

    def _exit(self):
        if self.tenant:
            self.tenant.membership.abandon()
        self.tenant = self.engine = self.runner = None

    def act(self):
        if self.engine is None:
            return self._try_to_load()
        for id_, event in self.engine.advance():
            self._record(self.calls[id_], event)
        self.wake_at = self.machine.now + self.engine.pause_seconds
        if self.engine.must_unload:
            assert not any(call.tokens for call in self.open_calls.values())
            self._exit()
            if self.open_calls:
                self.spawn()

    def _try_to_load(self):
        model, self.wake_at = self.model, self.machine.now + 0.05
        if not self.tenant.hold_fixed(model.fixed_bytes, model.page_bytes):
            return
        self.loads += 1
        if model.limits.window:
            self.runner = WindowedRunner(model.limits, model.overlaps, self._spend)
        else:
            self.runner = SimulatedRunner(model.limits.page_tokens, model.overlaps, self._spend)
        sharing = SharingSettings(queue_seconds=model.queue_seconds)
        deps = EngineDeps(
            self.tenant, sharing, lambda: self.machine.system_stats(), self.machine.clock, self.machine.clock
        )
        self.engine = ElasticEngine(self.runner, model.limits, model.capacity_pages, model.page_bytes, deps)
        for id_, call in self.open_calls.items():
            self.engine.add(id_, call.request, call.arrived_at)

    def _spend(self, step):
        """Engines share one device, so a step's time passes for all."""
        self.machine.now += self.model.step_seconds * self.slowdown(step)
        self.machine.check()

    def _record(self, call, event):
        assert call.outcome is None
        if isinstance(event, Failure):
            assert event.can_retry
            call.outcome, call.failure = "refused", event.message
            return
        call.tokens.append(event.token)
        call.first_token_at = call.first_token_at or self.machine.now
        call.outcome = event.finish_reason
        if call.outcome:
            assert call.tokens == expected_tokens(call.request, len(call.request.prompt) + len(call.tokens))


class Machine:
    def __init__(self, home, limit_bytes):
        self.home, self.limit_bytes = home, limit_bytes
        self.now = 1000.0
        self.pids = itertools.count(1)
        self.instances = []
        self.stopped = set()
        self.peak_bytes = 0
        self.system_stats = lambda: SystemStats(available_bytes=10 * limit_bytes + 2**40)

    def clock(self):
        return self.now

    def add(self, name, model):
        self.instances.append(instance := Instance(self, name, model))
        if not model.unloadable:
            instance.spawn()
        return instance

    def check(self):
        for instance in self.instances:
            assert instance.real_bytes <= (instance.tenant.entry.held_bytes if instance.tenant else 0)
        self.peak_bytes = max(self.peak_bytes, sum(instance.real_bytes for instance in self.instances))
        assert sum(each.tenant.entry.held_bytes for each in self.instances if each.tenant) <= self.limit_bytes

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            awake = [each for each in self.instances if each.tenant and each.pid not in self.stopped]
            instance = min(awake, key=lambda each: each.wake_at, default=None)
            self.now = max(self.now, min(instance.wake_at if instance else end, end))
            if instance and instance.wake_at <= self.now:
                instance.act()
                self.check()

    def finish(self, seconds=3600):
        self.run(seconds, until=lambda: not any(each.open_calls for each in self.instances))
        for instance in self.instances:
            assert not instance.open_calls, f"{instance.name} never finished"
            assert not instance.engine or instance.engine.stats().kv_used_tokens == 0


@contextlib.contextmanager
def simulated_machine(limit_bytes):
    # Minutes of ledger traffic pass in a second, which a disk would slow down.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as home:
        machine = Machine(Path(home), limit_bytes)
        try:
            yield machine
        finally:
            for instance in machine.instances:
                instance.kill()
