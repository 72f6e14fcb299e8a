"""A GPU on paper: MLX builds the graph that it would build on a Mac, and the graph is counted, never run.

On a CPU, MLX expands `mx.dequantize` and each `mx.fast` op into many primitives, so here each is one node.
Custom kernels are MLX's real ones, source generation included, which it allows without Metal while it exports
a function. `mx.compile` fuses as it does on Metal. Views are free, and so are the copies that an op makes of
an input with awkward strides, since the graph does not show them.
"""

import collections
import contextlib
import copy
import io
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten

Result = TypeVar("Result")

_VIEWS = {
    *("AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"),
    *("StopGradient", "Transpose", "Unflatten", "View"),
}
_NODE = re.compile(r'\{ (\d+) \[label ="(\w+)"')
_INPUT_EDGE = re.compile(r"-> (\d+)$", re.M)
# As in MLX's Metal back end. A Max or an Ultra takes two passes from 1,024 keys on.
_TWO_PASS_KEYS = 4096
_SORT_BLOCK = 2048
# The defaults of a Max or an Ultra.
_BUFFER_LIMITS = {"MLX_MAX_OPS_PER_BUFFER": 50, "MLX_MAX_MB_PER_BUFFER": 50}
_evaluate = mx.eval


def blank(shape: Iterable[int], dtype: mx.Dtype) -> mx.array:
    """Zeros that take no memory and have no graph behind them."""
    array = mx.broadcast_to(mx.array(0, dtype), tuple(shape))
    _evaluate(array)
    return array


class PaperGpu:
    def __init__(self, counting: bool) -> None:
        """Only when `counting` does an op of several dispatches become several nodes, which takes time."""
        self.counting = counting
        self.dispatches: collections.Counter[str] = collections.Counter()
        """Of the last submission."""
        self.seconds = 0.0
        """Spent here, and so not by the host."""
        self.state: Callable[[], Any] = list
        """The arrays that a step updates without submitting them."""
        self.weights: list[mx.array] = []
        self.pools: list[Any] = []
        """The caches, whose `slots` are the only large arrays beside the weights."""
        self._tokens = itertools.count(100)

    def run(self, work: Callable[[], Result]) -> Result:
        stubs = {
            (mx, "eval"): self._retire,
            (mx, "async_eval"): self._submit,
            (mx, "dequantize"): _dequantize,
            (mx.fast, "rms_norm"): lambda x, weight, eps: mx.depends(x, x if weight is None else weight),
            (mx.fast, "rope"): _rope,
            (mx.fast, "gated_delta_update"): lambda q, k, v, decays, rates, state: mx.depends(
                [v, state], [q, k, decays, rates]
            ),
            (mx.fast, "scaled_dot_product_attention"): self._attention,
        }
        if self.counting:
            stubs |= {(mx, name): _sort(name) for name in ("sort", "argsort", "partition", "argpartition")}
        mx.enable_compile()
        results = []
        with contextlib.ExitStack() as stack:
            for (module, name), stub in stubs.items():
                stack.enter_context(mock.patch.object(module, name, stub))
            mx.export_function(lambda _: None, lambda x: results.append(work()) or x + 1, mx.array(0))
        return results[0]

    def command_buffers(self, advance: Callable[[], Any]) -> int:
        """Count those of one step by MLX's rule, with the limits that were set at each submission.

        MLX commits a buffer after an op that takes it past either limit, and at the end of a submission. An
        array counts once in a buffer, and whole. Activations are left out, as they are small.
        """
        arrays = [*self.weights, *(copy.copy(cache.slots) for cache in self.pools)]
        large = {f"large{number}": array for number, array in enumerate(arrays)}
        submissions, submitted = [], []

        def note(*trees: Any) -> None:
            submitted.extend(_arrays(trees))
            mx.export_to_dot(dot := io.StringIO(), *submitted, **large)
            limits = [mx.config.get(name, default) for name, default in _BUFFER_LIMITS.items()]
            submissions.append((_dispatched_inputs(dot.getvalue()), *limits))

        with mock.patch.object(mx, "async_eval", note), mock.patch.object(mx, "eval"):
            advance()
        buffers = encoded = 0
        for graph, most_dispatches, most_mi_elements in submissions:
            dispatches, bound = 0, set()
            for inputs in graph[encoded:]:  # each graph begins with the one before
                dispatches, bound = dispatches + 1, bound | (large.keys() & inputs)
                if (
                    dispatches > most_dispatches
                    or sum(large[each].size for each in bound) >> 20 > most_mi_elements
                ):
                    buffers, dispatches, bound = buffers + 1, 0, set()
            buffers, encoded = buffers + (dispatches > 0), len(graph)
        return buffers

    def _submit(self, *trees: Any) -> None:
        started_at = time.perf_counter()
        if self.counting:
            self.dispatches = _count(_arrays([trees, self.state()]))
        _blank_out([trees, self.state()])
        _evaluate(mx.random.state)
        # The first array is the tokens. They never repeat, so that nothing can be drafted from them.
        tokens = _arrays(trees)[0]
        if tokens.ndim == 1:
            tokens[...] = mx.array([next(self._tokens) for _ in range(tokens.size)], tokens.dtype)
            _evaluate(tokens)
        self.seconds += time.perf_counter() - started_at

    def _retire(self, *trees: Any) -> None:
        started_at = time.perf_counter()
        _blank_out(trees)
        self.seconds += time.perf_counter() - started_at

    def _attention(self, q: mx.array, k: mx.array, v: mx.array, *, mask: Any = None, **_: Any) -> mx.array:
        answers = (
            q if q.shape[-1] == v.shape[-1] else mx.broadcast_to(q[..., :1], (*q.shape[:-1], v.shape[-1]))
        )
        attended = mx.depends(answers, [k, v, mask] if isinstance(mask, mx.array) else [k, v])
        return mx.depends(attended, k) if self.counting and k.shape[2] >= _TWO_PASS_KEYS else attended


