"""Takes a checkpoint to a model that has run once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlxserve.checkpoint.adapter import read_adapter
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.vision.config import CHANNELS, TowerCheckpoint
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import Decoder
from mlxserve.models.mtp import MtpHead
from mlxserve.models.tower import Tower
from mlxserve.ops.base import Ops
from mlxserve.ops.cpu import ops
from mlxserve.runtime.backend import Backend, choose_backend
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.scratch import warm_up
from mlxserve.sizing.backend_choice import resolve_backend
from mlxserve.sizing.footprint import draft_settings
from mlxserve.sizing.weight_sizes import block_types_in
from mlxserve.weights.loader import Loader, fp4_mode, stored_dtype
from mlxserve.weights.tower import TowerLoader


@dataclass(frozen=True)
class WarmDecoder:
    """Holds a decoder that is loaded and has run once."""

    model: Decoder
    weights_bytes: int
    conversions: tuple[str, ...]

    def new_pool(self, after_resize: Callable[[], None]) -> KvPool:
        """Return one pool for all the layers, as a draft model needs, whose pages are the served model's."""
        return KvPool(self.model.ops, self.model.stack.specs, 1, after_resize)

    def new_pools(
        self, after_resize: Callable[[], None], head: MtpHead | None
    ) -> tuple[KvPool, KvPool | None]:
        """Return the pool of the layers without a window, an MTP head's last, and that of the others."""
        ops, specs = self.model.ops, self.model.stack.specs
        full = [*(spec for spec in specs if not spec.window_tokens), *(head.stack.specs if head else ())]
        windowed = [spec for spec in specs if spec.window_tokens]
        window_pool = KvPool(ops, windowed, 1, after_resize) if windowed else None
        return KvPool(ops, full, 1, after_resize), window_pool


def backend_for(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    device: DeviceInfo,
    *parts: Checkpoint | TowerCheckpoint | None,
) -> Backend:
    """An MTP head and a vision tower run on the same ops, so their types of blocks count too."""
    kinds = (block_types_in(each.tensors or {}) for each in parts if each)
    formats = fp4_mode(checkpoint), block_types_in(checkpoint.tensors).union(*kinds)
    return choose_backend(device, checkpoint.config, stored_dtype(checkpoint), settings, *formats)


def load(
    checkpoint: Checkpoint, settings: EngineSettings, backend: Backend, report: Callable[[Progress], None]
) -> WarmDecoder:
    adapter = read_adapter(settings.adapter_path) if settings.adapter_path else None
    loader = Loader(checkpoint, backend.ops, settings.quantize_bits, report, adapter)
    model = Decoder(
        checkpoint.config, loader, backend.ops, settings.page_tokens, settings.kv_cache_dtype == "int8"
    )
    conversions = loader.finish()
    report(Progress("Warming up"))
    warm_up(model, checkpoint.text)
    return WarmDecoder(model, loader.loaded_bytes, tuple(conversions))


def load_draft(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    device: DeviceInfo,
    served: Backend,
    report: Callable[[Progress], None],
) -> WarmDecoder:
    settings = draft_settings(checkpoint.config, checkpoint.tensors, settings)
    # Two sets of spinning threads would fight for the cores.
    needs_threads = resolve_backend(checkpoint.config, settings, device).kind == "cpu_kernels"
    shares_threads = needs_threads and isinstance(served.ops, ops.CpuOps)
    return load(
        checkpoint, settings, served if shares_threads else backend_for(checkpoint, settings, device), report
    )


def load_head(
    checkpoint: Checkpoint, model: Decoder, quantize_bits: int | None, report: Callable[[Progress], None]
) -> tuple[MtpHead, int]:
    """Return an MTP head, and the size of its weights."""
    loader = Loader(checkpoint, model.ops, quantize_bits, report)
    head = MtpHead(checkpoint.config, loader, model)
    loader.finish()
    return head, loader.loaded_bytes


def load_tower(
    checkpoint: TowerCheckpoint, ops: Ops, report: Callable[[Progress], None]
) -> tuple[Tower, int]:
    """Return a vision tower that has run once, and the size of its weights."""
    loader = TowerLoader(checkpoint, ops, report)
    tower = Tower(checkpoint.config, loader, ops)
    loader.finish(is_unused=lambda name: False)
    side = checkpoint.config.images.token_pixels
    *_, (encoding,) = tower.encode(np.zeros((side, side, CHANNELS), np.uint8))
    if not ops.xp.isfinite(encoding).all():
        raise UserError(
            "The vision tower's output is infinite or not a number. Either its weights are damaged, so "
            "download them again, or it overflows float16, so use --dtype bfloat16."
        )
    return tower, loader.loaded_bytes
