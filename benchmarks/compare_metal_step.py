"""GPU dispatches and host time of one decode step of Qwen3-30B-A3B at 4 bits: ours against mlx-lm's.

python -m benchmarks.compare_metal_step [--details] [--config FILE]

It needs neither weights nor a Mac: paper_gpu.py says how it counts. Host time is that of scheduling a step
and building its graph, on this machine. It leaves out MLX's encoding, which only a Mac can do.
"""

import argparse
import collections
import functools
import importlib
import itertools
import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import gemma4_text
from mlx_lm.utils import _get_classes
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.paper_gpu import PaperGpu, blank
from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Request, Sampling
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import DeltaWeights, Matrix
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.submission import StepStyle
from mlxserve.ops.mlx.ops import MlxLinear
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.runner import PagedRunner

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
# Qwen3.6-35B-A3B.
HYBRID_CONFIG = CONFIG | {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "top-k": Sampling(temperature=0.6, top_k=20, top_p=0.95),
    "top-p": Sampling(top_p=0.95),
}
DTYPE, BITS, ROUTER_BITS, GROUP_SIZE, PAGE_TOKENS = mx.bfloat16, 4, 8, 64, 32
MAX_TOKENS = 2000
STEPS_PER_ROUND = 10

Advance = Callable[[], Any]


