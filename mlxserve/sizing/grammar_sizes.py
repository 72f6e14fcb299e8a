"""Works out the memory that an engine holds for grammars."""

from mlxserve.core.memory.budget import present_limit_bytes
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import MIB

# llguidance's index of the vocabulary, measured with 49,152 and 151,936 tokens. Above this share of the
# limit it is not built at the start, but for the requests that need it.
_INDEX_BYTES_PER_TOKEN, _STANDING_INDEX_SHARE = 960, 1 / 32
# Building it takes more than it keeps, but at the start the scratch and the pool are still unused.
_KEPT_INDEX_BYTES_PER_TOKEN = 770
_GRAMMARS_SHARE, _LEAST_GRAMMARS_BYTES, _MOST_GRAMMARS_BYTES = 1 / 256, 4 * MIB, 64 * MIB


def grammar_index_bytes(vocab_size: int) -> int:
    return _INDEX_BYTES_PER_TOKEN * vocab_size


def has_standing_index(vocab_size: int, limit_bytes: int) -> bool:
    """Return whether the index that grammars need is built at the start, and counted in the process."""
    return grammar_index_bytes(vocab_size) <= _STANDING_INDEX_SHARE * limit_bytes


def grammar_room_bytes(limit_bytes: int) -> int:
    """Return what an engine always holds for grammars. It reserves any more in the ledger."""
    return min(max(int(_GRAMMARS_SHARE * limit_bytes), _LEAST_GRAMMARS_BYTES), _MOST_GRAMMARS_BYTES)


def standing_grammar_bytes(vocab_size: int, settings: EngineSettings, device: DeviceInfo) -> int:
    limit_bytes = present_limit_bytes(device.limit_bytes, settings.memory)
    index_bytes = (
        _KEPT_INDEX_BYTES_PER_TOKEN * vocab_size if has_standing_index(vocab_size, limit_bytes) else 0
    )
    return index_bytes + grammar_room_bytes(limit_bytes)
