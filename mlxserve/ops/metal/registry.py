"""Lists our Metal kernels, with one record for each.

Loading, the self-check, the timing, the choice between a kernel and its fallback, `doctor` and the tests all
go by these records, so no other file keeps a list of kernels.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES, REPACKABLE_TYPES
from mlxserve.ops.base import AttentionSpec
from mlxserve.ops.metal import workloads
from mlxserve.ops.metal.checks import attention, blocks, feed_forward, recurrence, sampling
from mlxserve.ops.metal.checks.case import KernelCheck
from mlxserve.ops.metal.decode import HEAD_SIZES, is_wide, unsupported_reason
from mlxserve.ops.metal.fused import MAX_ROUTED_EXPERTS, takes_sigmoid
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import KernelSource, Programs
from mlxserve.ops.mlx.ops import MlxOps


@dataclass(frozen=True, eq=False)
class Kernel:
    """Describes one or more .metal files that are checked, timed and chosen together."""

    name: str
    """Logs, `doctor` and the stored timings show this."""
    sources: tuple[KernelSource, ...]
    fallbacks: tuple[Callable[..., object], ...]
    """These plain ops run where the kernel is wrong or slower. `MetalOps` overrides each of them.

    A kernel for GGUF's blocks has none. In its place, the loader converts them for MLX's own products.
    """
    check: KernelCheck
    workload: workloads.Workload
    fits: Callable[[KernelShape], bool] = lambda shape: True
    """Whether a model of this shape can use the kernel."""
    timed_at_depths: bool = False
    """Whether its speed depends on the length of the context."""
    timed_in_prefill: bool = True
    """Whether it ever gets as many rows as a prompt has."""
    most_rows: float = math.inf
    """A step with more rows takes the fallback."""
    is_timed: bool = True
    """Whether it could give way for being slower."""


def can_rotate(spec: AttentionSpec) -> bool:
    """Tell whether the kernel for this kind of attention can prepare its heads."""
    return not unsupported_reason(spec) if spec.latent_size else spec.head_size in HEAD_SIZES


_DECODE_INPUTS = ("queries", "pool", "unstored", "tables", "partitions", "page_tokens", "scale")
_MERGE = KernelSource(
    "merge_partitions", inputs=("partials", "log_sums", "row_starts"), outputs=("attended",)
)
ATTENTION = Kernel(
    "attention",
    sources=(
        KernelSource("paged_decode", inputs=(*_DECODE_INPUTS, "sinks"), outputs=("attended", "log_sums")),
        _MERGE,
    ),
    fallbacks=(MlxOps.attend,),
    check=attention.attention,
    workload=workloads.attention,
    fits=lambda shape: not unsupported_reason(shape.spec) and not is_wide(shape.spec),
    timed_at_depths=True,
    timed_in_prefill=False,
)
WIDE_ATTENTION = replace(
    ATTENTION,
    name="wide_attention",
    sources=(KernelSource("wide_decode", inputs=_DECODE_INPUTS, outputs=("attended", "log_sums")), _MERGE),
    fits=lambda shape: not unsupported_reason(shape.spec) and is_wide(shape.spec),
)
ROTATE = Kernel(
    "rotate",
    sources=(
        KernelSource(
            "rotate_heads",
            inputs=("qkv", "rotations", "query_norm", "key_norm", "eps", "query_heads"),
            outputs=("queries", "entries"),
        ),
    ),
    fallbacks=(MlxOps.rotate,),
    check=attention.rotate,
    workload=workloads.rotate,
    fits=lambda shape: can_rotate(shape.spec) and not shape.latent_size,
)
ROTATE_LATENTS = Kernel(
    "rotate_latents",
    sources=(
        KernelSource(
            "rotate_latents",
            inputs=("plain", "rotary", "kv", "norm", "rotations", "eps"),
            outputs=("queries", "entries"),
        ),
    ),
    fallbacks=(MlxOps.rotate_latents,),
    check=attention.rotate_latents,
    workload=workloads.rotate_latents,
    fits=lambda shape: can_rotate(shape.spec) and shape.latent_size > 0,
)
ADD_NORM = Kernel(
    "add_norm",
    sources=(
        KernelSource("add_norm", inputs=("x", "weight", "residual", "factor", "eps"), outputs=("out",)),
    ),
    fallbacks=(MlxOps.add_norm,),
    check=feed_forward.add_norm,
    workload=workloads.add_norm,
    fits=lambda shape: shape.norms_outputs,
)
SWIGLU = Kernel(
    "swiglu",
    sources=(KernelSource("swiglu", inputs=("gate_up", "ups", "rule", "width"), outputs=("activated",)),),
    fallbacks=(MlxOps.swiglu,),
    check=feed_forward.swiglu,
    workload=workloads.swiglu,
    fits=lambda shape: shape.mlp_width > 0,
)
_SORT = KernelSource("sort_pairs", inputs=("chosen", "top_k"), outputs=("experts", "tokens", "places"))
ROUTE = Kernel(
    "route",
    sources=(
        KernelSource("route_experts", inputs=("logits", "scales", "top_k"), outputs=("experts", "weights")),
        _SORT,
    ),
    fallbacks=(MlxOps.route,),
    check=feed_forward.route,
    workload=workloads.route,
    fits=lambda shape: 0 < shape.top_k <= MAX_ROUTED_EXPERTS and not shape.sigmoid_groups,
)
ROUTE_SIGMOID = Kernel(
    "route_sigmoid",
    sources=(
        KernelSource(
            "route_sigmoid", inputs=("logits", "bias", "top_k", "scale"), outputs=("experts", "weights")
        ),
        _SORT,
    ),
    fallbacks=(MlxOps.route_sigmoid,),
    check=feed_forward.route_sigmoid,
    workload=workloads.route,
    fits=lambda shape: (
        shape.sigmoid_groups > 0 and takes_sigmoid(shape.experts, shape.top_k, shape.sigmoid_groups)
    ),
)
COMBINE = Kernel(
    "combine",
    sources=(
        KernelSource(
            "combine_experts", inputs=("products", "weights", "places", "residual"), outputs=("combined",)
        ),
    ),
    fallbacks=(MlxOps.combine,),
    check=feed_forward.combine,
    workload=workloads.combine,
    fits=lambda shape: shape.experts > 0,
)
TOP_K = Kernel(
    "top_k",
    sources=(KernelSource("top_scores", inputs=("scores", "labels", "count"), outputs=("best", "tokens")),),
    fallbacks=(MlxOps.top_scores,),
    check=sampling.top_k,
    workload=workloads.top_k,
    fits=lambda shape: shape.vocab_size > 0,
    timed_in_prefill=False,
)
DELTA = Kernel(
    "delta",
    sources=(
        KernelSource(
            "delta_inputs",
            inputs=("mixed", "history", "convolution", "log_decay", "step_bias"),
            outputs=("queries", "keys", "values", "decays", "rates", "next_history"),
        ),
        KernelSource(
            "gated_norm", inputs=("answers", "mixed", "norm", "first_gate", "eps"), outputs=("gated",)
        ),
    ),
    fallbacks=(MlxOps.convolve, MlxOps.gated_norm),
    check=recurrence.delta,
    workload=workloads.delta,
    fits=lambda shape: bool(shape.delta_sizes),
)
DELTA_STEP = Kernel(
    "delta_step",
    sources=(
        KernelSource(
            "delta_step",
            inputs=("mixed", "memory", "history", "convolution", "log_decay", "step_bias", "norm", "eps"),
            outputs=("gated", "next_memory", "next_history"),
        ),
    ),
    fallbacks=(MlxOps.recur,),
    check=recurrence.delta_step,
    workload=workloads.delta_step,
    fits=lambda shape: bool(shape.delta_sizes),
    timed_in_prefill=False,
    most_rows=16,
)
_MATRICES = ("codes", "scales", "biases", "shared_codes", "shared_scales", "shared_biases", "offsets")
EXPERTS = Kernel(
    "experts",
    sources=(
        KernelSource(
            "expert_gate_up",
            inputs=("x", "experts", "places", *_MATRICES, "rule", "top_k", "group_shift"),
            outputs=("activated",),
        ),
        KernelSource(
            "expert_down",
            inputs=(
                "activated",
                "experts",
                "places",
                "weights",
                *_MATRICES,
                "shared_gates",
                "residual",
                "group_shift",
            ),
            outputs=("out",),
        ),
    ),
    fallbacks=(MlxOps.experts,),
    check=feed_forward.experts,
    workload=workloads.experts,
    fits=lambda shape: shape.experts > 0,
    timed_in_prefill=False,
    # Each token reads its experts anew. In a larger step so many share one that MLX's products are better.
    most_rows=16,
)
TOP_P = Kernel(
    "top_p",
    sources=(KernelSource("top_p_floor", inputs=("weights", "shares"), outputs=("floors",)),),
    fallbacks=(MlxOps.top_p_floor,),
    check=sampling.top_p,
    workload=workloads.top_p,
    fits=lambda shape: shape.vocab_size > 0,
    timed_in_prefill=False,
)
_BLOCK_INPUTS = ("x", "weight", "codebook", "sources", "experts")
_BLOCK_SOURCES = (
    KernelSource("block_rows", inputs=("weight", "codebook", "tokens"), outputs=("out",)),
    KernelSource("block_product", inputs=_BLOCK_INPUTS, outputs=("out",)),
    KernelSource("block_tiles", inputs=_BLOCK_INPUTS, outputs=("out",)),
)


def _block_kernel(kind: str) -> Kernel:
    """Each of GGUF's types has a record under its own name, so that one which fails takes no other along."""
    return Kernel(
        kind,
        sources=_BLOCK_SOURCES,
        fallbacks=(),
        check=functools.partial(blocks.check, kind),
        workload=functools.partial(workloads.block_product, kind),
        fits=lambda shape: kind in shape.block_types.split(),
        is_timed=kind in REPACKABLE_TYPES,
    )


