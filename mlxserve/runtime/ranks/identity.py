"""Identifies what all ranks must have in common: the version, the arithmetic and the weights."""

import hashlib
import itertools
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.units import KIB, MIB
from mlxserve.core.version import __version__
from mlxserve.ops.base import dtype_name

VERSION = f"mlxserve {__version__} with MLX {mx.__version__}"  # type: ignore[attr-defined]
_SAMPLED_BYTES = 64 * MIB
_PIECE_BYTES = 4 * KIB


def arithmetic(backend: object, kv_dtype: Any) -> str:
    """Names a rank's types. Ranks that differ in them would send each other tensors of different sizes."""
    kv_type = dtype_name(kv_dtype)
    return f"{kv_type} KV on the CPU kernels" if str(backend).startswith("cpu") else f"{kv_type} on MLX"


def weights_digest(checkpoint: Checkpoint) -> str:
    """Hashes the config, every tensor's name, type and shape, and pieces from all over each tensor.

    Hashing all of a large model would make every rank read what it does not hold.
    """
    digest = hashlib.sha256(repr(checkpoint.config).encode())
    total_bytes = sum(entry.size_bytes for entry in checkpoint.tensors.values())
    stride_bytes = _PIECE_BYTES * max(total_bytes // _SAMPLED_BYTES, 1)
    for path, tensors in itertools.groupby(sorted(checkpoint.tensors.items()), lambda item: item[1].path):
        try:
            with path.open("rb", buffering=0) as file:
                for name, entry in tensors:
                    digest.update(repr((name, entry.dtype, entry.shape)).encode())
                    for offset in range(0, entry.size_bytes, stride_bytes):
                        file.seek(entry.offset_bytes + offset)
                        digest.update(file.read(min(_PIECE_BYTES, entry.size_bytes - offset)))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the disk.") from None
    return digest.hexdigest()
