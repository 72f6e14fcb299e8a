"""A runner that keeps tokens where a real one keeps KV, so that a wrong page gives a wrong answer."""

import zlib
from collections import deque

from mlxserve.core.request import Logprob
from mlxserve.core.step import StepResult

VOCAB_SIZE = 7


def expected_tokens(request, max_model_len, predict=lambda digest, length: digest % VOCAB_SIZE):
    tokens, digest = [], zlib.crc32(bytes(request.prompt))
    while len(tokens) < min(request.max_tokens, max_model_len - len(request.prompt)):
        tokens.append(predict(digest, len(request.prompt) + len(tokens)))
        digest = zlib.crc32(bytes(tokens[-1:]), digest)
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


class SimulatedRunner:
    """A page holds its tokens and, like real KV, depends on all before it: (digest of those, tokens)."""

    window_store = None

    def __init__(self, page_tokens, overlaps, on_launch=lambda step: None):
        self.overlaps = overlaps
        self.steps = []
        self.calls = []
        self.pool_pages = 0
        self.seconds = 0
        self.step_seconds = lambda step: 0.01
        self.predict = lambda digest, length: digest % VOCAB_SIZE
        """The token after `length` tokens with this digest."""
        self.predict_draft = self.predict
        self._on_launch = on_launch
        self._page_tokens = page_tokens
        self._pages, self._draft_pages = {}, {}
        self._tables = {}
        self._sampled = set()
        self._results = deque()

    @property
    def store(self):
        return self

    def launch(self, step):
        self.steps.append(step)
        self.calls.append("launch")
        assert step.pool_pages >= self.pool_pages
        self.pool_pages = step.pool_pages
        self._on_launch(step)
        for sequence_id in step.ended:
            del self._tables[sequence_id]
            self._sampled.discard(sequence_id)
        for start in step.started:
            assert start.sequence_id not in self._tables
            self._tables[start.sequence_id] = []
        for chunk in step.chunks:
            assert all(page < step.pool_pages for page in chunk.new_pages)
            self._tables[chunk.sequence_id] += chunk.new_pages
        draft_chunks = {chunk.sequence_id: chunk for chunk in step.draft_chunks}
        written = {}
        for chunk in step.chunks:
            tokens = chunk.tokens or self._results[-1].tokens[chunk.sequence_id]
            if chunk.sequence_id in draft_chunks:
                tokens = (*tokens, *self._draft(draft_chunks[chunk.sequence_id], chunk.draft_count))
            elif chunk.lacks_drafts:
                tokens = (*tokens, *self._draft_by_head(chunk))
            assert len(tokens) == chunk.count
            self._write(self._pages, self._tables[chunk.sequence_id], chunk.start, bytes(tokens))
            written[chunk.sequence_id] = tokens
        result = StepResult({}, self.step_seconds(step))
        self.seconds += result.seconds
        for chunk in step.chunks:
            if chunk.samples:
                self._sampled.add(chunk.sequence_id)
                result.tokens[chunk.sequence_id] = self._sample(chunk, written[chunk.sequence_id])
            if chunk.scored:
                assert chunk.start <= chunk.scored.start < chunk.scored.stop <= chunk.start + chunk.count
                result.prompt_logprobs[chunk.sequence_id] = [Logprob(position) for position in chunk.scored]
        self._results.append(result)

    def reserve(self, pages):
        assert pages >= self.pool_pages
        self.pool_pages = pages

    def read(self, pages):
        return [self._pages[page][0].to_bytes(4) + self._pages[page][1] for page in pages]

    def write(self, contents):
        assert max(contents) < self.pool_pages
        self._pages |= {page: (int.from_bytes(data[:4]), data[4:]) for page, data in contents.items()}

    def collect(self):
        self.calls.append("collect")
        return self._results.popleft()

    def shrink(self, pages, moves):
        assert not self._results
        assert all(source >= pages > target for source, target in moves.items())
        for store in (self._pages, self._draft_pages):
            store.update({target: store[source] for source, target in moves.items() if source in store})
            for page in [page for page in store if page >= pages]:
                del store[page]
        self._tables = {id_: [moves.get(page, page) for page in table] for id_, table in self._tables.items()}
        self.pool_pages = min(pages, self.pool_pages)

    def _sample(self, chunk, written):
        tokens = []
        for count in range(chunk.count - chunk.draft_count, chunk.count + 1):
            length = chunk.start + count
            tokens.append(
                self.predict(self._read(self._pages, self._tables[chunk.sequence_id], length), length)
            )
            if tokens[-1] not in written[count : count + 1]:
                break
        return tokens

    def _draft(self, chunk, count):
        table, drafts = self._tables[chunk.sequence_id], []
        self._write(self._draft_pages, table, chunk.start, bytes(chunk.tokens))
        for length in range(chunk.start + chunk.count, chunk.start + chunk.count + count):
            if drafts:
                self._write(self._draft_pages, table, length - 1, bytes(drafts[-1:]))
            digest = self._read(self._draft_pages, table, length)
            assert drafts or digest == zlib.crc32(
                bytes(chunk.tokens[-1:]), self._read(self._pages, table, length - 1)
            ), "the draft model has read other tokens than the served one"
            drafts.append(self.predict_draft(digest, length))
        return drafts

    def _draft_by_head(self, chunk):
        assert chunk.sequence_id in self._sampled, "an MTP head has no state to go on from"
        drafts, before = [], self._read(self._pages, self._tables[chunk.sequence_id], chunk.start)
        for length in range(chunk.start + 1, chunk.start + chunk.count):
            drafts.append(self.predict_draft(zlib.crc32(bytes([*chunk.tokens, *drafts]), before), length))
        return drafts

    def _write(self, store, table, position, tokens):
        while tokens:
            index, offset = divmod(position, self._page_tokens)
            if offset:
                before, held = store[table[index]]
            else:
                before, held = zlib.crc32(*reversed(store[table[index - 1]])) if index else 0, b""
            room = self._page_tokens - offset
            # Slots beyond the write keep what they had, as another sequence may have drafted further.
            old_before, old = store.get(table[index], (None, b""))
            held = held[:offset] + tokens[:room]
            store[table[index]] = (before, old if before == old_before and old.startswith(held) else held)
            position, tokens = position + room, tokens[room:]

    def _read(self, store, table, length):
        digest = 0
        for index, position in enumerate(range(0, length, self._page_tokens)):
            before, held = store[table[index]]
            assert before == digest, "a page was computed after another prefix"
            digest = zlib.crc32(held[: length - position], digest)
        return digest
