"""Works out the memory that a vision tower will need, before its weights are read and without MLX."""

from dataclasses import dataclass, replace

from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.checkpoint.vision.config import CHANNELS, TowerCheckpoint, TowerConfig
from mlxserve.core.scheduler.config import TOWER_BLOCK_PATCHES, TowerLimits
from mlxserve.sizing.scratch_sizes import FUSED_HEAD_SIZES
from mlxserve.sizing.weight_sizes import Loading, Stored, loaded_bytes

# The encodings of a few images, which spare the tower when a prompt changes before them.
_LEAST_CACHE_TOKENS = 4096
# In one layer, a patch has about this many copies of the hidden state, and of the MLP's inner one.
_HIDDEN_COPIES, _WIDTH_COPIES = 14, 3


@dataclass(frozen=True)
class TowerSizes:
    """Gives the memory of a tower, and the limits that the figures allow for."""

    weights_bytes: int
    layer_bytes: int
    """The scratch of one layer on the largest tile. The decoder does not run meanwhile."""
    held_bytes: int
    """The cache of encodings, and an unfinished tile between steps."""
    limits: TowerLimits


def tower_sizes(tower: TowerCheckpoint, loading: Loading, is_gpu: bool, step_tokens: int) -> TowerSizes:
    config, tile_tokens = tower.config, tower.config.images.tile_tokens
    hidden, patches = config.hidden_size, tile_tokens * config.merge**2
    on_kernels = loading.keeps_float_types
    element_bytes = FLOAT32_BYTES if on_kernels else loading.element_bytes
    layer_bytes = patches * (_HIDDEN_COPIES * hidden + _WIDTH_COPIES * config.width) * element_bytes
    # The pixels come as bytes, and are then normalised.
    layer_bytes += patches * config.patch_pixels**2 * CHANNELS * (2 + 2 * FLOAT32_BYTES)
    if not on_kernels and not (is_gpu and config.head_size in FUSED_HEAD_SIZES):
        layer_bytes += 2 * config.heads * patches * min(patches, TOWER_BLOCK_PATCHES) * element_bytes
    cache_tokens = max(2 * tile_tokens, _LEAST_CACHE_TOKENS)
    # A step copies its rows of the encodings, and spreads those of the deepstack over all its rows.
    held_bytes = (cache_tokens + tile_tokens + 2 * step_tokens) * config.encoding_size * element_bytes
    # Between two blocks there are a layer's input, output, queries, keys and values. CPU kernels pad heads.
    held_bytes += patches * (
        (6 if on_kernels else 5) * hidden * element_bytes + 2 * config.head_size * FLOAT32_BYTES
    )
    stored = _described_tensors(config)
    if tower.tensors is not None:
        stored = {name: Stored(entry.dtype, entry.shape) for name, entry in tower.tensors.items()}
    return TowerSizes(
        loaded_bytes(stored, replace(loading, quantize_bits=None)),
        layer_bytes,
        held_bytes,
        TowerLimits(
            config.layers,
            tile_tokens,
            cache_tokens,
            even_tokens=max((2 * hidden + config.width) // config.merge**2, 1),
            whole_tiles=config.sees_ahead != "never",
            token_patches=config.merge**2,
        ),
    )


def _described_tensors(config: TowerConfig) -> dict[str, Stored]:
    hidden, merged = config.hidden_size, config.merged_size
    layer = 4 * hidden + (3 if config.has_sandwich_layers else 2) * config.width
    positions = (2 if config.has_sandwich_layers else config.table_side) * config.table_side
    projector = {
        "average": (config.output_size, hidden),
        "shuffle": (config.output_size, merged),
        "mlp": ((1 + len(config.deepstack_layers)) * (merged + config.output_size), merged),
    }
    rows = config.layers * layer + positions + 2 * config.patch_pixels**2 * CHANNELS
    return {"v": Stored("BF16", (rows, hidden)), "mm": Stored("BF16", projector[config.projector])}
