"""Loads, checks and measures a model on mlx-lm's classes, for the compat runner."""

import logging
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxserve import system
from mlxserve.checkpoint.opening import CompatCheckpoint
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.step import Runner
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress
from mlxserve.ops.base import as_ops, dtype_name
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.batches import states
from mlxserve.runtime.compat.checks import CacheSupport, check_model
from mlxserve.runtime.compat.layout import probe_layout
from mlxserve.runtime.compat.model import CompatModel, load_model
from mlxserve.runtime.compat.probe import probe_sizes
from mlxserve.runtime.compat.runner import Batching, CompatRunner
from mlxserve.runtime.compat.store import PrivateStore
from mlxserve.runtime.disk_cache import identify_files
from mlxserve.runtime.runner_factory import LoadedModel, Report
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.sizing.compat_footprint import activations_bytes, estimate_compat, refuse_settings
from mlxserve.sizing.compat_probe import Recipe
from mlxserve.sizing.footprint import warn_if_lowered
from mlxserve.weights.unfinished import require_written_ends

logger = logging.getLogger(__name__)

# Real words, since on random tokens a model's logits are far more sensitive to rounding.
_CHECKED_TEXT = (
    "The river runs past the old mill and under the stone bridge. In the morning the children walk along it "
    "to school, and in the evening they come home the same way."
)
# A whole step in one evaluation could hold a large model's GPU long enough for macOS to end the process.
_CPU_PROBE_TOKENS, _GPU_PROBE_TOKENS = 32, 256


