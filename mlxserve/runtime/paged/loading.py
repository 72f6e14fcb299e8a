"""From a checkpoint to a model that has run once."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import Decoder, attention_spec
from mlxserve.ops.base import AttentionSpec
from mlxserve.ops.cpu import ops
from mlxserve.runtime.backend import Backend, choose_backend
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.scratch import warm_up
from mlxserve.sizing.footprint import draft_settings
from mlxserve.weights.loader import Loader, stored_dtype


@dataclass(frozen=True)
class Loaded:
    model: Decoder
    spec: AttentionSpec
    weights_bytes: int
    conversions: tuple[str, ...]

    def new_pool(self, after_resize: Callable[[], None]) -> KvPool:
        return KvPool(self.model.ops, self.spec, self.model.paged_layers, 1, after_resize)


def backend_for(checkpoint: Checkpoint, settings: EngineSettings, device: DeviceInfo) -> Backend:
    return choose_backend(
        device, checkpoint.config, _spec(checkpoint, settings), stored_dtype(checkpoint), settings
    )


def load(
    checkpoint: Checkpoint, settings: EngineSettings, backend: Backend, report: Callable[[Progress], None]
) -> Loaded:
    spec = _spec(checkpoint, settings)
    loader = Loader(checkpoint, backend.ops, settings.quantize_bits, report)
    model = Decoder(checkpoint.config, loader, backend.ops, spec.int8_kv)
    conversions = loader.finish()
    report(Progress("Warming up"))
    warm_up(model, spec, checkpoint.text)
    return Loaded(model, spec, loader.loaded_bytes, tuple(conversions))


def load_draft(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    device: DeviceInfo,
    served: Backend,
    report: Callable[[Progress], None],
) -> Loaded:
    settings = draft_settings(checkpoint.config, checkpoint.tensors, settings)
    # Two sets of spinning threads would fight for the cores.
    shares_threads = isinstance(served.ops, ops.CpuOps) and not ops.unsupported_reason(
        checkpoint.config.head_size
    )
    return load(
        checkpoint, settings, served if shares_threads else backend_for(checkpoint, settings, device), report
    )


def _spec(checkpoint: Checkpoint, settings: EngineSettings) -> AttentionSpec:
    return attention_spec(checkpoint.config, settings.page_tokens, settings.kv_cache_dtype == "int8")
