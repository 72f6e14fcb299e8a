"""Holds the scheduler's record of one request."""

from array import array
from collections import abc
from typing import overload

from mlxserve.core.kv_cache.page_pool import KEY_BYTES, page_key, root_key
from mlxserve.core.request import FinishReason, Logprobs, Request, Tile, packed, tiles_within


class _Joined(abc.Sequence[int]):
    """Presents a prompt and the reply so far as one sequence, without a copy of the prompt."""

    def __init__(self, prompt: "array[int]", generated: "array[int]") -> None:
        self._prompt, self._generated = prompt, generated

    def __len__(self) -> int:
        return len(self._prompt) + len(self._generated)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> "array[int]": ...

    def __getitem__(self, index: int | slice) -> "int | array[int]":
        if not isinstance(index, slice):
            position = range(len(self))[index]
            return self[position : position + 1][0]
        (start, stop, _), seam = index.indices(len(self)), len(self._prompt)
        return self._prompt[start:stop] + self._generated[max(start - seam, 0) : max(stop - seam, 0)]


class Sequence:
    """Tracks one request's tokens, pages and progress.

    It has tokens known and tokens computed, and every step narrows the gap. "Computed" includes steps that
    are launched and not yet collected, since later steps run after them.
    """

    def __init__(
        self,
        sequence_id: int,
        request: Request,
        max_model_len: int,
        arrived_at: float = 0,
        queued_at: float = 0,
    ) -> None:
        self.arrived_at = arrived_at
        self.queued_at = queued_at
        """This is on the engine's count of time awake, unlike `arrived_at`."""
        self.overtaken_id: int | None = None
        """While it runs: the sequence that was waiting for memory when this one was admitted."""
        self.owed_steps = 0
        """While it waits: for how long another has held a place or memory that is due to this one."""
        self.admitted_at = 0.0
        self.id = sequence_id
        self.request = request
        self.tokens: abc.Sequence[int] = ()
        """The prompt and the reply. It has its own array while it runs, and else shares the prompt."""
        self._share_prompt(request.generated)
        self.wanted_length = min(
            len(request.prompt) + request.max_tokens, request.longest_length(max_model_len)
        )
        self.final_length = self.wanted_length
        """The length at which it ends. Once it has begun, that is no more than there can be memory for."""
        self.promised_length = 0
        """Once it has begun: the part of its final length for which other models must leave room."""
        self.computed = 0
        self.drafted = 0
        """How many of its positions the draft model has computed."""
        self.found_pages = 0
        """While it waits: how many of its pages were last seen in the cache."""
        self.samples_in_flight = 0
        self.pages: list[int] = []
        self.spare_pages: list[int] = []
        self.window_pages: list[int] = []
        """Its table for the layers with a window. It holds those from `window_start` on."""
        self.window_start = self.announced_window_pages = self.published_window_pages = 0
        self.kept_window_pages: set[int] = set()
        """The places in that table that a later prompt is likely to resume from."""
        self.snapshots_due: list[int] = []
        """The positions at which to take a snapshot, the nearest last."""
        self.snapshot_keys: list[bytes] = []
        self.stored_tokens = 0
        """The position of its last snapshot that went to disk."""
        self.announced_pages = 0
        self.published_pages = 0
        self.cached_tokens: int | None = None
        self.fetched_keys: set[bytes] = set()
        """While it waits: what the disk was asked for on its behalf."""
        self.disk_hit_tokens = 0
        self.unscored = range(len(request.prompt) - 1 if request.prompt_logprobs is not None else 0)
        self.prompt_logprobs: Logprobs | None = None
        self._keys = bytearray()

    @property
    def has_begun(self) -> bool:
        return self.cached_tokens is not None

    @property
    def continues_another(self) -> bool:
        """Whether most of its prompt came from the cache, as with a later turn of a conversation."""
        return 2 * (self.cached_tokens or 0) > len(self.request.prompt)

    @property
    def gap(self) -> int:
        """How many known tokens are not yet computed: 1 in decode, more in prefill, and 0 at its end."""
        known = len(self.tokens) + self.samples_in_flight
        return known - self.computed if known < self.final_length else 0

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the cache, which excludes any whose logits are still wanted."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def key(self, page_index: int, page_tokens: int) -> bytes:
        """Returns the prefix cache's key for one of its full pages."""
        if page_index < 0:
            return root_key(self.request.cache_salt)
        for index in range(len(self._keys) // KEY_BYTES, page_index + 1):
            self._keys += self._key_up_to(index, (index + 1) * page_tokens, page_tokens)
        return bytes(self._keys[page_index * KEY_BYTES : (page_index + 1) * KEY_BYTES])

    def snapshot_key(self, position: int, page_tokens: int) -> bytes:
        """Returns the key for a snapshot. It hashes fewer tokens than a page has, so it is no page's key."""
        return self._key_up_to(position // page_tokens, position, page_tokens)

    def _key_up_to(self, page_index: int, end: int, page_tokens: int) -> bytes:
        start = page_index * page_tokens
        tiles = [(each.start, each.digest) for each in self.tiles_within(start, end) if each.start >= start]
        return page_key(self.key(page_index - 1, page_tokens), self.tokens[start:end], tiles)

    def tiles_within(self, start: int, end: int) -> abc.Sequence[Tile]:
        return self.request.tiles and tiles_within(self.request.tiles, start, end)

    @property
    def next_tile(self) -> Tile | None:
        """The tile that its next token belongs to, if that is part of an image."""
        return next(iter(self.tiles_within(self.computed, self.computed + 1)), None)

    def announce_pages(self) -> tuple[int, ...]:
        """Returns the pages that the runner has not yet been told of, and counts them as told."""
        first, self.announced_pages = self.announced_pages, len(self.pages)
        return tuple(self.pages[first:])

    def announce_window_pages(self) -> tuple[int, ...]:
        first, self.announced_window_pages = self.announced_window_pages, len(self.window_pages)
        return tuple(self.window_pages[first:])

    def note_running(self) -> None:
        self.tokens = packed(self.tokens[:])

    def note_preempted(self) -> None:
        self._share_prompt(self.tokens[len(self.request.prompt) :])
        self._keys.clear()

    def _share_prompt(self, generated: abc.Sequence[int]) -> None:
        prompt = packed(self.request.prompt)
        self.tokens = _Joined(prompt, packed(generated)) if generated else prompt

    def append(self, token: int) -> FinishReason | None:
        # One that was preempted with a token in flight still takes that token.
        if not self.pages:
            self._share_prompt([*self.tokens[len(self.request.prompt) :], token])
        else:
            assert isinstance(self.tokens, array)
            self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.final_length else None
