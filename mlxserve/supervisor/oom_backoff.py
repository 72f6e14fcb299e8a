"""Lowers the settings of an engine whose predecessor ran out of memory, or took too long over a step."""

from dataclasses import replace

from mlxserve.core.settings import GPU_STEP_TOKENS, EngineSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.units import ceil_div

_KEPT_SHARE = 0.75
_LEAST_CONTEXT_TOKENS = 2048
_LEAST_STEP_TOKENS = 64


def smaller_budget(settings: EngineSettings, info: EngineInfo, held_tokens: int) -> EngineSettings:
    """Halve the step, and so its scratch, and lower the pool's cap. The context is the last to give way."""
    context_tokens = info.pool_tokens(info.max_model_len)
    # A pool that was hardly in use says nothing about how much memory there is.
    was_in_use = held_tokens > _KEPT_SHARE * context_tokens
    tokens = int(_KEPT_SHARE * (held_tokens if was_in_use else info.kv_capacity_tokens))
    is_one_context = info.kv_capacity_tokens < context_tokens + info.page_tokens
    if is_one_context and info.max_model_len > _LEAST_CONTEXT_TOKENS:
        # The engine then takes the context that the pool holds.
        tokens, settings = (
            max(tokens, info.pool_tokens(_LEAST_CONTEXT_TOKENS)),
            replace(settings, max_model_len=None),
        )
    else:
        tokens = max(tokens, context_tokens)
    pool_bytes = ceil_div(tokens, info.page_tokens) * info.page_tokens * info.kv_bytes_per_token
    settings = replace(settings, memory=replace(settings.memory, kv_bytes=pool_bytes))
    return _with_half_the_tokens(settings, info.max_step_tokens)


def shorter_steps(settings: EngineSettings, info: EngineInfo | None) -> EngineSettings:
    """Halve a step's tokens and its time, since either may be the bound that holds.

    `info` is None if no engine has loaded yet.
    """
    step_tokens = settings.max_step_tokens or (info.max_step_tokens if info else GPU_STEP_TOKENS)
    step_seconds = settings.step_seconds and settings.step_seconds / 2
    return _with_half_the_tokens(replace(settings, step_seconds=step_seconds), step_tokens)


def _with_half_the_tokens(settings: EngineSettings, step_tokens: int) -> EngineSettings:
    step_tokens = min(max(step_tokens // 2, _LEAST_STEP_TOKENS), step_tokens)
    return replace(
        settings,
        max_step_tokens=step_tokens or None,
        max_num_seqs=min(settings.max_num_seqs, step_tokens or settings.max_num_seqs),
    )
