"""The gated delta layer in float64 NumPy, one token at a time."""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def plain_delta(mixed, weights):
    shape, mixed = weights.shape, mixed.astype(np.float64)
    ends = np.cumsum([shape.channels, shape.values, shape.value_heads])
    channels, gates, betas, alphas = np.split(mixed, ends, axis=1)
    padded = np.pad(channels, ((shape.taps - 1, 0), (0, 0)))
    summed = sum(padded[tap : tap + len(mixed)] * weights.convolution[tap] for tap in range(shape.taps))
    heads, values = np.split(summed * sigmoid(summed), [2 * shape.keys], axis=1)
    heads = heads.reshape(len(mixed), 2, shape.key_heads, -1).repeat(shape.value_heads // shape.key_heads, 2)
    heads /= np.sqrt(np.square(heads).sum(-1, keepdims=True) + 1e-6)
    decays = np.exp(weights.log_decay * np.logaddexp(0, alphas + weights.step_bias))
    state, answers = np.zeros((shape.value_heads, shape.value_size, shape.key_size)), []
    for (query, key), value, decay, rate in zip(heads, values, decays, sigmoid(betas), strict=True):
        state *= decay[:, None, None]
        missing = value.reshape(shape.value_heads, -1) - np.einsum("hvk,hk->hv", state, key)
        state += np.einsum("h,hv,hk->hvk", rate, missing, key)
        answers.append(np.einsum("hvk,hk->hv", state, query) / np.sqrt(shape.key_size))
    normed = answers / np.sqrt(np.square(answers).mean(-1, keepdims=True) + weights.eps) * weights.norm
    return normed.reshape(len(mixed), -1) * gates * sigmoid(gates)
