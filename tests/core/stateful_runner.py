"""A simulated runner for models with a state, whose answers come from that state and must match its pages."""

import itertools
import zlib

from tests.core.simulated_runner import SimulatedRunner


class StatefulRunner(SimulatedRunner):
    """The state is the digest of every token read. Each part of a snapshot names the save that it is from."""

    _saves = itertools.count()

    def __init__(self, limits, overlaps):
        super().__init__(limits.page_tokens, overlaps)
        self._limits = limits
        self._states = {}
        self._spare = {}

    def launch(self, step):
        for id_ in step.ended:
            assert not (self._limits.private_pages and id_ in self._spare), "it was never vacated"
            del self._states[id_]
        first_chunks = {chunk.sequence_id: chunk for chunk in step.chunks}
        restored = [self._restore(start, first_chunks[start.sequence_id]) for start in step.started]
        self._pages.update(filter(None, restored))
        previous = self._results[-1] if self._results else None
        super().launch(step)
        for chunk in step.chunks:
            table, end = self._tables[chunk.sequence_id], chunk.start + chunk.count
            position, digest = self._states[chunk.sequence_id]
            digest = self._read(self._pages, table, position) if digest is None else digest
            digest = zlib.crc32(bytes(chunk.tokens or previous.tokens[chunk.sequence_id]), digest)
            assert (position, digest) == (chunk.start, self._read(self._pages, table, end))
            self._states[chunk.sequence_id] = (end, digest)
        if self._limits.private_pages:
            assert sum(len(table) for table in self._tables.values()) <= step.pool_pages

    def _restore(self, start, chunk):
        self._spare[start.sequence_id] = start.spare_pages
        if not start.snapshot:
            assert chunk.start % self._page_tokens == 0
            self._states[start.sequence_id] = (0, 0) if self._limits.has_state else (chunk.start, None)
            return None
        tail, *parts = (self._pages[page] for page in start.snapshot)
        assert len(set(parts)) <= 1, "the parts of two snapshots were mixed"
        self._states[start.sequence_id] = (chunk.start, parts[0][0] if parts else None)
        return (chunk.new_pages[chunk.start // self._page_tokens], tail) if tail[1] else None

    def save(self, sequence_id, pages):
        assert len(pages) == self._limits.snapshot_pages
        assert max(pages) < self.pool_pages
        position, digest = self._states[sequence_id]
        index, unfinished = divmod(position, self._page_tokens)
        before, held = self._pages[self._tables[sequence_id][index]] if unfinished else (0, b"")
        self._pages[pages[0]] = (before, held[:unfinished])
        self._pages |= dict.fromkeys(pages[1:], (digest, next(self._saves).to_bytes(4)))

    def vacate(self, sequence_id):
        del self._spare[sequence_id]
