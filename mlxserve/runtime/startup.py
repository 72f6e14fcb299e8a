"""From settings to a warm engine: wait for a share of the budget, load, measure, wire."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxserve import system
from mlxserve.checkpoint.checkpoint import Checkpoint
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
from mlxserve.runtime.backend import Backend
from mlxserve.runtime.device import Device
from mlxserve.runtime.disk_cache import identify_files, open_disk
from mlxserve.runtime.drafter import Drafter
from mlxserve.runtime.grammar import Grammars
from mlxserve.runtime.loading import backend_for, load, load_draft
from mlxserve.runtime.paged_runner import PagedRunner
from mlxserve.runtime.scratch import measure_scratch_bytes

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


def start_engine(
    settings: EngineSettings, device: Device, report: Callable[[Progress], None] = lambda progress: None
) -> tuple[ElasticEngine, EngineInfo, Grammars]:
    checkpoint, draft = _open(settings)
    files = identify_files(checkpoint.path, {entry.path for entry in checkpoint.tensors.values()})
    footprint = _estimate(checkpoint, draft, settings, device)
    limit_bytes = memory_limit_bytes(device.info.limit_bytes, settings.memory)
    siblings = [_estimate(*_open(sibling), sibling, device) for sibling in settings.pinned_siblings]
    shared_budget([footprint, *siblings], limit_bytes).require(
        footprint.shape.charged_page_bytes, device.info
    )
    tenant = _join_ledger(settings.sharing, limit_bytes)
    _wait_for_room(tenant, footprint, settings.sharing, report)
    read_vitals = system.VitalsReader()
    _warn_if_crowded(read_vitals().available_bytes, footprint.weights_bytes)
    # Freed buffers would only add to the peak of loading.
    mx.set_cache_limit(0)

    report(Progress("Preparing the kernels"))
    backend = backend_for(checkpoint, settings, device.info)
    process_bytes = system.resident_bytes()
    report_load = _keeping_entry(tenant, report)
    served = load(checkpoint, settings, backend, report_load)
    small = load_draft(draft, settings, device.info, backend, report_load) if draft else None
    weights_bytes = served.weights_bytes + (small.weights_bytes if small else 0)

    # Only now is it known whether the kernels run.
    as_chosen = replace(settings, attention="gather" if backend.ops.backend == "mlx" else "kernel")
    footprint = _estimate(checkpoint, draft, as_chosen, device)
    scratch_bytes = measure_scratch_bytes(
        served.model, served.spec, checkpoint.text, footprint.limits, device.info.is_gpu
    )
    # The estimates are what `plan` shows, so they stand unless more is measured.
    footprint = replace(
        footprint,
        weights_bytes=max(footprint.weights_bytes, weights_bytes),
        scratch_bytes=max(footprint.scratch_bytes, scratch_bytes),
        engine_process_bytes=max(footprint.engine_process_bytes, process_bytes),
    )
    shape = footprint.shape
    capacity_pages = shared_budget([footprint, *siblings], limit_bytes).capacity_pages(
        shape, settings.memory.kv_bytes, device.info
    )
    capacity_tokens = capacity_pages * shape.page_tokens
    max_model_len = context_limit(
        checkpoint.config.max_position_embeddings, settings.max_model_len, capacity_tokens
    )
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

    drafter = None
    if small and draft:
        vocab_size = min(checkpoint.text.vocab_size, draft.text.vocab_size)
        drafter = Drafter(small.model, small.new_pool(after_resize), vocab_size)
    runner = PagedRunner(served.model, served.new_pool(after_resize), checkpoint.text, drafter)
    layout: list[object] = [backend.ops.backend, str(backend.ops.kv_dtype)]
    disk = open_disk(settings, files, layout, shape.page_bytes, limit_bytes)
    engine = ElasticEngine(
        runner,
        replace(footprint.limits, max_model_len=max_model_len),
        capacity_pages,
        shape.charged_page_bytes,
        Surroundings(tenant, settings.sharing, read_vitals, disk=disk),
    )
    notes = _notes(backend, settings)
    if device.info.is_gpu or not settings.wire:
        notes.append(f"not wired ({unwired_because})" if unwired_because else "wired")
    info = EngineInfo(
        pid=os.getpid(),
        backend=backend.ops.backend,
        device=device.info.name,
        notes=tuple(notes),
        conversions=served.conversions,
        limit_bytes=tenant.snapshot.limit_bytes,
        weights_bytes=weights_bytes,
        scratch_bytes=footprint.scratch_bytes,
        kv_bytes_per_token=shape.bytes_per_token,
        kv_capacity_tokens=capacity_tokens,
        page_tokens=shape.page_tokens,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
        embedding_size=checkpoint.config.hidden_size,
        prefix_caching=settings.prefix_caching,
    )
    return engine, info, runner.grammars


def _open(settings: EngineSettings) -> tuple[Checkpoint, Checkpoint | None]:
    """The served model and its draft model."""
    draft_path = settings.draft_model_path
    return open_checkpoint(settings.model_path), open_checkpoint(draft_path) if draft_path else None


def _estimate(
    checkpoint: Checkpoint, draft: Checkpoint | None, settings: EngineSettings, device: Device
) -> Footprint:
    draft_headers = (draft.config, draft.tensors) if draft else None
    return estimate_footprint(checkpoint.config, checkpoint.tensors, settings, device.info, draft_headers)


def _warn_if_crowded(available_bytes: int, weights_bytes: int) -> None:
    """Not a refusal: the system can usually compress or swap what other programs are not using."""
    if available_bytes < weights_bytes:
        logger.warning(
            "Other programs leave %s free, and the weights take %s. Close some if loading is slow.",
            format_size(available_bytes),
            format_size(weights_bytes),
        )


def _notes(backend: Backend, settings: EngineSettings) -> list[str]:
    kv_type = "int8" if settings.kv_cache_dtype == "int8" else str(backend.ops.kv_dtype).rpartition(".")[2]
    guessers = ["n-grams"] * (settings.speculative == "ngram") + ["a draft model"] * bool(
        settings.draft_model_path
    )
    return [backend.note, f"{kv_type} KV"] + [f"speculation by {' and '.join(guessers)}"] * bool(guessers)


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
