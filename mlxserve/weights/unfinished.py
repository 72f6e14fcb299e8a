"""Recognises a download that stopped in a file of full length, whose unwritten part reads as zeros."""

from pathlib import Path

import mlx.core as mx

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.encoder import EncoderCheckpoint
from mlxserve.checkpoint.opening import CompatCheckpoint
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

# Intact matrices may end in rows of zeros, as padding or for unused tokens, but far fewer than this.
_DAMAGED_SHARE = 0.25
# A layer that was added to a trained model starts out with these at zero.
_MAY_BE_ZERO = ("o_proj", "down_proj", "attn_output", "ffn_down", "out_proj", "ssm_out")


def require_written_norm(origin: Path, name: str, norm: mx.array) -> None:
    if not mx.any(norm != 0).item():
        raise _unfinished(origin, f"{name} is all zeros")


def require_written_ends(checkpoint: Checkpoint | CompatCheckpoint | EncoderCheckpoint) -> None:
    """Not every file has a norm near its end: the output matrix often has a shard to itself."""
    in_order = sorted(checkpoint.tensors.items(), key=lambda item: item[1].offset_bytes)
    for name, entry in {entry.path: (name, entry) for name, entry in in_order}.values():
        if len(entry.shape) > 1 and not any(part in name for part in _MAY_BE_ZERO) and _ends_in_zeros(entry):
            raise _unfinished(entry.path, f"its last tensor, {name}, ends in a long run of zeros")


def _ends_in_zeros(entry: TensorEntry) -> bool:
    tail_bytes = int(entry.size_bytes * _DAMAGED_SHARE)
    try:
        with entry.path.open("rb") as file:
            file.seek(entry.offset_bytes + entry.size_bytes - tail_bytes)
            pieces = (file.read(min(MIB, left_bytes)) for left_bytes in range(tail_bytes, 0, -MIB))
            return tail_bytes > 0 and all(piece and not piece.strip(b"\0") for piece in pieces)
    except OSError as error:
        raise UserError(f"Cannot read {entry.path}: {error.strerror}. Check the disk.") from None


def _unfinished(path: Path, sign: str) -> UserError:
    return UserError(f"{path}: {sign}, so the download is incomplete. Let it finish, or download it again.")
