"""The smaller budget of an engine whose predecessor ran out of memory."""

from dataclasses import replace

from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.units import ceil_div

_KEPT_SHARE = 0.75
_LEAST_CONTEXT_TOKENS = 2048
_LEAST_STEP_TOKENS = 64


def smaller_budget(settings: EngineSettings, info: EngineInfo, held_tokens: int) -> EngineSettings:
    """Halves the step, and so its scratch, and caps the pool below what it held.

    The context is lowered only once the pool is down to one context, and was in use beyond the new cap.
    """
    tokens = int(held_tokens * _KEPT_SHARE)
    is_one_context = info.kv_capacity_tokens < info.max_model_len + info.page_tokens
    if is_one_context and held_tokens > _KEPT_SHARE * info.max_model_len:
        context_tokens = min(max(tokens, _LEAST_CONTEXT_TOKENS), info.max_model_len)
    else:
        context_tokens = info.max_model_len
    pages = ceil_div(max(tokens, context_tokens), info.page_tokens)
    step_tokens = min(max(info.max_step_tokens // 2, _LEAST_STEP_TOKENS), info.max_step_tokens)
    return replace(
        settings,
        memory=replace(settings.memory, kv_bytes=pages * info.page_tokens * info.kv_bytes_per_token),
        max_model_len=context_tokens,
        max_step_tokens=step_tokens or None,
        max_num_seqs=min(settings.max_num_seqs, step_tokens or settings.max_num_seqs),
    )
