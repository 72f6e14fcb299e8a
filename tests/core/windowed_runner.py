"""A simulated runner with a second pool for sliding windows, which checks every slot that a window reads."""

import zlib
from array import array

from tests.core.simulated_runner import SimulatedRunner


class WindowPages:
    """Each slot holds the digest of all the tokens up to its own."""

    def __init__(self):
        self.pool_pages, self.slots, self.tables = 0, {}, {}

    def reserve(self, pages):
        assert pages >= self.pool_pages
        self.pool_pages = pages

    def read(self, pages):
        return [self.slots[page].tobytes() for page in pages]

    def write(self, contents):
        assert max(contents) < self.pool_pages
        self.slots |= {page: array("I", data) for page, data in contents.items()}

    def shrink(self, pages, moves):
        assert all(source >= pages > target for source, target in moves.items())
        moved = {target: self.slots[source] for source, target in moves.items() if source in self.slots}
        self.slots = {page: each for page, each in (self.slots | moved).items() if page < pages}
        self.tables = {id_: [moves.get(page, page) for page in table] for id_, table in self.tables.items()}
        self.pool_pages = min(pages, self.pool_pages)


class WindowedRunner(SimulatedRunner):
    def __init__(self, limits, overlaps, on_launch=lambda step: None):
        super().__init__(limits.page_tokens, overlaps, on_launch)
        self.window_store, self._window_tokens = WindowPages(), limits.window.tokens

    def launch(self, step):
        store, size = self.window_store, self._page_tokens
        store.reserve(step.window_pool_pages)
        super().launch(step)
        store.tables |= {start.sequence_id: [] for start in step.started}
        seen = []
        for chunk in step.chunks:
            table, end = store.tables[chunk.sequence_id], chunk.start + chunk.count
            table += chunk.new_window_pages
            for position in range(max(chunk.start + 1 - self._window_tokens, 0), end):
                page, digest = table[position // size], self._digest(chunk.sequence_id, position)
                assert page < store.pool_pages
                if position >= chunk.start:
                    store.slots.setdefault(page, array("I", [0] * size))[position % size] = digest
                seen.append((page, position % size, digest))
        assert all(store.slots[page][slot] == digest for page, slot, digest in seen), (
            "a window's page is wrong"
        )

    def _digest(self, sequence_id, position):
        index, slot = divmod(position, self._page_tokens)
        before, held = self._pages[self._tables[sequence_id][index]]
        return zlib.crc32(held[: slot + 1], before)
