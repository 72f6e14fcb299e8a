"""From settings to a warm engine: wait for a share of the budget, load, measure, wire."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxserve import system
from mlxserve.checkpoint.footprint import Footprint, estimate_footprint, shared_budget
from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.core.budget import context_limit, memory_limit_bytes
from mlxserve.core.elastic import REST_TOKENS, ElasticEngine, Surroundings
from mlxserve.core.ledger import Entry, Ledger
from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.tenant import Tenant
from mlxserve.core.units import ceil_div, format_size
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import Decoder, attention_spec
from mlxserve.runtime.backend import choose_backend
from mlxserve.runtime.device import Device
from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.paged_runner import PagedRunner
from mlxserve.runtime.scratch import measure_scratch_bytes, warm_up
from mlxserve.weights.loader import Loader, stored_dtype

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


def start_engine(
    settings: EngineSettings, device: Device, report: Callable[[Progress], None] = lambda progress: None
) -> tuple[ElasticEngine, EngineInfo]:
    checkpoint = open_checkpoint(settings.model_path)
    config = checkpoint.config
    footprint = estimate_footprint(config, checkpoint.tensors, settings, device.info)
    limit_bytes = memory_limit_bytes(device.info.limit_bytes, settings.memory)
    siblings = [_estimate(sibling, device) for sibling in settings.pinned_siblings]
    shared_budget([footprint, *siblings], limit_bytes).require(
        footprint.shape.charged_page_bytes, device.info
    )
    tenant = _join_ledger(settings.sharing, limit_bytes)
    _wait_for_room(tenant, footprint, settings.sharing, report)
    read_vitals = system.VitalsReader()
    if (available_bytes := read_vitals().available_bytes) < footprint.weights_bytes:
        # Not a refusal: the system can usually compress or swap what those programs are not using.
        logger.warning(
            "Other programs leave %s free, and the weights take %s. Close some if loading is slow.",
            format_size(available_bytes),
            format_size(footprint.weights_bytes),
        )
    # Freed buffers would only add to the peak of loading.
    mx.set_cache_limit(0)

    report(Progress("Preparing the kernels"))
    spec = attention_spec(config, settings.page_tokens, settings.kv_cache_dtype == "int8")
    backend = choose_backend(device.info, spec, stored_dtype(checkpoint), settings)
    process_bytes = system.resident_bytes()
    loader = Loader(checkpoint, backend.ops, settings.quantize_bits, _keeping_entry(tenant, report))
    model = Decoder(config, loader, backend.ops, spec.int8_kv)
    conversions = loader.finish()

    report(Progress("Warming up"))
    # Only now is it known whether the kernels run.
    as_chosen = replace(settings, attention="gather" if backend.ops.backend == "mlx" else "kernel")
    footprint = estimate_footprint(config, checkpoint.tensors, as_chosen, device.info)
    warm_up(model, spec, checkpoint.text)
    scratch_bytes = measure_scratch_bytes(model, spec, checkpoint.text, footprint.limits, device.info.is_gpu)
    # The estimates are what `plan` shows, so they stand unless more is measured.
    footprint = replace(
        footprint,
        weights_bytes=max(footprint.weights_bytes, loader.loaded_bytes),
        scratch_bytes=max(footprint.scratch_bytes, scratch_bytes),
        engine_process_bytes=max(footprint.engine_process_bytes, process_bytes),
    )
    shape = footprint.shape
    capacity_pages = shared_budget([footprint, *siblings], limit_bytes).capacity_pages(
        shape, settings.memory.kv_bytes, device.info
    )
    capacity_tokens = capacity_pages * shape.page_tokens
    max_model_len = context_limit(config.max_position_embeddings, settings.max_model_len, capacity_tokens)
    _wait_for_room(tenant, footprint, settings.sharing, report)
    if (room_pages := tenant.share.room_bytes // shape.charged_page_bytes) < 0.9 * capacity_pages:
        room_tokens = f"{max(room_pages, 0) * shape.page_tokens:,}"
        logger.info("While the other models stay loaded, the KV cache has room for %s tokens.", room_tokens)

    unwired_because = device.cannot_wire or (None if settings.wire else "--no-wire")

    def after_resize() -> None:
        # Steps reuse each other's buffers, and Metal empties that cache rather than pass the memory limit.
        mx.set_cache_limit(footprint.scratch_bytes)
        mx.set_memory_limit(mx.get_active_memory() + footprint.scratch_bytes)
        if not unwired_because:
            device.wire()

    engine = ElasticEngine(
        PagedRunner(model, KvPool(backend.ops, spec, config.layers, 1, after_resize), checkpoint.text),
        replace(footprint.limits, max_model_len=max_model_len),
        capacity_pages,
        shape.charged_page_bytes,
        Surroundings(tenant, settings.sharing, read_vitals),
    )
    kv_type = "int8" if spec.int8_kv else str(backend.ops.kv_dtype).rpartition(".")[2]
    notes = [backend.note, f"{kv_type} KV"]
    if device.info.is_gpu or not settings.wire:
        notes.append(f"not wired ({unwired_because})" if unwired_because else "wired")
    return engine, EngineInfo(
        pid=os.getpid(),
        backend=backend.ops.backend,
        device=device.info.name,
        notes=tuple(notes),
        conversions=tuple(conversions),
        limit_bytes=tenant.snapshot.limit_bytes,
        weights_bytes=loader.loaded_bytes,
        scratch_bytes=footprint.scratch_bytes,
        kv_bytes_per_token=shape.bytes_per_token,
        kv_capacity_tokens=capacity_tokens,
        page_tokens=shape.page_tokens,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
    )


def _estimate(settings: EngineSettings, device: Device) -> Footprint:
    checkpoint = open_checkpoint(settings.model_path)
    return estimate_footprint(checkpoint.config, checkpoint.tensors, settings, device.info)


def _keeping_entry(tenant: Tenant, report: Callable[[Progress], None]) -> Callable[[Progress], None]:
    """Mends a ledger that is damaged during a long load."""

    def report_and_update(progress: Progress) -> None:
        tenant.update()
        report(progress)

    return report_and_update


def _join_ledger(sharing: SharingSettings, limit_bytes: int) -> Tenant:
    entry = Entry(
        pid=os.getpid(),
        server_pid=os.getppid(),
        name=sharing.name,
        is_engine=True,
        limit_bytes=limit_bytes,
        since=sharing.needed_since or time.time(),
        unloadable=sharing.unloadable,
    )
    return Tenant(Ledger(sharing.home, system.is_stopped) if sharing.home else None, entry)


def _wait_for_room(
    tenant: Tenant, footprint: Footprint, sharing: SharingSettings, report: Callable[[Progress], None]
) -> None:
    def pause() -> None:
        report(Progress("Waiting for memory"))
        time.sleep(_POLL_SECONDS)

    fixed_bytes = footprint.engine_process_bytes + footprint.weights_bytes + footprint.scratch_bytes
    # A load that left room for next to no context would spoil its neighbours too.
    useful_tokens = min(footprint.limits.max_model_len // 2, REST_TOKENS)
    floor_bytes = ceil_div(useful_tokens, footprint.shape.page_tokens) * footprint.shape.charged_page_bytes
    tenant.wait_for_fixed(fixed_bytes, floor_bytes, sharing.queue_seconds, pause)
