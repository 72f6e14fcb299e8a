"""Lists the quantised GGML types that our kernels read, and the format of MLX's that each can become."""

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from mlxserve.checkpoint.quantization import FP4_FORMATS, MlxFormat

# Of the types whose runs of weights are merged into larger groups.
MERGED_GROUP_SIZE = 64

# An inexact format adds at most a tenth to the type's own error. Each group size divides the type's block.
LOADED_FORMATS = {
    "Q4_0": MlxFormat(4, 32),
    "Q4_1": MlxFormat(4, 32),
    "Q4_K": MlxFormat(4, 32),
    "Q5_0": MlxFormat(5, 32),
    "Q5_1": MlxFormat(5, 32),
    "Q5_K": MlxFormat(5, 32),
    "Q8_0": MlxFormat(8, 32),
    "IQ4_NL": MlxFormat(8, 32),
    "MXFP4": FP4_FORMATS["mxfp4"],
    "TQ1_0": MlxFormat(2, 128),
    "TQ2_0": MlxFormat(2, 128),
    "Q6_K": MlxFormat(8, MERGED_GROUP_SIZE),
    "Q3_K": MlxFormat(6, MERGED_GROUP_SIZE),
    "IQ4_XS": MlxFormat(6, MERGED_GROUP_SIZE),
    "NVFP4": MlxFormat(6, 64),
    "IQ3_S": MlxFormat(5, 64),
    "IQ3_XXS": MlxFormat(5, 64),
    "Q2_K": MlxFormat(4, 64),
    "IQ2_S": MlxFormat(4, 64),
    "IQ2_XS": MlxFormat(4, 64),
    "IQ2_XXS": MlxFormat(4, 64),
    "IQ1_M": MlxFormat(3, 64),
    "IQ1_S": MlxFormat(3, 64),
}

# MXFP4 is missing because MLX has it at the same size.
BLOCK_TYPES = tuple(kind for kind in LOADED_FORMATS if kind not in ("MXFP4", "NVFP4", "TQ1_0", "TQ2_0"))
"""Our kernels read these as they are in the file."""
REPACKABLE_TYPES = frozenset({"Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q8_0", "IQ4_NL"})
"""Of those, these keep their codes in MLX's format."""


def block_size(kind: str) -> tuple[int, int]:
    """Return the weights in one block of a type, and its bytes."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
