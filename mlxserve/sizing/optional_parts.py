"""Decides whether the budget has room for the vision towers and MTP heads that nobody asked for."""

from collections.abc import Iterable, Sequence

from mlxserve.core.settings import EngineSettings
from mlxserve.sizing.footprint import Footprint, asked_pages, shared_budget

# An MTP head or a tower that nobody asked for may take this much of the room for KV.
_UNASKED_SHARE = 1 / 4
# A tower may take more, while it leaves a coding agent its context.
_AGENT_CONTEXT_TOKENS = 65_536


def with_affordable_parts(
    models: Sequence[tuple[Footprint, EngineSettings]], limit_bytes: int
) -> list[Footprint]:
    """Return the footprints of models that are loaded together, without the unasked parts that do not fit.

    Reading images is worth more than speculation, so the towers come first.
    """
    if not _has_room_for_towers(models, limit_bytes):
        models = [(each.text_only or each, settings) for each, settings in models]
    keeps_heads = has_room_for_heads(models, limit_bytes)
    return [each if keeps_heads else each.headless or each for each, _ in models]


def _has_room_for_towers(models: Sequence[tuple[Footprint, EngineSettings]], limit_bytes: int) -> bool:
    def free_bytes(footprints: Iterable[Footprint]) -> int:
        return shared_budget([each.headless or each for each in footprints], limit_bytes).free_bytes

    texts = [each.text_only or each for each, _ in models]
    left_bytes = free_bytes(each for each, _ in models)
    is_cheap = left_bytes >= (1 - _UNASKED_SHARE) * free_bytes(texts)
    return all(
        left_bytes >= asked_pages(each, settings) * each.shape.charged_page_bytes
        and (is_cheap or left_bytes >= each.pool_bytes(min(text.limits.max_model_len, _AGENT_CONTEXT_TOKENS)))
        for (each, settings), text in zip(models, texts, strict=True)
    )


def has_room_for_heads(models: Sequence[tuple[Footprint, EngineSettings]], limit_bytes: int) -> bool:
    """Tell whether models that are loaded together should keep the MTP heads that nobody asked for."""
    footprints = [footprint for footprint, _ in models]
    if not any(each.headless for each in footprints):
        return True
    free_bytes = shared_budget(footprints, limit_bytes).free_bytes
    headless_bytes = shared_budget([each.headless or each for each in footprints], limit_bytes).free_bytes
    return free_bytes >= (1 - _UNASKED_SHARE) * headless_bytes and all(
        free_bytes >= asked_pages(each, settings) * each.shape.charged_page_bytes for each, settings in models
    )
