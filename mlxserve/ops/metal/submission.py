"""Hands decode steps to the GPU in few command buffers, and without letting it fall idle between them.

MLX writes to a pool in place only once all earlier work has let go of it, and otherwise copies it. The plain
way to make sure is to wait for the GPU, which then has nothing to do until the next step is encoded. A
staggered step goes in four stages instead. Each waits only for the stage after it in the step before:

    the GPU runs        1   2   3   4   1   2   3   4
    the host submits          1   2   3   4

So the pools that it writes were let go a whole stage ago, and two stages are still queued.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.ops.mlx.cache import MlxCache
from mlxserve.ops.mlx.delta import MlxStates

STAGES = 4
# MLX closes a command buffer after about 50 dispatches, or once its arrays hold about 50 Mi elements. It
# counts whole arrays, such as a pool or a stack of experts, however little of them is read.
_DISPATCH_LIMIT, _SIZE_LIMIT = "MLX_MAX_OPS_PER_BUFFER", "MLX_MAX_MB_PER_BUFFER"
_LARGE_LIMITS = {_DISPATCH_LIMIT: 80, _SIZE_LIMIT: 1_000_000}
# MLX remembers the first default that it was asked with, which on a Mac is its own for the chip.
_DEFAULT_SIZE_LIMIT = 50
# The size limit also bounds the scratch that is alive at once. This many rows need little in all the layers.
_MOST_LARGE_BUFFER_ROWS = 16


@dataclass(frozen=True)
class StepStyle:
    """Says how decode steps are built and submitted. Start-up times each part against the default."""

    large_buffer_sequences: int = 0
    """A step of up to this many sequences gets large command buffers."""
    is_staggered: bool = False
    is_traced: bool = False
    """Whether a small step replays a trace of each layer's stateless part, in place of building it anew."""


@dataclass(frozen=True)
class DecodeStep:
    """Describes a step that reads the pools only through the paged kernel, so its writes lead to its end."""

    rows: int
    sequences: int
    stage_ends: Sequence[mx.array]
    """The hidden states after each stage. There are none if the model cannot be staggered."""
    last_stage_layer: int


class Submitter:
    """Submits the work of one engine, and remembers what of it may still be running."""

    def __init__(self) -> None:
        self.style = StepStyle()
        self.built: DecodeStep | None = None
        """The step that was built last, if it is a decode and has not been submitted."""
        self._stages: deque[Sequence[mx.array]] = deque(maxlen=STAGES - 1)
        """The outputs of the last stages, if nothing else has been submitted since."""

    def wait(self) -> None:
        # Not mx.eval: completion handlers hold their inputs a little past the event that it waits for.
        mx.synchronize()
        self._stages.clear()

    def submit(self, outputs: Sequence[mx.array], caches: Sequence[MlxCache | MlxStates]) -> None:
        self._stages.clear()
        with self._limits(caches):
            mx.async_eval(*outputs, *(cache.slots for cache in caches))
        self.built = None

    def submit_step(
        self,
        outputs: Sequence[mx.array],
        caches: Sequence[MlxCache | MlxStates],
        on_idle: Callable[[], object],
    ) -> None:
        step = self.built
        is_staggered = self.style.is_staggered and step is not None and bool(step.stage_ends)
        if not (is_staggered and self._stages):
            self.wait()
            on_idle()
        if step is None or not is_staggered:
            return self.submit(outputs, caches)
        # MLX holds what it is given until that stage is done, so the last must not name the others' pools.
        early = caches[: step.last_stage_layer]
        rest = [*(each for each in early if isinstance(each, MlxStates)), *caches[step.last_stage_layer :]]
        with self._limits(caches):
            for end in step.stage_ends:
                if len(self._stages) == STAGES - 1:
                    mx.eval(*self._stages[0])
                if end is step.stage_ends[-1]:
                    on_idle()
                    mx.async_eval(*outputs, end, *(cache.slots for cache in rest))
                    self._stages.append([*outputs, end])
                else:
                    mx.async_eval(end)
                    self._stages.append([end])
        self.built = None

    def _limits(self, caches: Sequence[MlxCache | MlxStates]) -> AbstractContextManager[object]:
        """Return the limits on command buffers. Even the fallback's do not count a decode's pool."""
        if (step := self.built) is None:
            return nullcontext()
        if step.rows <= _MOST_LARGE_BUFFER_ROWS and step.sequences <= self.style.large_buffer_sequences:
            return mx.config.scoped_update(**_LARGE_LIMITS)
        pools = [cache.slots.size for cache in caches if isinstance(cache, MlxCache)]
        if len(pools) < len(caches):  # the budget for copies of states rests on the usual limit
            return nullcontext()
        limit = mx.config.get(_SIZE_LIMIT, _DEFAULT_SIZE_LIMIT) + (max(pools, default=0) >> 20)
        return mx.config.scoped_update(**{_SIZE_LIMIT: limit})
