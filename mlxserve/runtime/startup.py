"""From settings to a warm engine: choose the ops, load, measure, budget, wire."""

import os
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.core.budget import Budget, PoolShape, context_limit, memory_limit_bytes
from mlxserve.core.engine import Engine
from mlxserve.core.errors import UserError
from mlxserve.core.pages import PagePool
from mlxserve.core.scheduler import Limits, Scheduler
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import Decoder, attention_spec
from mlxserve.runtime.backend import choose_backend
from mlxserve.runtime.device import Device
from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.paged_runner import PagedRunner
from mlxserve.runtime.scratch import measure_scratch_bytes, warm_up
from mlxserve.weights.loader import Loader, least_weights_bytes, stored_dtype

_INITIAL_POOL_TOKENS = 2048
_PREFIX_CACHE_FLOOR_TOKENS = 16384


def start_engine(
    settings: EngineSettings, device: Device, report: Callable[[Progress], None] = lambda progress: None
) -> tuple[Engine, EngineInfo]:
    checkpoint = open_checkpoint(settings.model_path)
    config = checkpoint.config
    wanted_tokens = _wanted_context(config, settings)
    limit_bytes = memory_limit_bytes(device.info.limit_bytes, settings.memory)
    budget = Budget(limit_bytes, least_weights_bytes(checkpoint, settings.quantize_bits))
    budget.require(0)
    # Freed buffers would only add to the peak of loading.
    mx.set_cache_limit(0)

    report(Progress("Preparing the kernels"))
    spec = attention_spec(config, settings.page_tokens)
    backend = choose_backend(device.info, spec, stored_dtype(checkpoint), settings)
    loader = Loader(checkpoint, backend.ops, settings.quantize_bits, report)
    model = Decoder(config, loader, backend.ops)
    conversions = loader.finish()

    report(Progress("Warming up"))
    bytes_per_token = config.kv_bytes_per_token(backend.ops.kv_dtype.size)
    shape = PoolShape(config.layers, settings.page_tokens, bytes_per_token, device.info.max_buffer_bytes)
    budget = replace(budget, weights_bytes=loader.loaded_bytes)
    limits = Limits(
        page_tokens=settings.page_tokens,
        max_model_len=min(wanted_tokens, budget.capacity_pages(shape) * settings.page_tokens),
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_step_tokens or max(backend.step_tokens, settings.max_num_seqs),
        prefix_caching=settings.prefix_caching,
    )
    warm_up(model, spec, checkpoint.text)
    scratch_bytes = measure_scratch_bytes(model, spec, checkpoint.text, limits, device.info.is_gpu)
    budget = replace(budget, scratch_bytes=scratch_bytes)
    # Steps reuse each other's buffers. Metal empties that cache rather than pass the memory limit.
    mx.set_cache_limit(scratch_bytes)
    mx.set_memory_limit(limit_bytes - budget.headroom_bytes)
    capacity_pages = budget.capacity_pages(shape, settings.memory.kv_bytes)
    capacity_tokens = capacity_pages * settings.page_tokens
    max_model_len = context_limit(config.max_position_embeddings, settings.max_model_len, capacity_tokens)

    pages = PagePool(
        capacity_pages,
        initial_pages=_INITIAL_POOL_TOKENS // settings.page_tokens,
        cache_floor_pages=_PREFIX_CACHE_FLOOR_TOKENS // settings.page_tokens,
    )
    unwired_because = device.cannot_wire or (None if settings.wire else "--no-wire")
    pool = KvPool(
        backend.ops, spec, config.layers, pages.allocated_pages, None if unwired_because else device.wire
    )
    scheduler = Scheduler(replace(limits, max_model_len=max_model_len), pages)
    notes = [backend.note, f"{str(backend.ops.kv_dtype).rpartition('.')[2]} KV"]
    if device.info.is_gpu or not settings.wire:
        notes.append(f"not wired ({unwired_because})" if unwired_because else "wired")
    info = EngineInfo(
        pid=os.getpid(),
        backend=backend.ops.backend,
        device=device.info.name,
        notes=tuple(notes),
        conversions=tuple(conversions),
        limit_bytes=limit_bytes,
        weights_bytes=budget.weights_bytes,
        scratch_bytes=budget.scratch_bytes,
        kv_bytes_per_token=bytes_per_token,
        kv_capacity_tokens=capacity_tokens,
        page_tokens=settings.page_tokens,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
    )
    return Engine(scheduler, PagedRunner(model, pool, checkpoint.text)), info


def _wanted_context(config: ModelConfig, settings: EngineSettings) -> int:
    if settings.max_model_len is not None and settings.max_model_len > config.max_position_embeddings:
        raise UserError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{config.max_position_embeddings}. Lower it, or use a copy of the model whose config extends "
            "the context with RoPE scaling."
        )
    return settings.max_model_len or config.max_position_embeddings