class CompatFactory:
    """Sizes a model for the budget when it is made, and loads it once there is room."""

    def __init__(self, checkpoint: CompatCheckpoint, settings: EngineSettings, device: DeviceInfo) -> None:
        refuse_settings(checkpoint.config, settings)
        if not device.is_gpu and settings.attention == "auto" and (reason := cpu.unavailable_reason()):
            logger.warning("Running on stock MLX ops, which are many times slower on a CPU: %s.", reason)
            settings = replace(settings, attention="gather")
        self._checkpoint, self._settings, self._device = checkpoint, settings, device
        self.files = identify_files(checkpoint.path, {entry.path for entry in checkpoint.tensors.values()})
        self._recipe = Recipe.of(checkpoint.config, checkpoint.tensors, settings, device)
        self._sizes = probe_sizes(self._recipe)
        self._estimate = estimate_compat(self._sizes, settings, device)
        self.footprint = self._estimate.footprint
        if checkpoint.text.vocab_size > self._sizes.vocab_size:
            raise UserError(
                f"{checkpoint.path}: the tokenizer has {checkpoint.text.vocab_size:,} tokens and the model "
                f"only {self._sizes.vocab_size:,}. Use the tokenizer that came with these weights."
            )

    def load(self, report: Report) -> LoadedModel:
        checkpoint, footprint, recipe = self._checkpoint, self.footprint, self._recipe
        require_written_ends(checkpoint)
        kernels = cpu.CpuOps(None, self._settings.threads) if recipe.on_cpu_kernels else None
        if self._settings.threads is not None and not kernels:
            logger.warning("--threads has no effect: the CPU kernels are not in use.")
        with library.explained(checkpoint.config.origin, "run"):
            model, weights_bytes = load_model(recipe, kernels, report)
            report(Progress("Warming up"))
            layout = probe_layout(model)
            text = checkpoint.text.tokenizer.encode(_CHECKED_TEXT).ids or [0]
            support = check_model(model, layout, text, self._is_exact(model))
            unforeseen_bytes = self._unforeseen_scratch_bytes(model)
        if self._sizes.is_cut_to_window:
            logger.warning(
                "The context is lowered to the model's sliding window of %s tokens, since mlx-lm's class for "
                "it has no window.",
                f"{self._sizes.model_tokens:,}",
            )
        self._warn_of_longrope()
        warn_if_lowered(self._settings, footprint.limits)
        ops = as_ops(kernels) if kernels else as_ops(MlxOps(model.dtype))
        limits = footprint.limits
        limits = replace(limits, prefix_caching=limits.prefix_caching and not support.cannot_reuse)

        def new_runner(after_resize: Callable[[], None]) -> tuple[Runner, Grammars]:
            after_resize()
            # The caches come and go with their sequences, so only the weights are long-lived.
            mx.set_memory_limit(self._device.limit_bytes)
            # Most of this scratch is live caches, and a batch's copies have ever new sizes that are seldom
            # reused. So freed buffers come on top of it, both in MLX's cache and in the C library's.
            mx.set_cache_limit(self._estimate.buffer_cache_bytes)
            system.free_large_blocks_at_once()
            store = PrivateStore(model, layout, limits, footprint.shape.page_bytes)
            batching = None if support.cannot_batch else self._batching()
            runner = CompatRunner(model, store, ops, checkpoint.text, batching)
            return runner, runner.grammars

        type_name = dtype_name(model.dtype)
        return LoadedModel(
            new_runner,
            replace(
                footprint,
                weights_bytes=max(footprint.weights_bytes, weights_bytes),
                scratch_bytes=footprint.scratch_bytes + unforeseen_bytes,
                limits=limits,
            ),
            weights_bytes,
            model_tokens=self._sizes.model_tokens,
            embedding_size=0,
            backend=ops.backend,
            runner=self._describe(support),
            notes=("vector kernels for matrices" if kernels else "stock MLX ops", f"{type_name} KV"),
            conversions=(),
            layout=(
                *("compat", library.VERSION, ops.backend, type_name, limits.snapshot_pages),
                recipe.config.is_long_context,
            ),
        )

    def _warn_of_longrope(self) -> None:
        config = self._recipe.config
        if (tokens := config.short_context_tokens) is None:
            return
        if config.is_long_context:
            logger.warning(
                "Every request gets LongRoPE's long factors, as in vLLM and llama.cpp, so those of up to %s "
                "tokens differ from transformers. Leave out --max-model-len to serve them exactly.",
                f"{tokens:,}",
            )
        else:
            logger.warning(
                "The context is at most %s tokens, for which the model has LongRoPE's short factors. A "
                "larger --max-model-len switches to its long ones.",
                f"{tokens:,}",
            )

    def _is_exact(self, model: CompatModel) -> bool:
        """Tells whether all arithmetic is float32. The CPU kernels round a quantised matrix's inputs."""
        is_quantised = self._recipe.quantize_bits or any(
            self._checkpoint.config.text_values.get(key) for key in ("quantization", "quantization_config")
        )
        return model.dtype == mx.float32 and not is_quantised

    def _unforeseen_scratch_bytes(self, model: CompatModel) -> int:
        """Measures what a chunk takes beyond the estimate. A short one is scaled up, which errs high."""
        limits = self.footprint.limits
        step_tokens = min(limits.max_step_tokens, limits.max_model_len)
        tokens = min(step_tokens, _GPU_PROBE_TOKENS if self._device.is_gpu else _CPU_PROBE_TOKENS)
        caches = model.new_caches()
        mx.synchronize()
        mx.reset_peak_memory()
        mx.eval(model.logits(mx.zeros((1, tokens), mx.int32), caches), states(caches))
        mx.synchronize()
        measured_bytes = (mx.get_peak_memory() - mx.get_active_memory()) * step_tokens // tokens
        return max(measured_bytes - activations_bytes(self._sizes, limits, self._device), 0)

    def _batching(self) -> Batching:
        if not (token_bytes := self._sizes.bytes_per_token):
            return Batching()
        return Batching(self._estimate.padding_tokens, self._sizes.active_weights_bytes / token_bytes)

    def _describe(self, support: CacheSupport) -> tuple[str, ...]:
        config, sizes, limits = self._checkpoint.config, self._sizes, self.footprint.limits
        lines = [f"compat, on mlx-lm {library.VERSION}, since our own decoder lacks {config.reason}"]
        if support.cannot_batch:
            lines.append(f"decodes one request at a time, in turns: {support.cannot_batch}")
        else:
            padding = format_size(self._estimate.padding_tokens * sizes.bytes_per_token)
            lines.append(f"batches up to {limits.max_num_seqs} requests, with up to {padding} of padding")
        if sizes.state_bytes:
            lines.append(f"each request and each snapshot holds {format_size(sizes.state_bytes)} of state")
        if support.cannot_reuse:
            lines.append(f"no prefix cache: {support.cannot_reuse}")
        return (*lines, "a shared prefix is copied for each request; no speculation, no embeddings")
