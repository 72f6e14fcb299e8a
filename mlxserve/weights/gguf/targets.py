"""How each quantised GGML type is turned into its affine format."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.weights.gguf import blocks
from mlxserve.weights.gguf.bits import Bytes
from mlxserve.weights.gguf.blocks import Groups


@dataclass(frozen=True)
class Target:
    bits: int
    group_size: int
    unpack: Callable[[Bytes], Groups] | None = None
    """None for a type that is decoded to floats and quantised again."""
    exact: bool = False


_EXACT = {
    "Q4_0": blocks.q4_0,
    "Q4_1": blocks.q4_1,
    "Q4_K": blocks.q4_k,
    "Q5_0": blocks.q5_0,
    "Q5_1": blocks.q5_1,
    "Q5_K": blocks.q5_k,
    "Q8_0": blocks.q8_0,
    "IQ4_NL": blocks.iq4_nl,
    "MXFP4": blocks.mxfp4,
    "TQ1_0": blocks.tq1_0,
    "TQ2_0": blocks.tq2_0,
}
_MERGED = {
    "Q6_K": blocks.q6_k,
    "Q3_K": blocks.q3_k,
    "IQ4_XS": blocks.iq4_xs,
}

TARGETS = {
    kind: Target(form.bits, form.group_size, (_EXACT | _MERGED).get(kind), exact=kind in _EXACT)
    for kind, form in LOADED_FORMATS.items()
}
