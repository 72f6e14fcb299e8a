"""Lists our Metal kernels, with one record for each.

Loading, the self-check, the timing, the choice between a kernel and its fallback, `doctor` and the tests all
go by these records, so no other file keeps a list of kernels.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mlxserve.ops.metal import checks, workloads
from mlxserve.ops.metal.decode import HEAD_SIZES, unsupported_reason
from mlxserve.ops.metal.fused import MAX_ROUTED_EXPERTS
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
    """These plain ops run where the kernel is wrong or slower. `MetalOps` overrides each of them."""
    check: checks.KernelCheck
    workload: workloads.Workload
    fits: Callable[[KernelShape], bool] = lambda shape: True
    """Whether a model of this shape can use the kernel."""
    timed_at_depths: bool = False
    """Whether its speed depends on the length of the context."""
    timed_in_prefill: bool = True
    """Whether it ever gets as many rows as a prompt has."""
    most_rows: float = math.inf
    """A step with more rows takes the fallback."""


ATTENTION = Kernel(
    "attention",
    sources=(
        KernelSource(
            "paged_decode",
            inputs=("queries", "pool", "unstored", "tables", "partitions", "page_tokens", "scale"),
            outputs=("attended", "log_sums"),
        ),
        KernelSource(
            "merge_partitions", inputs=("partials", "log_sums", "row_starts"), outputs=("attended",)
        ),
    ),
    fallbacks=(MlxOps.attend,),
    check=checks.attention,
    workload=workloads.attention,
    fits=lambda shape: not unsupported_reason(shape.query_heads, shape.kv_heads, shape.head_size),
    timed_at_depths=True,
    timed_in_prefill=False,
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
    check=checks.rotate,
    workload=workloads.rotate,
    fits=lambda shape: shape.head_size in HEAD_SIZES,
)
SWIGLU = Kernel(
    "swiglu",
    sources=(KernelSource("swiglu", inputs=("gate_up", "width"), outputs=("activated",)),),
    fallbacks=(MlxOps.swiglu,),
    check=checks.swiglu,
    workload=workloads.swiglu,
)
ROUTE = Kernel(
    "route",
    sources=(
        KernelSource("route_experts", inputs=("logits", "top_k"), outputs=("experts", "weights")),
        KernelSource("sort_pairs", inputs=("chosen", "top_k"), outputs=("experts", "tokens", "places")),
    ),
    fallbacks=(MlxOps.route,),
    check=checks.route,
    workload=workloads.route,
    fits=lambda shape: 0 < shape.top_k <= MAX_ROUTED_EXPERTS,
)
COMBINE = Kernel(
    "combine",
    sources=(
        KernelSource(
            "combine_experts", inputs=("products", "weights", "places", "residual"), outputs=("combined",)
        ),
    ),
    fallbacks=(MlxOps.combine,),
    check=checks.combine,
    workload=workloads.combine,
    fits=lambda shape: shape.experts > 0,
)
TOP_K = Kernel(
    "top_k",
    sources=(KernelSource("top_scores", inputs=("scores", "labels", "count"), outputs=("best", "tokens")),),
    fallbacks=(MlxOps.top_scores,),
    check=checks.top_k,
    workload=workloads.top_k,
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
    check=checks.delta,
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
    check=checks.delta_step,
    workload=workloads.delta_step,
    fits=lambda shape: bool(shape.delta_sizes),
    timed_in_prefill=False,
    most_rows=16,
)
_MATRICES = ("codes", "scales", "biases", "shared_codes", "shared_scales", "shared_biases")
EXPERTS = Kernel(
    "experts",
    sources=(
        KernelSource(
            "expert_gate_up",
            inputs=("x", "experts", "places", *_MATRICES, "top_k", "group_shift"),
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
    check=checks.experts,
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
    check=checks.top_p,
    workload=workloads.top_p,
    timed_in_prefill=False,
)

KERNELS = {
    kernel.name: kernel
    for kernel in (ATTENTION, ROTATE, SWIGLU, ROUTE, COMBINE, TOP_K, DELTA, DELTA_STEP, EXPERTS, TOP_P)
}


def kernel_named(name: str) -> Kernel:
    if name not in KERNELS:
        raise ValueError(f"there is no Metal kernel {name!r}; the registry has {', '.join(KERNELS)}")
    return KERNELS[name]


def usable_kernels(shape: KernelShape) -> tuple[str, ...]:
    """Return the names of the kernels that a model of this shape can use."""
    return tuple(name for name, kernel in KERNELS.items() if kernel.fits(shape))


def load_programs(kernels: Iterable[Kernel]) -> Programs:
    return {source.file: source.load() for kernel in kernels for source in kernel.sources}