def _dequantize(
    codes: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int, *_: Any, **__: Any
) -> mx.array:
    shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
    return mx.depends(mx.broadcast_to(scales[..., :1], shape), [codes, biases])


def _rope(x: mx.array, dims: int, *, offset: Any, **_: Any) -> mx.array:
    return mx.depends(x, offset if isinstance(offset, mx.array) else x)


def _sort(name: str) -> Callable[..., mx.array]:
    """All four are a merge sort: one dispatch for one block, else two for each round and a copy besides."""
    op, sort = getattr(mx, name), mx.sort

    def stub(x: mx.array, *arguments: Any, axis: int = -1, **options: Any) -> mx.array:
        rounds = math.ceil(math.log2(math.ceil(x.shape[axis] / _SORT_BLOCK)))
        for _ in range(2 * rounds + 1 if rounds else 0):
            x = sort(x, axis=axis)
        return op(x, *arguments, axis=axis, **options)

    return stub


def _arrays(trees: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]


def _blank_out(trees: Any) -> None:
    """As after an eval, the next graph starts from these arrays and not from what made them."""
    for array in _arrays(trees):
        array[...] = blank(array.shape, array.dtype)
        _evaluate(array)


def _dispatched_inputs(dot: str) -> list[list[str]]:
    """The arrays that each dispatch reads, in an order in which they can run."""
    dispatches, pools = [], {}
    _, *parts = _NODE.split(dot)
    for name, edges in zip(parts[1::3], parts[2::3], strict=True):
        inputs = [pools.get(each, each) for each in re.findall(r'^"(\w+)" ->', edges, re.M)]
        if name == "Scatter":  # it writes in place
            pools[re.findall(r'-> "(\w+)"', edges)[0]] = inputs[0]
        if name not in _VIEWS:
            dispatches += [[each] for each in inputs] if name == "Concatenate" else [inputs]
    return dispatches


def _count(outputs: list[mx.array]) -> collections.Counter[str]:
    mx.export_to_dot(dot := io.StringIO(), *outputs)
    inputs = collections.Counter(_INPUT_EDGE.findall(dot.getvalue()))
    counts: collections.Counter[str] = collections.Counter()
    for node, name in _NODE.findall(dot.getvalue()):
        if name not in _VIEWS:
            label = "mx.fast" if name == "Depends" else re.sub("^Compiled.*", "Compiled", name)
            counts[label] += inputs[node] if name == "Concatenate" else 1
    return counts
