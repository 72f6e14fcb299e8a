"""Commands and watches the other ranks from rank 0. The loss of one ends this process, and all restart."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from mlxserve.core.errors import UserError
from mlxserve.core.ranks import GROUP_LOST, RankSettings
from mlxserve.core.wire import Log, Progress
from mlxserve.ops.collective import Collective
from mlxserve.runtime.ranks.launching import Child, admit
from mlxserve.runtime.ranks.link import BEAT_SECONDS, Peer, end_process
from mlxserve.runtime.ranks.messages import Dismissal, Heartbeat, RankMessage
from mlxserve.runtime.runner_factory import Report

_LEAST_SECONDS = 15
# A GPU's steps can be slow before any has been timed. This is below the supervisor's limit, to name the rank.
_LEAST_GPU_SECONDS = 45
_SLOWEST_STEPS = 4
# On a GPU, collectives count when they are built. But ranks poll while they wait, so the stuck one rests.
_RESTING_SHARE = 0.05

logger = logging.getLogger(__name__)

_HEARTBEAT_TIMEOUT_SECONDS = 10
_NAMING_SECONDS = 3

T = TypeVar("T")


class StallWatch:
    """Notices when a wait for the other ranks makes no progress, and finds which of them is stuck."""

    def __init__(self, is_gpu: bool = False) -> None:
        self._least_seconds = _LEAST_GPU_SECONDS if is_gpu else _LEAST_SECONDS
        self.seconds = 0.0
        self._slowest_seconds = 0.0
        self._marks: object = None
        self._first: Sequence[Heartbeat] = ()

    def check(self, seconds: float, is_waiting: bool, steps: int, beats: Sequence[Heartbeat]) -> list[int]:
        """Returns the ranks that have stalled, or all if none stands out. Call it every `seconds`."""
        marks = (steps, beats[0].collectives)
        if not is_waiting or marks != self._marks:
            self._slowest_seconds = max(self._slowest_seconds, self.seconds)
            self.seconds, self._marks, self._first = 0, marks, beats
            return []
        self.seconds += seconds
        if self.seconds < max(self._least_seconds, _SLOWEST_STEPS * self._slowest_seconds):
            return []
        used = [now.cpu_seconds - first.cpu_seconds for now, first in zip(beats, self._first, strict=True)]
        most_collectives = max(beat.collectives for beat in beats)
        behind = [rank for rank, beat in enumerate(beats) if beat.collectives < most_collectives]
        resting = [rank for rank, each in enumerate(used) if each < _RESTING_SHARE * self.seconds]
        return behind or resting or list(range(len(beats)))


class WorkerGroup:
    """Sends orders to all workers and collects their answers."""

    def __init__(self, ranks: RankSettings, report: Report) -> None:
        self.ranks = ranks
        self.collective: Collective | None = None
        self._report = report
        self._peers: dict[int, Peer] = {}
        self._refusal: str | None = None
        self._is_serving = self._is_waiting = False
        self._waits = 0

    def gather(self, timeout_seconds: float) -> None:
        for rank, link, child in admit(self.ranks, timeout_seconds, self._report):
            lost, left = (
                functools.partial(self._handle_loss, rank, child),
                functools.partial(self._handle_dismissal, rank),
            )
            self._peers[rank] = Peer(link, self._collectives, lost, left)

    def tell(self, message: RankMessage) -> None:
        for peer in self._peers.values():
            peer.send(message)

    def answers(self, kind: type[T]) -> dict[int, T]:
        """Waits for the next message of each worker, and returns them by rank."""
        with self.waiting():
            return {rank: self._answer(rank, kind) for rank in sorted(self._peers)}

    def check(self) -> None:
        """Raises the error with which a rank has given up its start."""
        if self._refusal:
            raise UserError(self._refusal)

    def begin_serving(self, is_gpu: bool) -> None:
        self._is_serving = True
        for peer in self._peers.values():
            peer.timeout_seconds = _HEARTBEAT_TIMEOUT_SECONDS
        threading.Thread(target=self._watch, args=(StallWatch(is_gpu),), name="stalls", daemon=True).start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a block that cannot end without the other ranks, so that a stall in it is noticed."""
        self._is_waiting = True
        try:
            yield
        except RuntimeError:
            # MLX does not say which rank it has lost. That rank's peer is about to.
            time.sleep(_NAMING_SECONDS)
            raise
        finally:
            self._is_waiting = False
            self._waits += 1

    def dismiss(self) -> None:
        for peer in self._peers.values():
            peer.dismiss()

    def dismiss_one(self, rank: int, reason: str) -> None:
        self._peers[rank].dismiss(reason)

    def _answer(self, rank: int, kind: type[T]) -> T:
        while True:
            self.check()
            try:
                message = self._peers[rank].inbox.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                continue
            if isinstance(message, kind):
                return message
            if isinstance(message, Log):
                logger.log(message.level, "From %s: %s", self.ranks.label(rank), message.text)
            elif isinstance(message, Progress):
                self._report(
                    Progress(f"{message.label} on rank {rank}", message.done_bytes, message.total_bytes)
                )
            else:
                self._handle_loss(rank, None, f"it sent {type(message).__name__} in place of {kind.__name__}")

    def _collectives(self) -> int:
        return self.collective.calls if self.collective else 0

    def _handle_dismissal(self, rank: int, dismissal: Dismissal) -> None:
        if self._is_serving:
            self._handle_loss(rank, None, dismissal.reason or "it left")
        self._refusal = self._refusal or f"From {self.ranks.label(rank)}: {dismissal.reason}"

    def _handle_loss(self, rank: int, child: Child | None, cause: str) -> None:
        cause = (child and child.cause_of_end()) or cause
        end_process(f"{self.ranks.label(rank)} was lost: {cause}", GROUP_LOST)

    def _watch(self, watch: StallWatch) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            own = Heartbeat(self._collectives(), time.process_time())
            beats = [own, *(self._peers[rank].heartbeat for rank in sorted(self._peers))]
            if stalled := watch.check(BEAT_SECONDS, self._is_waiting, self._waits, beats):
                names = " and ".join(map(self.ranks.label, stalled))
                hint = ", so the link between them may be cut" if len(stalled) == len(beats) else ""
                end_process(f"{names} made no progress for {watch.seconds:.0f} s{hint}", GROUP_LOST)
