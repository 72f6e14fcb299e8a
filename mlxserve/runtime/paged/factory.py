"""Loads and measures a model of our own decoder, with its draft model or MTP head, for the paged runner."""

import logging
from collections.abc import Callable
from dataclasses import replace

from mlxserve import system
from mlxserve.checkpoint.adapter import read_adapter
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.mtp import find_head
from mlxserve.checkpoint.opening import head_checkpoint, open_draft
from mlxserve.checkpoint.vision.opening import find_tower, warn_of_no_tower
from mlxserve.core.errors import UserError
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.step import Runner
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import Decoder
from mlxserve.models.mtp import MtpHead
from mlxserve.models.tower import Tower
from mlxserve.ops.base import dtype_name
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.submission import StepStyle
from mlxserve.runtime.autotune.step_style import choose_step_style, trace_small_steps
from mlxserve.runtime.backend import Backend
from mlxserve.runtime.disk_cache import identify_files
from mlxserve.runtime.paged.drafter import Drafter, ModelDrafter, MtpDrafter
from mlxserve.runtime.paged.images import ImageEncoder
from mlxserve.runtime.paged.loading import backend_for, load, load_draft, load_head, load_tower
from mlxserve.runtime.paged.runner import PagedRunner
from mlxserve.runtime.paged.scratch import measure_scratch_bytes
from mlxserve.runtime.runner_factory import LoadedModel, Report
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.sizing.footprint import (
    Footprint,
    estimate_footprint,
    mtp_bits,
    warn_if_lowered,
    with_block_types,
)
from mlxserve.sizing.splitting import rank_config
from mlxserve.sizing.weight_sizes import block_types_in

logger = logging.getLogger(__name__)


