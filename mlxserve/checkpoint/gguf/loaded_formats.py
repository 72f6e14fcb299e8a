"""Lists the affine format that each quantised GGML type is loaded as."""

from mlxserve.checkpoint.quantization import Affine

# Of the types whose runs of weights are merged into larger groups.
MERGED_GROUP_SIZE = 64

# An inexact format adds at most a tenth to the type's own error. Each group size divides the type's block.
LOADED_FORMATS = {
    "Q4_0": Affine(4, 32),
    "Q4_1": Affine(4, 32),
    "Q4_K": Affine(4, 32),
    "Q5_0": Affine(5, 32),
    "Q5_1": Affine(5, 32),
    "Q5_K": Affine(5, 32),
    "Q8_0": Affine(8, 32),
    "IQ4_NL": Affine(8, 32),
    "MXFP4": Affine(5, 32),
    "TQ1_0": Affine(2, 128),
    "TQ2_0": Affine(2, 128),
    "Q6_K": Affine(8, MERGED_GROUP_SIZE),
    "Q3_K": Affine(6, MERGED_GROUP_SIZE),
    "IQ4_XS": Affine(6, MERGED_GROUP_SIZE),
    "NVFP4": Affine(6, 64),
    "IQ3_S": Affine(5, 64),
    "IQ3_XXS": Affine(5, 64),
    "Q2_K": Affine(4, 64),
    "IQ2_S": Affine(4, 64),
    "IQ2_XS": Affine(4, 64),
    "IQ2_XXS": Affine(4, 64),
    "IQ1_M": Affine(3, 64),
    "IQ1_S": Affine(3, 64),
}
