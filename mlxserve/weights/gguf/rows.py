"""Reads rows of a GGUF tensor a band at a time, on several threads."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.gguf.loaded_formats import block_size
from mlxserve.core.errors import UserError
from mlxserve.core.units import ceil_div
from mlxserve.ops.cpu.threads import usable_threads
from mlxserve.weights.gguf.bits import Bytes

# A band stays in the cache, yet NumPy's calls on it are long enough to be worth releasing the GIL for.
_BAND_WEIGHTS = 2**19
_MOST_THREADS = 8

T = TypeVar("T")


@dataclass(frozen=True)
class TensorRows:
    """Names some rows of a tensor, in the order wanted, counting through all the experts of a stack."""

    name: str
    entry: TensorEntry
    indices: NDArray[np.intp]
    width: int
    first_column: int = 0
    whole_width: int | None = None
    """Of the rows in the file, if `width` is only a part of them."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.entry.dtype]

    @property
    def block_bytes(self) -> int:
        return block_size(self.entry.dtype)[1]

    @property
    def row_bytes(self) -> int:
        return self._bytes_of(self.width)

    def covering(self, columns: range) -> "TensorRows":
        """Return only the blocks that hold these columns."""
        block = block_size(self.entry.dtype)[0]
        first, end = columns.start // block * block, ceil_div(columns.stop, block) * block
        return replace(self, width=end - first, first_column=first, whole_width=self.width)

    def _bytes_of(self, columns: int) -> int:
        return columns // block_size(self.entry.dtype)[0] * self.block_bytes

    def map(self, work: Callable[[slice, Bytes], T], band_weights: int = 0) -> Iterator[T]:
        """`work(band, its bytes)` for each band, in order. Few results ever wait for the caller."""

        def run(band: slice) -> T:
            # Damaged blocks overflow. The caller reports that, from the values that come out.
            with np.errstate(all="ignore"):
                return work(band, self._read(band))

        band_rows = max((band_weights or _BAND_WEIGHTS) // self.width, 1)
        pending: deque[Future[T]] = deque()
        with ThreadPoolExecutor(_threads()) as pool:
            for first in range(0, len(self), band_rows):
                pending.append(pool.submit(run, slice(first, first + band_rows)))
                if len(pending) > _threads():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def for_each(self, work: Callable[[slice, Bytes], None], band_weights: int = 0) -> None:
        deque(self.map(work, band_weights), maxlen=0)

    def _read(self, band: slice) -> Bytes:
        # Not through mmap, whose pages would count against the process until the load ends.
        indices = self.indices[band]
        first = int(indices.min())
        whole_bytes, skipped_bytes = map(self._bytes_of, (self.whole_width or self.width, self.first_column))
        data = np.empty((int(indices.max()) + 1 - first, whole_bytes), np.uint8)
        try:
            with self.entry.path.open("rb") as file:
                file.seek(self.entry.offset_bytes + first * whole_bytes)
                read_bytes = file.readinto(data.data)
        except OSError as error:
            raise UserError(f"Cannot read {self.entry.path}: {error.strerror}. Check the disk.") from None
        if read_bytes != data.nbytes:
            raise UserError(f"{self.entry.path} ends inside the tensor {self.name}. Download it again.")
        data = np.ascontiguousarray(data[:, skipped_bytes : skipped_bytes + self.row_bytes])
        return data if (np.diff(indices) == 1).all() else data[indices - first]


@functools.cache
def _threads() -> int:
    return min(usable_threads(), _MOST_THREADS)
