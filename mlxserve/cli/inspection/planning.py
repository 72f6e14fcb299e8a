"""What fits on a machine, by the arithmetic with which the server starts."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlxserve.catalog.locate import locate_headers
from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.footprint import Footprint, Headers, estimate_footprint, shared_budget
from mlxserve.checkpoint.foreign.asking import ask_footprint
from mlxserve.checkpoint.foreign.checkpoint import needs_own_decoder
from mlxserve.checkpoint.foreign.config import ForeignConfig, parse_any_config
from mlxserve.checkpoint.gguf.config import ROPE_DIVISORS, read_architecture, read_config
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.gguf.tensors import tensor_table
from mlxserve.checkpoint.safetensors import read_tensor_table, shard_names
from mlxserve.checkpoint.state_sizes import served_context
from mlxserve.cli.flags import ServerFlags
from mlxserve.cli.inspection.machines import Machine
from mlxserve.core.budget import Budget, memory_limit_bytes
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import ceil_div

_CLIENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)

_AnyHeaders = tuple[ModelConfig | ForeignConfig, Mapping[str, TensorEntry] | None]


@dataclass(frozen=True)
class ModelPlan:
    name: str
    sized_from: str
    """Either "tensors", or "config" if the weights are not on this disk."""
    weights_bytes: int
    active_weights_bytes: int
    scratch_bytes: int
    kv_bytes_per_token: int
    kv_capacity_bytes: int
    kv_capacity_tokens: int
    max_model_len: int
    context_by_concurrency: dict[int, int]
    calculated_decode_ceiling: dict[int, float] | None
    """Tokens a second for one client, by the depth of its context."""
    problem: str | None


@dataclass(frozen=True)
class Plan:
    machine: Machine
    budget: Budget
    models: list[ModelPlan]

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(model.problem for model in self.models if model.problem))


@dataclass(frozen=True)
class _Sized:
    name: str
    model_tokens: int
    has_tensors: bool
    settings: EngineSettings
    footprint: Footprint


def make_plan(models: Sequence[str], flags: ServerFlags, machine: Machine) -> Plan:
    """For one server with all these models loaded. Each pool's capacity is that with the others idle."""
    limit_bytes = memory_limit_bytes(machine.device.limit_bytes, flags.memory())
    sized = [_size(model, flags, machine.device) for model in models]
    budget = shared_budget([each.footprint for each in sized], limit_bytes)
    return Plan(machine, budget, [_plan_model(each, budget, machine) for each in sized])


def _size(model: str, flags: ServerFlags, device: DeviceInfo) -> _Sized:
    config, tensors = _fetch_headers(model)
    settings = flags.engine_settings(Path(model), Path(flags.draft_model) if flags.draft_model else None)
    if isinstance(config, ForeignConfig):
        model_tokens, footprint = ask_footprint(config, tensors, settings, device)
        return _Sized(model, model_tokens, tensors is not None, settings, footprint)
    draft = _fetch_draft(flags.draft_model) if flags.draft_model else None
    footprint = estimate_footprint(config, tensors, settings, device, draft)
    return _Sized(model, config.max_position_embeddings, tensors is not None, settings, footprint)


def _fetch_draft(model: str) -> Headers:
    config, tensors = _fetch_headers(model)
    if isinstance(config, ForeignConfig):
        raise needs_own_decoder("--draft-model", config)
    return config, tensors


def _fetch_headers(model: str) -> _AnyHeaders:
    with tempfile.TemporaryDirectory(prefix="mlxserve-plan-") as folder:
        return _read_headers(locate_headers(model, Path(folder)))


def _read_headers(path: Path) -> _AnyHeaders:
    if path.is_dir():
        config = parse_any_config(read_json(path / "config.json"), str(path / "config.json"))
        is_whole = all((path / name).exists() for name in shard_names(path))
        return config, read_tensor_table(path) if is_whole else None
    headers = read_parts(path)
    architecture = read_architecture(headers[0].fields)
    tensors = tensor_table(headers)
    # It has no bearing on size, and its data may not have been fetched.
    tensors.pop(ROPE_DIVISORS, None)
    return read_config(headers[0].fields, architecture, tensors), tensors


def _plan_model(model: _Sized, budget: Budget, machine: Machine) -> ModelPlan:
    footprint, shape = model.footprint, model.footprint.shape
    pages, context_tokens, problem = 0, 0, None
    try:
        pages = budget.capacity_pages(shape, model.settings.memory.kv_bytes, machine.device)
        if wanted_tokens := model.settings.max_model_len:
            wanted_pages = ceil_div(wanted_tokens, shape.page_tokens)
            budget.require(wanted_pages * shape.charged_page_bytes, machine.device)
        context_tokens = served_context(footprint.limits, model.model_tokens, wanted_tokens, pages)
    except UserError as error:
        problem = str(error)
    return ModelPlan(
        name=model.name,
        sized_from="tensors" if model.has_tensors else "config",
        weights_bytes=footprint.weights_bytes,
        active_weights_bytes=footprint.active_weights_bytes,
        scratch_bytes=footprint.scratch_bytes,
        kv_bytes_per_token=shape.bytes_per_token,
        kv_capacity_bytes=pages * shape.page_bytes,
        kv_capacity_tokens=pages * shape.page_tokens,
        max_model_len=context_tokens,
        context_by_concurrency={
            clients: min(context_tokens, pages // clients * shape.page_tokens) for clients in _CLIENT_COUNTS
        },
        calculated_decode_ceiling=_decode_ceiling(footprint, context_tokens, machine),
        problem=problem,
    )


def _decode_ceiling(footprint: Footprint, context_tokens: int, machine: Machine) -> dict[int, float] | None:
    """A token cannot come faster than memory delivers the active weights and the whole context."""
    if (bandwidth := machine.bandwidth_bytes_per_second) is None:
        return None
    return {
        depth: round(
            bandwidth / (footprint.active_weights_bytes + depth * footprint.shape.bytes_per_token), 1
        )
        for depth in (0, context_tokens)
    }
