"""Finds a sequence's longest cached prefix, and the positions at which it should leave snapshots."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence

_LEAST_INTERVAL_TOKENS = 2048
# Snapshots at intervals add at most half to the pages between them.
_INTERVAL_FACTOR = 2


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """Names the cached pages and snapshot from which a sequence can resume, and the position."""

    position: int
    page_keys: list[bytes]
    """The keys of the full pages before the position."""
    snapshot_key: bytes | None
    matched_tokens: int
    """How far its pages are cached. Without a snapshot there, they are of no use to a model with state."""

    def tokens_owed_to(self, keys: set[bytes], page_tokens: int) -> int:
        """Returns how much of the prefix came from these keys. A snapshot stands for all before it."""
        if self.snapshot_key in keys:
            return self.position
        return len(keys.intersection(self.page_keys)) * page_tokens


def find_prefix_match(
    sequence: Sequence, limits: SchedulerConfig, snapshot_pages: int, is_cached: Callable[[bytes, int], bool]
) -> PrefixMatch:
    """Returns the longest cached prefix from which a sequence can resume.

    `is_cached` takes a key and a number of pages. With no `snapshot_pages`, snapshots are passed over.
    """
    page_tokens, keys = limits.page_tokens, []
    reusable_tokens = sequence.reusable_tokens if limits.prefix_caching else 0
    for index in range(reusable_tokens // page_tokens):
        if not is_cached(key := sequence.key(index, page_tokens), 1):
            break
        keys.append(key)
    matched_tokens = len(keys) * page_tokens
    least = 0 if limits.has_state else matched_tokens
    if snapshot_pages:
        # Trying every position costs a thousandth of prefilling it.
        for position in range(min(matched_tokens + page_tokens - 1, reusable_tokens), least, -1):
            if is_cached(key := sequence.snapshot_key(position, page_tokens), snapshot_pages):
                return PrefixMatch(position, keys[: position // page_tokens], key, matched_tokens)
    return PrefixMatch(least, keys[: least // page_tokens], None, matched_tokens)


def resume_points(sequence: Sequence, size_tokens: int) -> set[int]:
    """Returns where later prompts are likely to leave this one. Each costs as much as `size_tokens` of KV."""
    prompt_tokens, interval = (
        len(sequence.request.prompt),
        max(_LEAST_INTERVAL_TOKENS, _INTERVAL_FACTOR * size_tokens),
    )
    # A prompt without messages is likeliest to recur unchanged, and its last token is always computed.
    ends = sequence.request.message_ends or [prompt_tokens - 1]
    return {prompt_tokens, *ends, *range(interval, sequence.final_length, interval)}


def snapshot_positions(sequence: Sequence, limits: SchedulerConfig, match: PrefixMatch) -> list[int]:
    """Returns the positions ahead of a sequence at which to take a snapshot, the nearest last."""
    if not (limits.snapshot_pages and limits.prefix_caching):
        return []
    positions = {len(sequence.request.prompt)}
    if limits.has_state:
        positions = resume_points(sequence, limits.snapshot_pages * limits.page_tokens)
        # Where two prompts have parted, a third may too.
        if match.matched_tokens - match.position > limits.snapshot_pages + 2 * limits.page_tokens:
            positions.add(match.matched_tokens)
    return sorted((each for each in positions if each > match.position), reverse=True)
