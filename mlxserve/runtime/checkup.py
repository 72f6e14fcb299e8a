"""Runs the checks of `doctor` that need MLX.

`python -m mlxserve.runtime.checkup HOME [--time-kernels]` prints them as JSON lines.
"""

import gc
import json
import math
import platform
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.errors import UserError
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.memory.budget import headroom_bytes, highest_gpu_limit_bytes
from mlxserve.core.request import Output, Request, Sampling
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.core.status import REFERENCE_SHAPE_NAME, Check, DeviceInfo
from mlxserve.core.units import MIB, format_size
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Linear, Matrix, Ops, Tensor, as_ops
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.metal.choice import KernelChoice, Timing
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.registry import KERNELS, share_out
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.autotune.self_check import check_kernels
from mlxserve.runtime.autotune.tuning import FOLDER, Tuning, stored_tunings, tuned
from mlxserve.runtime.device import Device, detect_device, unwire_at_exit
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.runner import PagedRunner

# Qwen3's attention, on as little else as will do.
CONFIG = parse_config(
    {
        "model_type": "qwen3",
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 256,
    },
    "the probe model",
)
PAGE_TOKENS = 32
STEP_TOKENS = 13
_GROUP_SIZE = 64


class _RandomParameters:
    """Makes the same random weights for every back end."""

    def __init__(self, ops: Ops, bits: int | None) -> None:
        self._ops = ops
        self._bits = bits
        self._rng = np.random.default_rng(0)

    def vector(self, name: str, size: int) -> Tensor:
        return self._ops.load_vector(mx.array(self.floats(name, size)))

    def floats(self, name: str, size: int) -> NDArray[np.float32]:
        return self._rng.uniform(0.5, 1.5, size).astype(np.float32)

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        shape = (sum(outputs.values()), inputs)
        weight = mx.array(self._rng.standard_normal(shape, np.float32) * inputs**-0.5)
        if self._bits is None:
            return self._ops.load_linear([Matrix(weight)])
        codes, scales, biases = mx.quantize(weight, _GROUP_SIZE, self._bits)
        return self._ops.load_linear([Matrix(codes, scales, biases, self._bits, _GROUP_SIZE)])

    def router(self, name: str, inputs: int, experts: int, bias: bool = False) -> Linear:
        raise NotImplementedError("the probe model is dense")

    def experts(self, count: int, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        raise NotImplementedError("the probe model is dense")


def probe_engine(
    ops: Ops, pool_tokens: int, bits: int | None = None, wire: Callable[[], None] = lambda: None
) -> Engine:
    model = Decoder(CONFIG, _RandomParameters(ops, bits), ops, PAGE_TOKENS)
    tokenizer = Tokenizer(WordLevel({str(token): token for token in range(CONFIG.vocab_size)}, "0"))
    text = TextAssets(tokenizer, None, {}, frozenset(), Sampling())
    pages = pool_tokens // PAGE_TOKENS
    limits = SchedulerConfig(PAGE_TOKENS, CONFIG.max_position_embeddings, 1, STEP_TOKENS)
    runner = PagedRunner(model, KvPool(ops, model.stack.specs, pages, wire), text)
    return Engine(Scheduler(limits, PagePool(pages, pages), runner.store), runner)


# One layer of the large pool is enough to make Metal close a command buffer.
_SMALL_POOL_TOKENS, _LARGE_POOL_TOKENS = 256, 32768
_WARM_STEPS, _MEASURED_STEPS = 2, 8
_SLOWER_RATIO, _SLOWER_SECONDS = 1.5, 0.001
# By the weights' bits. The CPU kernels round the activations of quantised layers.
_LOGPROB_TOLERANCES = {None: 1e-3, 8: 0.1, 4: 0.1}
_GREEDY = Sampling(temperature=0)
_REPORT = "report this output"
# So large that no command buffer is closed for the size of the buffers that it binds.
_UNLIMITED_MB_PER_BUFFER = 1_000_000
# Qwen3-30B-A3B's sizes, with a hybrid layer, so that every kernel is timed and reports can be compared.
_TIMED_SHAPE = KernelShape(
    dtype_name="bfloat16",
    query_heads=32,
    kv_heads=4,
    head_size=128,
    page_tokens=PAGE_TOKENS,
    int8_kv=False,
    qk_norm=True,
    hidden_size=2048,
    mlp_width=768,
    vocab_size=151_936,
    experts=128,
    top_k=8,
    has_shared_expert=True,
    delta_sizes="16 32 128 128 4",
)


def _with_latents(shape: KernelShape) -> dict[KernelShape, tuple[str, ...]]:
    """Share the kernels out between a shape and one like GLM's. Of GGUF's types, it takes Q4_K_M's."""
    latent = replace(shape, query_heads=20, kv_heads=1, head_size=576, latent_size=512)
    return share_out(
        [
            replace(shape, block_types="Q4_K Q6_K"),
            replace(latent, sigmoid_groups=1, top_groups=1, norms_outputs=True),
        ]
    )


def run_checks(device: Device, home: Path, time_kernels: bool) -> Iterator[Check]:
    system = f"macOS {platform.mac_ver()[0]}" if device.info.is_gpu else platform.system()
    kind = "GPU" if device.info.is_gpu else "CPU"
    yield Check("device", "ok", f"{device.info.name} ({kind}), {system}, MLX {metadata.version('mlx')}")
    yield limits_check(device.info)
    wiring = wiring_check(device)
    yield wiring
    if not device.info.is_gpu:
        kernels, ops = _cpu_check()
        yield kernels
        yield from pool_checks(ops, lambda: None)
        return
    failures = _self_check()
    yield _metal_check(failures)
    verified = [kernel for kernel in KERNELS if kernel not in failures]
    yield choice_check(stored_tunings(device.info.name, home), home)
    if time_kernels and verified:
        yield timing_check(_time_kernels(verified, device.info.name))
    ops = as_ops(MetalOps(mx.bfloat16, KernelChoice(frozenset(verified))))
    yield from pool_checks(ops, device.wire if wiring.status == "ok" else lambda: None, is_gpu=True)


def limits_check(info: DeviceInfo) -> Check:
    limit_bytes = info.limit_bytes
    budget = (
        f"a budget of {format_size(limit_bytes)} with {format_size(headroom_bytes(limit_bytes))} of headroom"
    )
    if info.memory_bytes is None:
        return Check("limits", "ok", f"{budget}, from the RAM and any cgroup limit")
    detail = f"{budget}: the GPU's working set, of {format_size(info.memory_bytes)} of RAM"
    if limit_bytes > (highest_bytes := highest_gpu_limit_bytes(info.memory_bytes)):
        remedy = f"That leaves macOS little. Run `sudo sysctl iogpu.wired_limit_mb={highest_bytes // MIB}`."
        return Check("limits", "warning", detail, remedy)
    return Check("limits", "ok", detail)


def wiring_check(device: Device) -> Check:
    if not device.info.is_gpu:
        return Check("wiring", "ok", f"not needed: {device.cannot_wire}")
    if device.cannot_wire:
        remedy = "Large models can be many times slower unwired. Update macOS."
        return Check("wiring", "warning", f"memory is not wired: {device.cannot_wire}", remedy)
    try:
        device.wire()
    except (ValueError, RuntimeError) as error:
        return Check("wiring", "failed", f"MLX refused: {error}", "Start the server with --no-wire.")
    return Check("wiring", "ok", "MLX accepts a wired limit for weights and pool")


def _self_check() -> Mapping[str, str]:
    # The probe model is dense and its vocabulary small, which would leave kernels out.
    shape = replace(
        KernelShape.of(CONFIG, PAGE_TOKENS, False, mx.bfloat16)[0], experts=128, top_k=8, vocab_size=10_000
    )
    shares = _with_latents(replace(shape, has_shared_expert=True, delta_sizes="2 4 128 128 4"))
    return {
        name: why for each, kernels in shares.items() for name, why in check_kernels(each, kernels).items()
    }


def _time_kernels(verified: Collection[str], chip: str) -> Tuning:
    first, second = (
        tuned(shape, [name for name in kernels if name in verified], chip, REFERENCE_SHAPE_NAME, home=None)
        for shape, kernels in _with_latents(_TIMED_SHAPE).items()
    )
    return replace(first, timings=first.timings + second.timings, problem=first.problem or second.problem)


def _metal_check(failures: Mapping[str, str]) -> Check:
    if failures:
        detail = "; ".join(f"{kernel}: {reason}" for kernel, reason in failures.items())
        remedy = f"The server runs plain MLX in their place, which is slower. Update macOS, or {_REPORT}."
        return Check("kernels", "failed", detail, remedy)
    return Check("kernels", "ok", "the Metal kernels agree with NumPy in the self-check")


def choice_check(tunings: list[Tuning], home: Path) -> Check:
    detail = "; ".join(f"{tuning.model}: {_choices(tuning)}" for tuning in tunings)
    measurements = list(map(_measurements, tunings))
    if any(tuning.problem for tuning in tunings):
        remedy = f"Delete {home / FOLDER}, and the next start times them again."
        return Check("kernel choice", "warning", detail, remedy, measurements)
    detail = detail or "nothing timed yet: a model's first start times its kernels against plain MLX"
    return Check("kernel choice", "ok", detail, None, measurements)


def timing_check(tuning: Tuning) -> Check:
    if tuning.problem:
        remedy = "Stop other heavy programs and try again, or send the report as it is."
        return Check("kernel timings", "warning", _choices(tuning), remedy, [_measurements(tuning)])
    return Check("kernel timings", "ok", _choices(tuning), None, [_measurements(tuning)])


def _measurements(tuning: Tuning) -> dict[str, object]:
    timings = [
        asdict(each) | {"choice": "plain" if each.fallback_wins else "kernel"} for each in tuning.timings
    ]
    return {"model": tuning.model, "shape": tuning.shape, "timings": timings}


def _choices(tuning: Tuning) -> str:
    def bucket(timing: Timing) -> str:
        depth = f", depth {timing.depth_tokens:,}" if KERNELS[timing.kernel].timed_at_depths else ""
        return f"{timing.kernel} (batch {timing.rows}{depth})"

    lost = [bucket(timing) for timing in tuning.timings if timing.fallback_wins]
    summary = f"kernels in {len(tuning.timings) - len(lost)} of {len(tuning.timings)} timings"
    summary += f", plain MLX for {', '.join(lost)}" if lost else ""
    return summary + (f", then {tuning.problem}" if tuning.problem else "")


def _cpu_check() -> tuple[Check, Ops]:
    try:
        check = cpu_kernels_check(as_ops(cpu.CpuOps(mx.float32)))
    except UserError as error:
        remedy = "Without them only stock MLX ops can run, which are many times slower."
        return Check("kernels", "failed", str(error), remedy), as_ops(MlxOps(mx.float32))
    return check, as_ops(cpu.CpuOps(None))


def cpu_kernels_check(ops: Ops) -> Check:
    for bits, tolerance in _LOGPROB_TOLERANCES.items():
        error = np.abs(np.subtract(_logprobs(ops, bits), _logprobs(as_ops(MlxOps(mx.float32)), bits))).max()
        if not error <= tolerance:
            weights = f"{bits}-bit" if bits else "float"
            detail = f"{ops.backend} differs from MLX's ops by {error:.2g} in logprobs, on {weights} weights"
            return Check(
                "kernels", "failed", detail, f"Start the server with --attention gather, and {_REPORT}."
            )
    return Check("kernels", "ok", f"{ops.backend} agrees with MLX's ops on float, 8-bit and 4-bit weights")


def _logprobs(ops: Ops, bits: int | None) -> list[float]:
    """Score a prompt that crosses a page, and whose last chunk is a single token, as in decoding."""
    engine = probe_engine(ops, _SMALL_POOL_TOKENS, bits)
    engine.add(0, Request(tuple(range(3 * STEP_TOKENS + 1)), 1, _GREEDY, logprobs=0, prompt_logprobs=0))
    values = []
    while engine.busy:
        for _, output in engine.advance():
            if isinstance(output, Output) and output.logprob:
                values += [logprob.value for logprob in (*output.prompt_logprobs, output.logprob)]
    return values


def pool_checks(ops: Ops, wire: Callable[[], None], is_gpu: bool = False) -> Iterator[Check]:
    small, large = (_decoding(ops, tokens, wire) for tokens in (_SMALL_POOL_TOKENS, _LARGE_POOL_TOKENS))
    pool_bytes = _LARGE_POOL_TOKENS * CONFIG.kv_bytes_per_token(ops.kv_dtype.size)
    gc.collect()  # garbage that was freed during the steps would hide a copy
    peak_bytes = ops.peak_bytes(lambda: [large.advance() for _ in range(_WARM_STEPS)])
    detail = f"steps on a pool of {format_size(pool_bytes)} take {format_size(peak_bytes)} beside it"
    if peak_bytes < pool_bytes / len(CONFIG.layers) / 2:
        yield Check("pool copies", "ok", f"none: {detail}")
    else:
        remedy = f"Keep the pool small with --kv-cache-memory, and {_REPORT}."
        yield Check("pool copies", "failed", f"the pool is copied: {detail}", remedy)
    steps: list[Callable[[], object]] = [small.advance, large.advance]
    if is_gpu:
        steps.append(lambda: _advance_in_few_command_buffers(large))
    yield step_time_check(*_best_step_seconds(ops, steps))


def _advance_in_few_command_buffers(engine: Engine) -> None:
    with mx.config.scoped_update(MLX_MAX_MB_PER_BUFFER=_UNLIMITED_MB_PER_BUFFER):
        engine.advance()


def _decoding(ops: Ops, pool_tokens: int, wire: Callable[[], None]) -> Engine:
    engine = probe_engine(ops, pool_tokens, wire=wire)
    engine.add(0, Request((0,), CONFIG.max_position_embeddings - 1, _GREEDY))
    for _ in range(_WARM_STEPS):
        engine.advance()
    return engine


def _best_step_seconds(ops: Ops, steps: list[Callable[[], object]]) -> list[float]:
    """Time the steps in turns and keep the best of each, so that a busy machine does not tell them apart."""
    best = [math.inf] * len(steps)
    for _ in range(_MEASURED_STEPS):
        for index, step in enumerate(steps):
            started_at = time.perf_counter()
            step()
            ops.wait()
            best[index] = min(best[index], time.perf_counter() - started_at)
    return best


def step_time_check(
    small_seconds: float, large_seconds: float, unlimited_seconds: float | None = None
) -> Check:
    detail = (
        f"{small_seconds * 1000:.2f} ms with a pool of {_SMALL_POOL_TOKENS:,} tokens, "
        f"{large_seconds * 1000:.2f} ms with one of {_LARGE_POOL_TOKENS:,}"
    )
    if unlimited_seconds is not None:
        detail += f", and {unlimited_seconds * 1000:.2f} ms for that with MLX_MAX_MB_PER_BUFFER lifted"
    if large_seconds > max(small_seconds * _SLOWER_RATIO, small_seconds + _SLOWER_SECONDS):
        remedy = (
            "A large pool slows steps here. Bound it with --kv-cache-memory; on a Mac, also try a higher "
        )
        return Check("step time", "warning", detail, remedy + "MLX_MAX_MB_PER_BUFFER.")
    return Check("step time", "ok", detail)


if __name__ == "__main__":
    unwire_at_exit(own_device := detect_device())
    for found in run_checks(own_device, Path(sys.argv[1]), "--time-kernels" in sys.argv[2:]):
        print(json.dumps(asdict(found)), flush=True)
