"""A small random model in the real engine, for checking a machine that has no model yet."""

from collections.abc import Callable, Mapping

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mlxserve.checkpoint.config import parse_config
from mlxserve.checkpoint.text_assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.limits import Limits
from mlxserve.core.pages import PagePool
from mlxserve.core.request import Sampling
from mlxserve.core.scheduler import Scheduler
from mlxserve.models.decoder import Decoder, attention_spec
from mlxserve.ops.base import Linear, Matrix, Ops, Tensor
from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.paged_runner import PagedRunner

# Qwen3's attention, on as little else as will do.
CONFIG = parse_config(
    {
        "model_type": "qwen3",
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 256,
    },
    "the probe model",
)
SPEC = attention_spec(CONFIG, page_tokens=32)
STEP_TOKENS = 13
_GROUP_SIZE = 64


class _RandomParameters:
    """The same weights for every implementation of the ops."""

    def __init__(self, ops: Ops, bits: int | None) -> None:
        self._ops = ops
        self._bits = bits
        self._rng = np.random.default_rng(0)

    def vector(self, name: str, size: int) -> Tensor:
        return self._ops.load_vector(mx.array(self._rng.uniform(0.5, 1.5, size).astype(np.float32)))

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        shape = (sum(outputs.values()), inputs)
        weight = mx.array(self._rng.standard_normal(shape, np.float32) * inputs**-0.5)
        if self._bits is None:
            return self._ops.load_linear([Matrix(weight)])
        codes, scales, biases = mx.quantize(weight, _GROUP_SIZE, self._bits)
        return self._ops.load_linear([Matrix(codes, scales, biases, self._bits, _GROUP_SIZE)])

    def router(self, name: str, inputs: int, experts: int) -> Linear:
        raise NotImplementedError("the probe model is dense")

    def experts(self, count: int, inputs: int, outputs: Mapping[str, int]) -> Linear:
        raise NotImplementedError("the probe model is dense")


def probe_engine(
    ops: Ops, pool_tokens: int, bits: int | None = None, wire: Callable[[], None] = lambda: None
) -> Engine:
    model = Decoder(CONFIG, _RandomParameters(ops, bits), ops)
    tokenizer = Tokenizer(WordLevel({str(token): token for token in range(CONFIG.vocab_size)}, "0"))
    text = TextAssets(tokenizer, None, {}, frozenset(), Sampling())
    pages = pool_tokens // SPEC.page_tokens
    limits = Limits(SPEC.page_tokens, CONFIG.max_position_embeddings, 1, STEP_TOKENS)
    runner = PagedRunner(model, KvPool(ops, SPEC, CONFIG.layers, pages, wire), text)
    return Engine(Scheduler(limits, PagePool(pages, pages), runner.store), runner)
