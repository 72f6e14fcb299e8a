"""Loads and measures an encoder."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxserve import system
from mlxserve.checkpoint.encoder import EncoderCheckpoint, is_unused
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.step import Runner
from mlxserve.core.wire import Progress
from mlxserve.models.encoder import Encoder
from mlxserve.ops.base import Ops, as_ops, dtype_name
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.backend import cpu_backend
from mlxserve.runtime.encoder.runner import EncoderRunner
from mlxserve.runtime.runner_factory import LoadedModel, Report
from mlxserve.sizing.backend_choice import BackendChoice
from mlxserve.sizing.encoder_footprint import encoder_dtype, estimate_encoder
from mlxserve.weights.plain import PlainLoader
from mlxserve.weights.unfinished import require_written_ends


class EncoderFactory:
    """Sizes an encoder from its headers, and later loads it."""

    def __init__(self, checkpoint: EncoderCheckpoint, settings: EngineSettings, device: DeviceInfo) -> None:
        self._checkpoint, self._settings, self._device = checkpoint, settings, device
        self._cpu_problem = None if device.is_gpu else cpu.unavailable_reason()
        self.files: list[object] = []
        self.footprint = estimate_encoder(
            checkpoint.config, checkpoint.tensors, settings, device, self._cpu_problem
        )

    def load(self, report: Report) -> LoadedModel:
        checkpoint, config, footprint = self._checkpoint, self._checkpoint.config, self.footprint
        require_written_ends(checkpoint)
        (ops, note), process_bytes = self._backend(), system.resident_bytes()
        loader = PlainLoader(checkpoint.path, checkpoint.tensors, ops, self._settings.quantize_bits, report)
        runner = EncoderRunner(
            Encoder(config, checkpoint.names, loader, ops), footprint.limits.max_step_tokens
        )
        conversions = loader.finish(is_unused)
        report(Progress("Warming up"))
        if not np.isfinite(np.array(runner.encode([Request((0, 1), 1)]))).all():
            raise UserError(
                "The model's output is infinite or not a number. Either its weights are damaged, so download "
                "them again, or it overflows float16, so use --dtype float32."
            )

        def new_runner(after_resize: Callable[[], None]) -> tuple[Runner, None]:
            after_resize()
            return runner, None

        work = "reranks" if config.is_cross_encoder else f"embeds, pooled by {config.embedding.pooling}"
        return LoadedModel(
            new_runner,
            replace(
                footprint,
                weights_bytes=max(footprint.weights_bytes, loader.loaded_bytes),
                engine_process_bytes=max(footprint.engine_process_bytes, process_bytes),
            ),
            loader.loaded_bytes,
            model_tokens=config.max_position_embeddings,
            embedding_size=config.output_size,
            backend=ops.backend,
            runner=(f"encoder, which {work}",),
            notes=(note,),
            conversions=tuple(conversions),
            layout=(),
        )

    def _backend(self) -> tuple[Ops, str]:
        checkpoint, settings = self._checkpoint, self._settings
        dtype = getattr(mx, encoder_dtype(checkpoint.tensors, settings, self._device))
        if self._device.is_gpu:
            # Our Metal kernels are made for decoding. For whole texts, MLX's fused ones are the fast ones.
            is_plain = settings.attention == "gather"
            ops = as_ops(MlxOps(dtype)) if is_plain else as_ops(MetalOps(dtype, KernelChoice(frozenset())))
            return ops, f"MLX's fused kernels in {dtype_name(dtype)}"
        choice = BackendChoice("cpu_kernels", True, self._cpu_problem, block_types=frozenset())
        backend = cpu_backend(choice, dtype, settings)
        return backend.ops, backend.note