KERNELS = {
    kernel.name: kernel
    for kernel in (
        ATTENTION,
        ROTATE,
        SWIGLU,
        ROUTE,
        COMBINE,
        TOP_K,
        DELTA,
        DELTA_STEP,
        EXPERTS,
        TOP_P,
        WIDE_ATTENTION,
        ROTATE_LATENTS,
        ADD_NORM,
        ROUTE_SIGMOID,
        *map(_block_kernel, BLOCK_TYPES),
    )
}


def kernel_named(name: str) -> Kernel:
    if name not in KERNELS:
        raise ValueError(f"there is no Metal kernel {name!r}; the registry has {', '.join(KERNELS)}")
    return KERNELS[name]


def usable_kernels(shape: KernelShape) -> tuple[str, ...]:
    """Return the names of the kernels that a model of this shape can use."""
    return tuple(name for name, kernel in KERNELS.items() if kernel.fits(shape))


def share_out(shapes: Iterable[KernelShape]) -> dict[KernelShape, tuple[str, ...]]:
    """Give each kernel to the first of these shapes that can use it."""
    shares: dict[KernelShape, tuple[str, ...]] = {}
    for shape in shapes:
        shares[shape] = tuple(
            name for name in usable_kernels(shape) if not any(name in each for each in shares.values())
        )
    return shares


def load_programs(kernels: Iterable[Kernel]) -> Programs:
    sources = {source for kernel in kernels for source in kernel.sources}
    return {source.file: source.load() for source in sources}
