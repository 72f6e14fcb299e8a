"""Weights the positions of a text, whose states add up to its embedding."""

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.text.embedding import Pooling


def pooling_weights(pooling: Pooling, tokens: int) -> NDArray[np.float32]:
    positions = np.arange(1, tokens + 1, dtype=np.float64)
    weights: NDArray[np.float64] = {
        "lasttoken": positions == tokens,
        "cls": positions == 1,
        "mean": np.full(tokens, 1 / tokens),
        "mean_sqrt_len_tokens": np.full(tokens, tokens**-0.5),
        "weightedmean": positions / positions.sum(),
    }[pooling]
    return weights.astype(np.float32)
