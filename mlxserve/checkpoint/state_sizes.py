"""What it costs that a sequence has a state beside its pages: recurrent layers, or sliding windows."""

from dataclasses import replace

from mlxserve.core.budget import context_limit
from mlxserve.core.limits import Limits
from mlxserve.core.units import ceil_div

# States are set aside for a full batch, so they may take only this share of what the weights leave.
_STATES_SHARE = 1 / 6


def with_state(limits: Limits, state_bytes: int, page_bytes: int, free_bytes: int) -> tuple[Limits, int]:
    """The limits for sequences with a state of this size, and the scratch that a full batch's states take."""
    affordable = int(free_bytes * _STATES_SHARE) // state_bytes if state_bytes else limits.max_num_seqs
    limits = replace(
        limits,
        max_num_seqs=max(min(limits.max_num_seqs, affordable), 1),
        snapshot_pages=1 + ceil_div(state_bytes, page_bytes),
        has_state=state_bytes > 0,
        # A wrong guess cannot be taken out of a state.
        lookup_guesses=False,
    )
    # One more, for the copy that a snapshot makes.
    return limits, (limits.max_num_seqs + 1) * state_bytes


def served_context(
    limits: Limits, model_tokens: int, requested_tokens: int | None, capacity_pages: int
) -> int:
    """By default it leaves room for a snapshot, without which a long conversation is read anew each turn."""
    needs_room = requested_tokens is None and limits.has_state and limits.prefix_caching
    if needs_room and 2 * limits.snapshot_pages <= capacity_pages:
        capacity_pages -= limits.snapshot_pages
    return context_limit(model_tokens, requested_tokens, capacity_pages * limits.page_tokens)
