"""Faults to plant in the kernels, in this process or in the self-check's child."""

import re
from dataclasses import dataclass
from importlib import resources

import mlx.core as mx

from tests.emulator import metal_kernel

KERNEL_SOURCES = {
    file.name.removesuffix(".metal"): file.read_text()
    for file in sorted(resources.files("mlxserve.metal_kernels").iterdir(), key=str)
    if file.name.endswith(".metal")
}


@dataclass(frozen=True)
class Fault:
    kernel: str
    old: str
    new: str
    undefined_on_gpu: bool = False
    """A race or a stray access, which a real GPU may hide, or may punish beyond this process."""


FAULTS = {
    "no rescaling": Fault("paged_decode", "sum *= shrink;", ""),
    "mask one short": Fault("paged_decode", "token + 1 > last_token", "token > last_token"),
    "reads unused slots": Fault("paged_decode", "min(token, last_token)", "token"),
    "ignores the offset in a page": Fault("paged_decode", " + tile % page_tokens", ""),
    "values are keys": Fault("paged_decode", "keys + kv_heads * HEAD_STRIDE", "keys"),
    "wrong logarithm": Fault("paged_decode", "metal::log2", "metal::log"),
    "writes padding heads": Fault("paged_decode", " && cell.row < head_count", "", undefined_on_gpu=True),
    "unweighted": Fault("merge_partitions", "weight * partials", "partials"),
    "drops a partition": Fault("merge_partitions", "row_starts[row + 1]", "row_starts[row + 1] - 1"),
    "sums one lane": Fault("merge_partitions", "sum = simd_sum(sum);", ""),
} | {
    f"no barrier {number} in {kernel}": Fault(kernel, barrier, "", undefined_on_gpu=True)
    for kernel, source in KERNEL_SOURCES.items()
    for number, barrier in enumerate(re.findall(r"threadgroup_barrier.*", source), 1)
}

working_kernel = mx.fast.metal_kernel if mx.metal.is_available() else metal_kernel


def with_fault(fault):
    """A metal_kernel that plants `fault` in the source it is given."""

    def faulty_kernel(*, name, header, source, **names):
        if name == fault.kernel:
            header, source = (text.replace(fault.old, fault.new) for text in (header, source))
        return working_kernel(name=name, header=header, source=source, **names)

    return faulty_kernel
