"""A runner that keeps tokens where a real one keeps KV, so that a wrong page gives a wrong answer."""

import zlib
from collections import deque

from mlxserve.core.request import Logprob
from mlxserve.core.step import StepResult

VOCAB_SIZE = 7


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCAB_SIZE


def expected_tokens(request, max_model_len):
    context = list(request.prompt)
    while len(context) < min(len(request.prompt) + request.max_tokens, max_model_len):
        context.append(next_token(context))
        if context[-1] in request.stop_token_ids:
            break
    return context[len(request.prompt) :]


class RecordingRunner:
    def __init__(self, page_tokens, overlaps):
        self.overlaps = overlaps
        self.steps = []
        self.calls = []
        self._page_tokens = page_tokens
        self._slots = {}
        self._tables = {}
        self._results = deque()

    def launch(self, step):
        self.steps.append(step)
        self.calls.append("launch")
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
            for position, token in enumerate(tokens, chunk.start):
                # Like real KV, a slot depends on everything before it.
                self._slots[self._slot(chunk, position)] = (*self._context(chunk, position), token)
        result = StepResult({})
        for chunk in step.chunks:
            if chunk.samples:
                result.tokens[chunk.sequence_id] = next_token(self._context(chunk, chunk.start + chunk.count))
            if chunk.scored:
                assert chunk.start <= chunk.scored.start < chunk.scored.stop <= chunk.start + chunk.count
                result.prompt_logprobs[chunk.sequence_id] = [Logprob(position) for position in chunk.scored]
        self._results.append(result)

    def collect(self):
        self.calls.append("collect")
        return self._results.popleft()

    def _slot(self, chunk, position):
        return self._tables[chunk.sequence_id][position // self._page_tokens], position % self._page_tokens

    def _context(self, chunk, length):
        context = self._slots[self._slot(chunk, length - 1)] if length else ()
        for position in range(length):
            assert self._slots[self._slot(chunk, position)] == context[: position + 1]
        return context
