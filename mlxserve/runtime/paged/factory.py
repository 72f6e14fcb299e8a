"""Loads and measures a model of our own decoder, with its draft model, for the paged runner."""

from collections.abc import Callable
from dataclasses import replace

from mlxserve import system
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.opening import open_draft
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.step import Runner
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress
from mlxserve.ops.base import dtype_name
from mlxserve.ops.cpu import ops as cpu
from mlxserve.runtime.backend import Backend
from mlxserve.runtime.disk_cache import identify_files
from mlxserve.runtime.paged.drafter import Drafter
from mlxserve.runtime.paged.loading import backend_for, load, load_draft
from mlxserve.runtime.paged.runner import PagedRunner
from mlxserve.runtime.paged.scratch import measure_scratch_bytes
from mlxserve.runtime.runner_factory import LoadedModel, Report
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.sizing.footprint import Footprint, estimate_footprint, warn_if_lowered
from mlxserve.sizing.splitting import rank_config


class PagedFactory:
    """Sizes a model from its headers, and later loads it and makes its paged runners."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, device: DeviceInfo) -> None:
        if checkpoint.text.embedding.pools_prompt:
            settings = replace(settings, prefix_caching=False)
        config = rank_config(checkpoint.config, checkpoint.tensors, settings, 0)
        self._checkpoint = replace(checkpoint, config=config)
        self._draft = open_draft(settings.draft_model_path) if settings.draft_model_path else None
        self._settings = settings
        self._device = device
        self.files = identify_files(checkpoint.path, {entry.path for entry in checkpoint.tensors.values()})
        self.footprint = self._estimate(cpu_problem=None)

    def load(self, report: Report) -> LoadedModel:
        checkpoint, draft, settings, device = self._checkpoint, self._draft, self._settings, self._device
        report(Progress("Preparing the kernels"))
        backend = backend_for(checkpoint, settings, device)
        process_bytes = system.resident_bytes()
        served = load(checkpoint, settings, backend, report)
        small = load_draft(draft, settings, device, backend, report) if draft else None
        weights_bytes = served.weights_bytes + (small.weights_bytes if small else 0)

        # Only now is it known whether the CPU kernels load.
        footprint = self._estimate(None if device.is_gpu else cpu.unavailable_reason())
        warn_if_lowered(settings, footprint.limits)
        scratch_bytes = measure_scratch_bytes(served.model, checkpoint.text, footprint.limits, device.is_gpu)

        def new_runner(after_resize: Callable[[], None]) -> tuple[Runner, Grammars]:
            drafter = None
            if small and draft:
                vocab_size = min(checkpoint.text.vocab_size, draft.text.vocab_size)
                drafter = Drafter(small.model, small.new_pool(after_resize), vocab_size)
            runner = PagedRunner(served.model, served.new_pool(after_resize), checkpoint.text, drafter)
            return runner, runner.grammars

        return LoadedModel(
            new_runner,
            # The estimates are what `plan` shows, so they stand unless more is measured.
            replace(
                footprint,
                weights_bytes=max(footprint.weights_bytes, weights_bytes),
                scratch_bytes=max(footprint.scratch_bytes, scratch_bytes),
                engine_process_bytes=max(footprint.engine_process_bytes, process_bytes),
            ),
            weights_bytes,
            model_tokens=checkpoint.config.max_position_embeddings,
            embedding_size=checkpoint.config.hidden_size,
            backend=backend.ops.backend,
            runner=_describe_runner(checkpoint.config.state_bytes, footprint.limits.max_num_seqs),
            notes=_notes(backend, settings, footprint.limits.has_state),
            conversions=served.conversions,
            layout=(backend.ops.backend, str(backend.ops.kv_dtype)),
        )

    def _estimate(self, cpu_problem: str | None) -> Footprint:
        checkpoint, draft = self._checkpoint, self._draft
        draft_headers = (draft.config, draft.tensors) if draft else None
        return estimate_footprint(
            checkpoint.config, checkpoint.tensors, self._settings, self._device, draft_headers, cpu_problem
        )


def _describe_runner(state_bytes: int, max_num_seqs: int) -> tuple[str, ...]:
    state = f"each request and each snapshot holds {format_size(state_bytes)} of state"
    return (f"paged, for up to {max_num_seqs} requests at once", *[state] * bool(state_bytes))


def _notes(backend: Backend, settings: EngineSettings, has_state: bool) -> tuple[str, ...]:
    kv_type = "int8" if settings.kv_cache_dtype == "int8" else dtype_name(backend.ops.kv_dtype)
    notes = (backend.note, f"{kv_type} KV")
    if has_state:
        return (*notes, "no speculation (a recurrent state cannot take back a draft)")
    proposers = ["n-grams"] * (settings.speculative == "ngram") + ["a draft model"] * bool(
        settings.draft_model_path
    )
    return (*notes, f"speculation by {' and '.join(proposers)}") if proposers else notes
