"""A runner that keeps tokens where a real one keeps KV, so that a wrong page gives a wrong answer."""

import zlib
from collections import deque

from mlxserve.core.request import Logprob
from mlxserve.core.step import StepResult

VOCAB_SIZE = 7


def expected_tokens(request, max_model_len):
    tokens, digest = [], zlib.crc32(bytes(request.prompt))
    while len(tokens) < min(request.max_tokens, max_model_len - len(request.prompt)):
        tokens.append(digest % VOCAB_SIZE)
        digest = zlib.crc32(bytes(tokens[-1:]), digest)
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


class SimulatedRunner:
    """A page holds its tokens and, like real KV, depends on all before it: (digest of those, tokens)."""

    def __init__(self, page_tokens, overlaps, on_launch=lambda step: None):
        self.overlaps = overlaps
        self.steps = []
        self.calls = []
        self.pool_pages = 0
        self._on_launch = on_launch
        self._page_tokens = page_tokens
        self._pages = {}
        self._tables = {}
        self._results = deque()

    def launch(self, step):
        self.steps.append(step)
        self.calls.append("launch")
        assert step.pool_pages >= self.pool_pages
        self.pool_pages = step.pool_pages
        self._on_launch(step)
        for sequence_id in step.ended:
            del self._tables[sequence_id]
        for start in step.started:
            assert start.sequence_id not in self._tables
            self._tables[start.sequence_id] = []
        for chunk in step.chunks:
            assert all(page < step.pool_pages for page in chunk.new_pages)
            self._tables[chunk.sequence_id] += chunk.new_pages
            tokens = chunk.tokens or (self._results[-1].tokens[chunk.sequence_id],)
            assert len(tokens) == chunk.count
            self._write(self._tables[chunk.sequence_id], chunk.start, bytes(tokens))
        result = StepResult({})
        for chunk in step.chunks:
            if chunk.samples:
                digest = self._read(self._tables[chunk.sequence_id], chunk.start + chunk.count)
                result.tokens[chunk.sequence_id] = digest % VOCAB_SIZE
            if chunk.scored:
                assert chunk.start <= chunk.scored.start < chunk.scored.stop <= chunk.start + chunk.count
                result.prompt_logprobs[chunk.sequence_id] = [Logprob(position) for position in chunk.scored]
        self._results.append(result)

    def collect(self):
        self.calls.append("collect")
        return self._results.popleft()

    def shrink(self, pages, moves):
        assert not self._results
        assert all(source >= pages > target for source, target in moves.items())
        moved = {target: self._pages[source] for source, target in moves.items() if source in self._pages}
        self._pages = {page: held for page, held in self._pages.items() if page < pages} | moved
        self._tables = {id_: [moves.get(page, page) for page in table] for id_, table in self._tables.items()}
        self.pool_pages = min(pages, self.pool_pages)

    def _write(self, table, position, tokens):
        while tokens:
            index, offset = divmod(position, self._page_tokens)
            if offset:
                before, held = self._pages[table[index]]
            else:
                before, held = zlib.crc32(*reversed(self._pages[table[index - 1]])) if index else 0, b""
            room = self._page_tokens - offset
            self._pages[table[index]] = (before, held[:offset] + tokens[:room])
            position, tokens = position + room, tokens[room:]

    def _read(self, table, length):
        digest = 0
        for index, position in enumerate(range(0, length, self._page_tokens)):
            before, held = self._pages[table[index]]
            assert before == digest, "a page was computed after another prefix"
            digest = zlib.crc32(held[: length - position], digest)
        return digest
