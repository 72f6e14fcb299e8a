"""The affine format that each quantised GGML type is loaded as."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.weights.gguf import blocks
from mlxserve.weights.gguf.bits import Bytes
from mlxserve.weights.gguf.blocks import MERGED_GROUP_SIZE, Groups


@dataclass(frozen=True)
class Target:
    bits: int
    group_size: int
    unpack: Callable[[Bytes], Groups] | None = None
    """None for a type that is decoded to floats and quantised again."""
    exact: bool = False


# An inexact target adds at most a tenth to the type's own error. Each group size divides the type's block.
TARGETS = {
    "Q4_0": Target(4, 32, blocks.q4_0, exact=True),
    "Q4_1": Target(4, 32, blocks.q4_1, exact=True),
    "Q4_K": Target(4, 32, blocks.q4_k, exact=True),
    "Q5_0": Target(5, 32, blocks.q5_0, exact=True),
    "Q5_1": Target(5, 32, blocks.q5_1, exact=True),
    "Q5_K": Target(5, 32, blocks.q5_k, exact=True),
    "Q8_0": Target(8, 32, blocks.q8_0, exact=True),
    "IQ4_NL": Target(8, 32, blocks.iq4_nl, exact=True),
    "MXFP4": Target(5, 32, blocks.mxfp4, exact=True),
    "TQ1_0": Target(2, 128, blocks.tq1_0, exact=True),
    "TQ2_0": Target(2, 128, blocks.tq2_0, exact=True),
    "Q6_K": Target(8, MERGED_GROUP_SIZE, blocks.q6_k),
    "Q3_K": Target(6, MERGED_GROUP_SIZE, blocks.q3_k),
    "IQ4_XS": Target(6, MERGED_GROUP_SIZE, blocks.iq4_xs),
    "NVFP4": Target(6, 64),
    "IQ3_S": Target(5, 64),
    "IQ3_XXS": Target(5, 64),
    "Q2_K": Target(4, 64),
    "IQ2_S": Target(4, 64),
    "IQ2_XS": Target(4, 64),
    "IQ2_XXS": Target(4, 64),
    "IQ1_M": Target(3, 64),
    "IQ1_S": Target(3, 64),
}
