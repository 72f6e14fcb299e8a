"""Small GGUF files, and the weights that come out of them."""

import gguf
import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.models.decoder import Decoder
from mlxserve.ops.cpu.ops import CpuOps, unavailable_reason
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.weights.loader import Loader
from tests.to_gguf import save

ALL_OPS = [MlxOps] if unavailable_reason() else [MlxOps, CpuOps]
MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
}
GRANITE = {
    "model_type": "granitemoe",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "hidden_size": 256,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}


def load(path, ops, bits=None):
    """The model, its size, and what was converted."""
    checkpoint = open_checkpoint(path)
    loader = Loader(checkpoint, ops, bits, lambda progress: None)
    model = Decoder(checkpoint.config, loader, ops, 16)
    return model, loader.loaded_bytes, loader.finish()


def floats_of(matrix):
    scales, biases = matrix.scales.astype(mx.float32), matrix.biases.astype(mx.float32)
    # On the CPU, so that comparing bit for bit with NumPy does not depend on a GPU's rounding.
    with mx.stream(mx.cpu):
        return np.array(mx.dequantize(matrix.weight, scales, biases, matrix.group_size, matrix.bits))


def decoded_tensors(path):
    """By the `gguf` package's reader and decoders."""
    return {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def rewrite(source, out, change, settings=None, architecture=None):
    """A copy whose tensors are `change(tensors)`, with `settings` for keys; None removes one.

    A quantised tensor is its bytes, and keeps its type, or is (bytes, type).
    """
    reader, settings = gguf.GGUFReader(source), settings or {}
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture := architecture or old)
    for key, field in reader.fields.items():
        key = key.replace(f"{old}.", f"{architecture}.")
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in settings:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in settings.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kinds = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    for name, tensor in change({tensor.name: tensor.data for tensor in reader.tensors}).items():
        values, kind = tensor if type(tensor) is tuple else (tensor, kinds.get(name))
        writer.add_tensor(name, values, raw_dtype=kind if values.dtype == np.uint8 else None)
    save(writer)
    return out
