"""Starts an engine: it waits for a share of the budget, loads the model, sizes the pool and wires it."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import mlx.core as mx

from mlxserve import system
from mlxserve.checkpoint.encoder import EncoderCheckpoint
from mlxserve.checkpoint.opening import CompatCheckpoint, open_model
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import memory_limit_bytes, own_limit_source, present_limit_bytes
from mlxserve.core.memory.elastic import ElasticEngine, EngineDeps
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo, EngineInfo
from mlxserve.runtime.compat.factory import CompatFactory
from mlxserve.runtime.device import Device, keep_gpu_warm
from mlxserve.runtime.disk_cache import describe_disk, open_disks
from mlxserve.runtime.encoder.factory import EncoderFactory
from mlxserve.runtime.intake import GrammarLimits, Intake
from mlxserve.runtime.paged.factory import PagedFactory
from mlxserve.runtime.reservation import MemoryReservation, warn_if_crowded
from mlxserve.runtime.runner_factory import Report, RunnerFactory
from mlxserve.sizing.footprint import (
    Footprint,
    shared_budget,
)
from mlxserve.sizing.grammar_sizes import grammar_room_bytes, has_standing_index
from mlxserve.sizing.optional_parts import with_affordable_parts
from mlxserve.sizing.scratch_sizes import served_context

if TYPE_CHECKING:
    from mlxserve.runtime.ranks.group import RankGroup

logger = logging.getLogger(__name__)


def open_factory(settings: EngineSettings, device: DeviceInfo) -> RunnerFactory:
    checkpoint = open_model(settings.model_path, settings.hf_overrides)
    if isinstance(checkpoint, CompatCheckpoint):
        return CompatFactory(checkpoint, settings, device)
    if isinstance(checkpoint, EncoderCheckpoint):
        return EncoderFactory(checkpoint, settings, device)
    return PagedFactory(checkpoint, settings, device)


def _pinned_neighbours(
    settings: EngineSettings, device: DeviceInfo
) -> list[tuple[Footprint, EngineSettings]]:
    """Leaves out a model whose files have gone, so that a missing disk costs only its own models."""
    neighbours = []
    for sibling in settings.pinned_siblings:
        with contextlib.suppress(UserError, OSError):
            neighbours.append((open_factory(sibling, device).footprint, sibling))
    return neighbours


def _settings_for(affordable: Footprint, whole: Footprint, settings: EngineSettings) -> EngineSettings:
    """Return the settings that leave out the parts which did not fit."""
    if whole.limits.tower and not affordable.limits.tower:
        logger.warning(
            "The vision tower is left out, as the KV cache needs its memory. To read images, lower "
            "--max-model-len or --image-max-tokens."
        )
        settings = replace(settings, tower="off")
    if whole.limits.mtp and not affordable.limits.mtp:
        logger.info("The MTP head is left out, as the KV cache needs its memory. --speculative mtp loads it.")
        settings = replace(settings, speculative="ngram")
    return settings


def start_engine(
    settings: EngineSettings,
    device: Device,
    report: Report = lambda progress: None,
    group: "RankGroup | None" = None,
) -> tuple[ElasticEngine, EngineInfo, Intake]:
    reservation = MemoryReservation(settings, device.info.limit_bytes, report)
    memory = replace(settings.memory, others_limit_bytes=reservation.tenant.snapshot.limit_bytes)
    if not group:
        settings = replace(settings, memory=memory)
        reservation.wait_to_read_tokenizer(each.model_path for each in (settings, *settings.pinned_siblings))
    neighbours = _pinned_neighbours(settings, device.info)
    factory = group or open_factory(settings, device.info)
    limit_bytes = memory_limit_bytes(device.info.limit_bytes, settings.memory)
    own, *siblings = with_affordable_parts([(factory.footprint, settings), *neighbours], limit_bytes)
    # The pinned models decide among themselves, whatever loads beside them later.
    if settings.sharing.unloadable and neighbours:
        siblings = with_affordable_parts(neighbours, limit_bytes)
    if own is not factory.footprint:
        settings = _settings_for(own, factory.footprint, settings)
        del factory  # it holds a tokenizer
        factory = open_factory(settings, device.info)
    system.release_freed_memory()

    def reserve(footprint: Footprint) -> None:
        try:
            shared_budget([footprint, *siblings], limit_bytes).require(footprint.pool_bytes(1), device.info)
        except UserError as error:
            source = own_limit_source(device.info.limit_bytes, settings.memory, os.getppid())
            raise UserError(f"{error} The limit is {source}.") from None
        reservation.wait_for_room(footprint)

    def leaves_the_context(larger: Footprint) -> bool:
        if siblings:  # they have worked out their contexts from the planned size
            return False
        beside_others = reservation.tenant.share.room_bytes + planned.weights_bytes - larger.weights_bytes
        free_bytes = min(larger.budget(limit_bytes).free_bytes, beside_others)
        return free_bytes >= max(
            planned.pool_bytes(planned.limits.max_model_len), settings.memory.kv_bytes or 0
        )

    reserve(planned := factory.footprint)
    if paged := factory if isinstance(factory, PagedFactory) else group:
        paged.prepare(reservation.report_load, leaves_the_context)
        reserve(factory.footprint)
    read_system_stats = system.SystemStatsReader()
    warn_if_crowded(factory.footprint.weights_bytes)
    # Freed buffers would only add to the peak of loading.
    mx.set_cache_limit(0)
    loaded = factory.load(reservation.report_load)
    gc.collect()  # or the pools of the warm-up's runners would be wired and counted with the weights

    footprint, shape = loaded.footprint, loaded.footprint.shape
    if group:
        capacity_pages = group.capacity_pages(footprint, siblings, settings.memory.kv_bytes)
    else:
        capacity_pages = shared_budget([footprint, *siblings], limit_bytes).capacity_pages(
            shape, footprint.kv_limit_bytes(settings), device.info
        )
    max_model_len = served_context(
        footprint.limits, loaded.model_tokens, settings.max_model_len, capacity_pages
    )
    reservation.wait_for_room(footprint)
    reservation.mention_neighbours(footprint, capacity_pages)

    unwired_because = device.cannot_wire or (None if settings.wire else "--no-wire")
    runner, grammars = loaded.new_runner(after_resize_for(footprint, None if unwired_because else device))
    settings = replace(settings, prefix_caching=footprint.limits.prefix_caching)
    pages_bytes = [group.stored_page_bytes() if group else shape.page_bytes]
    if window := footprint.limits.window:
        pages_bytes.append(window.bytes_per_token * shape.page_tokens)
    disks = iter(open_disks(settings, factory.files, list(loaded.layout), pages_bytes, limit_bytes))
    tenant = group.tenant(reservation.tenant, shape.charged_page_bytes) if group else reservation.tenant
    engine = ElasticEngine(
        runner,
        replace(footprint.limits, max_model_len=max_model_len),
        capacity_pages,
        shape.charged_page_bytes,
        EngineDeps(
            tenant,
            settings.sharing,
            read_system_stats,
            disk=next(disks, None),
            window_disk=next(disks, None),
            release_freed_memory=system.release_freed_memory,
            keep_warm=keep_gpu_warm if device.info.is_gpu else None,
        ),
    )
    notes = loaded.notes
    if device.info.is_gpu or not settings.wire:
        notes += (f"not wired ({unwired_because})" if unwired_because else "wired",)
    info = EngineInfo(
        pid=os.getpid(),
        backend=loaded.backend,
        device=device.info.name,
        is_gpu=device.info.is_gpu,
        runner=loaded.runner,
        disk_cache=describe_disk(settings),
        notes=notes,
        conversions=loaded.conversions,
        limit_bytes=min(limit_bytes, reservation.tenant.snapshot.limit_bytes),
        weights_bytes=loaded.weights_bytes,
        scratch_bytes=footprint.scratch_bytes,
        kv_bytes_per_token=shape.bytes_per_token,
        kv_capacity_tokens=capacity_pages * shape.page_tokens,
        page_tokens=shape.page_tokens,
        max_model_len=max_model_len,
        max_num_seqs=footprint.limits.max_num_seqs,
        embedding_size=loaded.embedding_size,
        max_step_tokens=footprint.limits.max_step_tokens,
        prefix_caching=settings.prefix_caching,
        ranks=group.members if group else (),
        window=window,
        keeps_kv=not footprint.limits.whole_prompts,
        images=loaded.images,
    )
    present_bytes = present_limit_bytes(device.info.limit_bytes, settings.memory)
    grammar_limits = GrammarLimits(
        room_bytes=grammar_room_bytes(present_bytes),
        has_standing_index=grammars is not None and has_standing_index(grammars.vocab_size, present_bytes),
        most_compiled=2 * info.max_num_seqs,
        queue_seconds=settings.sharing.queue_seconds,
    )
    return engine, info, Intake(engine, grammars, tenant, grammar_limits)


def after_resize_for(footprint: Footprint, wiring: Device | None) -> Callable[[], None]:
    def after_resize() -> None:
        # Steps reuse each other's buffers, and Metal empties that cache rather than pass the memory limit.
        mx.set_cache_limit(footprint.scratch_bytes)
        mx.set_memory_limit(mx.get_active_memory() + footprint.scratch_bytes)
        system.release_freed_memory()
        if wiring:
            wiring.wire()

    return after_resize