class PagedFactory:
    """Sizes a model from its headers, and later loads it and makes its paged runners."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, device: DeviceInfo) -> None:
        if checkpoint.text.embedding.pools_prompt:
            settings = replace(settings, prefix_caching=False)
        config = rank_config(checkpoint.config, checkpoint.tensors, settings, 0)
        self._checkpoint = replace(checkpoint, config=config)
        self._settings = settings
        self._device = device
        self._draft = self._open_drafter()
        tensors = [*checkpoint.tensors.values()]
        if self._draft and self._draft.config.is_mtp_head:  # its KV is in the pages too
            tensors += self._draft.tensors.values()
        self._tower = (
            find_tower(settings, checkpoint.config, warn_of_no_tower) if checkpoint.text.generates else None
        )
        tensors += (self._tower.tensors or {}).values() if self._tower else ()
        self.files = identify_files(checkpoint.path, {entry.path for entry in tensors})
        if self._tower:
            self.files.append([self._tower.config.mean, self._tower.config.std])
        if settings.adapter_path:
            self.files.append(read_adapter(settings.adapter_path).digest())
        self.footprint = self._estimate(cpu_problem=None)
        self._backend: Backend | None = None

    def prepare(self, report: Report, has_room: Callable[[Footprint], bool]) -> Backend:
        """Choose the kernels, and which of GGUF's types are converted. That may raise `footprint`."""
        checkpoint, settings, device = self._checkpoint, self._settings, self._device
        report(Progress("Preparing the kernels"))
        head = self._draft if self._draft and self._draft.config.is_mtp_head else None
        self._backend = backend = backend_for(checkpoint, settings, device, head, self._tower)
        if not device.is_gpu:  # only now is it known whether the CPU kernels load
            self.footprint = self._estimate(cpu.unavailable_reason())
            return backend

        def keeping(kinds: frozenset[str]) -> Footprint:
            footprint = self.footprint
            for each in filter(None, (checkpoint, head)):
                footprint = with_block_types(footprint, (each.config, each.tensors), settings, device, kinds)
            return footprint

        # Every rank would have to make the same choice, and only this one's memory is known here.
        for kind in sorted(() if settings.ranks else backend.faster_repacked):
            if has_room(keeping(backend.ops.block_types - {kind})):
                backend.ops.block_types -= {kind}
            else:
                logger.info("%s would be faster in MLX's format, but the KV cache needs that memory.", kind)
        self.footprint = keeping(backend.ops.block_types)
        return backend

    def load(self, report: Report) -> LoadedModel:
        checkpoint, draft, settings, device = self._checkpoint, self._draft, self._settings, self._device
        backend = self._backend or self.prepare(report, has_room=lambda footprint: False)
        process_bytes = system.resident_bytes()
        served = load(checkpoint, settings, backend, report)
        small, head, head_bytes = None, None, 0
        if draft and draft.config.is_mtp_head:
            head, head_bytes = self._load_head(draft, served.model, report)
        elif draft:
            small = load_draft(draft, settings, device, backend, report)
        tower, tower_bytes = self._load_tower(served.model, report)
        weights_bytes = (
            served.weights_bytes + (small.weights_bytes if small else 0) + head_bytes + tower_bytes
        )
        ops: object = backend.ops
        padding_bytes = ops.padding_bytes if isinstance(ops, cpu.CpuOps) else 0
        footprint = self._estimate(None if device.is_gpu else cpu.unavailable_reason())
        warn_if_lowered(settings, footprint.limits)
        scratch_bytes = measure_scratch_bytes(served.model, checkpoint.text, footprint.limits, device.is_gpu)

        kept_types = sorted(backend.ops.block_types & block_types_in(checkpoint.tensors))

        def new_runner(after_resize: Callable[[], None]) -> tuple[Runner, Grammars]:
            pool, window_pool = served.new_pools(after_resize, head)
            self._set_step_style(served.model, footprint)  # only now are the weights wired
            drafter: Drafter | None = None
            if head:
                drafter = MtpDrafter(head, pool.caches[-1], checkpoint.text.vocab_size)
            if small and draft:
                vocab_size = min(checkpoint.text.vocab_size, draft.text.vocab_size)
                drafter = ModelDrafter(small.model, small.new_pool(after_resize), vocab_size)
            images = ImageEncoder(tower) if tower else None
            runner = PagedRunner(served.model, pool, checkpoint.text, drafter, window_pool, images)
            return runner, runner.grammars

        return LoadedModel(
            new_runner,
            # The estimates are what `plan` shows, so they stand unless more is measured.
            replace(
                footprint,
                weights_bytes=max(footprint.weights_bytes, weights_bytes),
                scratch_bytes=max(footprint.scratch_bytes, scratch_bytes),
                engine_process_bytes=max(footprint.engine_process_bytes, process_bytes + padding_bytes),
            ),
            weights_bytes,
            model_tokens=checkpoint.config.max_position_embeddings,
            embedding_size=checkpoint.config.hidden_size,
            backend=backend.ops.backend,
            runner=_describe_runner(checkpoint.config.state_bytes, footprint.limits),
            notes=_notes(backend, settings, footprint.limits),
            conversions=served.conversions,
            layout=(backend.ops.backend, str(backend.ops.kv_dtype), *["mtp"] * bool(head), *kept_types),
            images=_describe_tower(tower, tower_bytes) if tower else "",
        )

    def _set_step_style(self, model: Decoder, footprint: Footprint) -> None:
        """Ranks keep the fallback, since they must all submit their sums alike."""
        ops: object = model.ops
        if not isinstance(ops, MetalOps) or self._settings.ranks:
            return
        best = StepStyle(footprint.large_buffer_sequences, is_staggered=True, is_traced=True)
        text = self._checkpoint.text
        if self._settings.attention == "kernel":
            ops.submitter.style = best
        else:
            choose_step_style(model, text, ops.submitter, best, footprint.scratch_bytes)
            if ops.submitter.style.is_traced and footprint.limits.speculates:
                trace_small_steps(model, text)

    def _open_drafter(self) -> Checkpoint | None:
        checkpoint, settings = self._checkpoint, self._settings
        if settings.draft_model_path:
            return open_draft(settings.draft_model_path, checkpoint)
        if not settings.wants_mtp:
            return None
        if own := find_head(checkpoint.config, checkpoint.tensors):
            return head_checkpoint(checkpoint, own, checkpoint.path)
        try:
            return open_draft(settings.mtp_head_path, checkpoint) if settings.mtp_head_path else None
        except UserError as error:
            self._do_without_head(error)
            return None

    def _load_head(self, head: Checkpoint, model: Decoder, report: Report) -> tuple[MtpHead | None, int]:
        served = self._checkpoint
        bits = mtp_bits((served.config, served.tensors), (head.config, head.tensors), self._settings)
        try:
            return load_head(head, model, bits, report)
        except UserError as error:
            self._do_without_head(error)
            return None, 0

    def _load_tower(self, model: Decoder, report: Report) -> tuple[Tower | None, int]:
        try:
            return load_tower(self._tower, model.ops, report) if self._tower else (None, 0)
        except UserError as error:
            if self._settings.tower == "required":
                raise
            warn_of_no_tower(error)
            self._tower = None
            return None, 0

    def _do_without_head(self, error: UserError) -> None:
        """A damaged head must not stop a model whose user never asked for it."""
        if self._settings.needs_drafter:
            raise error
        logger.warning("The model runs without its MTP head. %s", error)
        self._draft, self._settings = None, replace(self._settings, speculative="ngram")

    def _estimate(self, cpu_problem: str | None) -> Footprint:
        checkpoint, draft = self._checkpoint, self._draft
        draft_headers = (draft.config, draft.tensors) if draft else None
        return estimate_footprint(
            checkpoint.config,
            checkpoint.tensors,
            self._settings,
            self._device,
            draft_headers,
            cpu_problem,
            self._tower,
        )


def _describe_runner(state_bytes: int, limits: SchedulerConfig) -> tuple[str, ...]:
    lines = [f"paged, for up to {limits.max_num_seqs} requests at once"]
    if state_bytes:
        lines.append(f"each request and each snapshot holds {format_size(state_bytes)} of state")
    if window := limits.window:
        size = format_size(window.most_bytes)
        lines.append(f"each request needs up to {size} for its sliding window of {window.tokens:,} tokens")
    return tuple(lines)


def _describe_tower(tower: Tower, weights_bytes: int) -> str:
    return (
        f"up to {tower.config.images.most_tokens:,} tokens each, by a tower of {format_size(weights_bytes)}"
    )


def _notes(backend: Backend, settings: EngineSettings, limits: SchedulerConfig) -> tuple[str, ...]:
    kv_type = "int8" if settings.kv_cache_dtype == "int8" else dtype_name(backend.ops.kv_dtype)
    notes = (backend.note, f"{kv_type} KV")
    sources = {"n-grams": limits.ngram_drafts, "a draft model": limits.draft_model, "an MTP head": limits.mtp}
    used = [name for name, is_used in sources.items() if is_used]
    return (*notes, f"speculation by {' and '.join(used)}") if used else notes