class BlankParameters:
    def __init__(self) -> None:
        self.arrays: list[mx.array] = []
        """Those of all the matrices."""

    def delta(self, name: str, shape: DeltaShape, eps: float) -> DeltaWeights:
        sizes = ((shape.taps, shape.channels), [shape.value_heads], [shape.value_heads], [shape.value_size])
        return DeltaWeights(shape, *(blank(each, mx.float32) for each in sizes), eps)

    def vector(self, name: str, size: int) -> mx.array:
        return blank([size], DTYPE)

    def floats(self, name: str, size: int) -> NDArray[np.float32]:
        return np.ones(size, np.float32)

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> MlxLinear:
        return self._quantised([sum(outputs.values())], inputs, BITS, bias)

    def router(self, name: str, inputs: int, experts: int, bias: bool = False) -> MlxLinear:
        return self._quantised([experts], inputs, ROUTER_BITS, bias)

    def experts(self, count: int, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> MlxLinear:
        return self._quantised([count, sum(outputs.values())], inputs, BITS, bias)

    def _quantised(self, rows: list[int], inputs: int, bits: int, bias: bool) -> MlxLinear:
        scales, biases = (blank([*rows, inputs // GROUP_SIZE], DTYPE) for _ in range(2))
        codes = blank([*rows, inputs * bits // 32], mx.uint32)
        self.arrays += (codes, scales, biases)
        return MlxLinear(
            (Matrix(codes, scales, biases, bits, GROUP_SIZE, blank(rows, DTYPE) if bias else None),)
        )


@functools.cache
def text_assets() -> TextAssets:
    tokenizer = Tokenizer(WordLevel({str(token): token for token in range(151669)}, "0"))
    return TextAssets(tokenizer, None, {}, frozenset(), Sampling())


def ours(
    gpu: PaperGpu,
    batch: int,
    depth: int,
    sampling: Sampling,
    values: Mapping[str, Any] = CONFIG,
    pool_tokens: int = 0,
    style: StepStyle | None = None,
) -> Advance:
    """The server's scheduler and runner, with the prompts already read. `style` holds from then on."""
    config, ops, parameters = parse_config(values, "the counted model"), MetalOps(DTYPE), BlankParameters()
    pages = max(batch * -(-(depth + MAX_TOKENS) // PAGE_TOKENS), pool_tokens // PAGE_TOKENS)
    model = Decoder(config, parameters, ops, PAGE_TOKENS)
    pool = KvPool(ops, model.stack.specs, pages)
    gpu.weights, gpu.pools = parameters.arrays, pool.caches
    gpu.state = lambda: list(ops.submitter.built.stage_ends) if ops.submitter.built else []
    runner = PagedRunner(model, pool, text_assets())
    limits = SchedulerConfig(
        PAGE_TOKENS, depth + MAX_TOKENS, batch, batch * depth, max_chunk_pairs=2**40, ngram_drafts=True
    )
    engine = Engine(Scheduler(limits, PagePool(pages, pages), runner.store), runner)
    for row in range(batch):
        engine.add(row, Request((row,) * depth, MAX_TOKENS, replace(sampling, seed=row)))
    while len(engine.advance()) < batch:
        pass
    ops.submitter.style = style or StepStyle(is_traced=True)
    return engine.advance


@functools.cache
def mlx_lm_model(config: str) -> nn.Module:
    # The same single dispatch. During an export, mlx-lm's shapeless one keeps the first width that it meets.
    gemma4_text.geglu = mx.compile(lambda gate, up: nn.gelu_approx(gate) * up)
    model_class, arguments = _get_classes(values := json.loads(config))
    model = model_class(arguments.from_dict(values))
    model.set_dtype(DTYPE)

    def quantised(path: str, module: nn.Module) -> Any:
        return hasattr(module, "to_quantized") and getattr(model, "quant_predicate", lambda *_: True)(
            path, module
        )

    nn.quantize(model, GROUP_SIZE, BITS, class_predicate=quantised)
    model.update(tree_map(lambda array: blank(array.shape, array.dtype), model.parameters()))
    return model


def mlx_lm(
    gpu: PaperGpu, batch: int, depth: int, sampling: Sampling, values: Mapping[str, Any] = CONFIG
) -> Advance:
    """Its leaner loop for one sequence, and its BatchGenerator for more."""
    inner, caches = mlx_lm_model(json.dumps(values)), []

    def model(tokens: mx.array, cache: list[Any]) -> mx.array:
        caches[:] = cache
        return inner(tokens, cache)

    model.layers = inner.layers
    if hasattr(inner, "make_cache"):
        model.make_cache = inner.make_cache
    gpu.state = lambda: [vars(cache) for cache in caches]
    # Anew, or its compiled functions would keep the stubs of an earlier run.
    sampler = importlib.reload(sample_utils).make_sampler(
        sampling.temperature, sampling.top_p, top_k=sampling.top_k
    )
    options = {"max_tokens": MAX_TOKENS, "sampler": sampler, "prefill_step_size": depth}
    if batch == 1:
        advance = generate_step(mx.array([1] * depth), model, **options).__next__
    else:
        generator = BatchGenerator(model, **options)
        generator.insert([[row] * depth for row in range(batch)])
        advance = generator.next_generated
    advance()
    return advance


def dispatches(side: Callable[..., Advance], *case: Any) -> collections.Counter[str]:
    """`case` is the batch, the depth, the sampling and perhaps a config."""
    gpu = PaperGpu(counting=True)

    def decode() -> None:
        advance = side(gpu, *case)
        advance()
        advance()

    gpu.run(decode)
    return gpu.dispatches


def command_buffers(pool_tokens: int, style: StepStyle) -> int:
    """Those of one of our steps, for a batch of one."""
    gpu = PaperGpu(counting=True)

    def decode() -> int:
        return gpu.command_buffers(
            ours(gpu, 1, 300, SAMPLINGS["greedy"], pool_tokens=pool_tokens, style=style)
        )

    return gpu.run(decode)


def host_seconds(rounds: int, *case: Any) -> list[float]:
    """The median of a step, ours and then mlx-lm's, in alternating rounds."""
    gpu = PaperGpu(counting=False)

    def measure() -> list[float]:
        sides = [(side(gpu, *case), gpu.state, []) for side in (ours, mlx_lm)]
        for _, (advance, gpu.state, seconds) in itertools.product(range(rounds), sides):
            for _ in range(STEPS_PER_ROUND):
                gpu.seconds, started_at = 0, time.perf_counter()
                advance()
                seconds.append(time.perf_counter() - started_at - gpu.seconds)
        return [statistics.median(seconds) for _, _, seconds in sides]

    return gpu.run(measure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--details", action="store_true", help="list the dispatches by op")
    parser.add_argument("--config", type=Path, help="another model's config.json, for the table")
    arguments = parser.parse_args()
    values = json.loads(arguments.config.read_text()) if arguments.config else CONFIG
    for style, pool_tokens in itertools.product((StepStyle(), StepStyle(1, True)), (2_000, 1_000_000)):
        count = command_buffers(pool_tokens, style)
        print(f"{count} command buffers with a pool of {pool_tokens:,} tokens, for {style}")
    print("sampling  batch  depth   dispatches: ours  mlx-lm  ratio   host ms: ours  mlx-lm  ratio")
    for name, batch, depth in itertools.product(SAMPLINGS, (1, 8), (200, 800, 8000)):
        case = (batch, depth, SAMPLINGS[name], values)
        counts = [dispatches(side, *case) for side in (ours, mlx_lm)]
        our_count, their_count = (count.total() for count in counts)
        our_ms, their_ms = (1000 * seconds for seconds in host_seconds(arguments.rounds, *case))
        print(
            f"{name:8}{batch:7}{depth:7}{our_count:19}{their_count:8}{our_count / their_count:7.2f}"
            f"{our_ms:16.2f}{their_ms:8.2f}{our_ms / their_ms:7.2f}",
            flush=True,
        )
        for count in counts if arguments.details else ():
            print("    " + ", ".join(f"{op} {number}" for op, number in count.most_common()))


if __name__ == "__main__":
    main()
