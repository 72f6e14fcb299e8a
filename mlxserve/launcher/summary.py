"""Describes the server to its user: once at start-up, and every few seconds while it is busy."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping

from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.core.units import format_size
from mlxserve.supervisor.client import EngineClient
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)

_ACTIVITY_EVERY_SECONDS = 5
_NEXT_LINE = "\n" + " " * 10


def startup_summary(
    models: Mapping[str, tuple[EngineInfo | None, RequestDefaults]],
    url: str,
    library_idle_seconds: float | None = None,
) -> str:
    """Return the text that is printed at start-up. A model without an EngineInfo loads on demand."""
    blocks = [
        (_model_rows(name, info) if info else {"Model": f"{name}, loaded on demand"})
        | (_default_rows(defaults) if info is None or info.keeps_kv else {})
        for name, (info, defaults) in models.items()
    ]
    if library_idle_seconds:
        rule = f"loaded on demand, and unloaded after {library_idle_seconds:g} s without a request"
        blocks.append({"Library": f"every model of `mlxserve list` that can run, {rule}"})
    blocks.append({"Endpoint": f"{url}/v1"})
    return ("\n\n" if len(models) > 1 else "\n").join(
        "\n".join(f"{label:<10}{value}" for label, value in rows.items() if value) for rows in blocks
    )


def _model_rows(name: str, info: EngineInfo) -> dict[str, str]:
    capacity = f"{format_size(info.kv_capacity_bytes)}, {info.kv_capacity_tokens:,} tokens"
    with_kv = {
        "KV cache": f"grows on demand to {capacity}",
        "Disk": info.disk_cache,
        "Context": f"{info.context_tokens(1):,} tokens for 1 client, {info.context_tokens(8):,} each for 8",
    }
    return {
        "Model": name,
        "Back end": f"{info.backend} on {info.device}: {', '.join(info.notes)}",
        "Runner": _NEXT_LINE.join(info.runner),
        "Weights": f"{format_size(info.weights_bytes)}, of a budget of {format_size(info.limit_bytes)}",
        "Ranks": _NEXT_LINE.join(
            f"{each.rank} on {each.host} (pid {each.pid}) holds {format_size(each.weights_bytes)}"
            for each in info.ranks
        ),
        "Images": info.images,
        "Formats": _NEXT_LINE.join(info.conversions),
        **(with_kv if info.keeps_kv else {"Context": f"{info.max_model_len:,} tokens for each text"}),
    }


def _default_rows(defaults: RequestDefaults) -> dict[str, str]:
    values = ", ".join(
        f"{name.replace('_', '-')} {json.dumps(value, ensure_ascii=False)}"
        for name, value in defaults.shown().items()
    )
    origin = "the model's files give no values; set some with --override-generation-config"
    if defaults.sources:
        origin = f"from {', over '.join(reversed(defaults.sources))}"
    # The summary may go to a log, so it leaves out the prompt's text.
    system = f"a prompt of {len(defaults.system_prompt):,} characters, for conversations that bring none"
    variables = defaults.template_variables
    return {
        "Sampling": f"{values} ({origin})",
        "System": system if defaults.system_prompt else "",
        "Template": json.dumps(dict(variables), ensure_ascii=False) if variables else "",
    }


def activity_line(before: EngineStats, now: EngineStats, seconds: float, info: EngineInfo) -> str:
    prompt_rate = (now.prefill_tokens_total - before.prefill_tokens_total) / seconds
    generation_rate = (now.generated_tokens_total - before.generated_tokens_total) / seconds
    return (
        f"prompt {prompt_rate:.0f} tok/s, generation {generation_rate:.1f} tok/s, "
        f"running {now.running}, waiting {now.waiting}, "
        f"KV {now.kv_used_tokens / info.kv_capacity_tokens:.1%} "
        f"({format_size(now.kv_allocated_tokens * info.kv_bytes_per_token)} allocated), "
        f"prefix hits {now.cached_tokens_total / max(now.prompt_tokens_total, 1):.0%}"
    )


async def log_activity(engine: EngineClient, prefix: str) -> None:
    while True:
        before, started_at = engine.stats, time.monotonic()
        await asyncio.sleep(_ACTIVITY_EVERY_SECONDS)
        now = engine.stats
        # The totals fall back to zero when an engine is restarted.
        if (
            engine.state == "ready"
            and engine.info
            and now.prefill_tokens_total >= before.prefill_tokens_total
            and now.generated_tokens_total >= before.generated_tokens_total
            and now.steps_total >= before.steps_total + (not now.running)
        ):
            logger.info(
                "%s%s", prefix, activity_line(before, now, time.monotonic() - started_at, engine.info)
            )
