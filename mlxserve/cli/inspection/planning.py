"""Works out what fits on a machine, by the same arithmetic with which the server starts."""

import asyncio
import contextlib
import itertools
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from mlxserve.catalog.locate import cached_head, head_name, locate_headers
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.encoder import EncoderConfig
from mlxserve.checkpoint.mtp import Headers, described_head, find_head, is_sidecar, read_sidecar
from mlxserve.checkpoint.opening import needs_own_decoder
from mlxserve.checkpoint.vision.config import TowerCheckpoint
from mlxserve.checkpoint.vision.opening import find_tower, warn_of_no_tower
from mlxserve.cli.inspection.plan_ranks import (
    LinkPlan,
    OneRank,
    RankPlan,
    compare_with_one,
    on_separate_macs,
    plan_link,
    plan_ranks,
    read_bytes,
)
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import Budget, allowed_bytes, memory_limit_bytes
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.server_config import ModelEntry
from mlxserve.sizing.compat_probe import ask_footprint
from mlxserve.sizing.encoder_footprint import estimate_encoder
from mlxserve.sizing.footprint import (
    Footprint,
    estimate_footprint,
    shared_budget,
    warn_if_lowered,
)
from mlxserve.sizing.optional_parts import with_affordable_parts
from mlxserve.sizing.preflight import AnyHeaders, read_headers
from mlxserve.sizing.rank_budget import RankMemory, machine_budget, rank_footprint, tightest_pages
from mlxserve.sizing.scratch_sizes import served_context
from mlxserve.sizing.splitting import cannot_split_compat
from mlxserve.supervisor.process import describe_device

_BYTES_PER_GB = 10**9  # of bandwidth; RAM is sold in powers of two

_CLIENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Machine:
    device: DeviceInfo
    bandwidth_bytes_per_second: int | None
    assumption: str | None = None
    """For a profile, how its limit was arrived at."""


def _profiles() -> dict[str, Any]:
    return tomllib.loads(resources.files("mlxserve.configs").joinpath("machines.toml").read_text("utf-8"))


def machine_profile(name: str) -> Machine:
    profiles, name = _profiles(), name.lower()
    chips, working_sets = profiles["bandwidth"], profiles["working_set"]
    chip, _, ram = name.rpartition("-")
    if ram not in chips.get(chip, {}):
        choices = "; ".join(f"{each}-{'/'.join(options)}" for each, options in chips.items())
        raise UserError(f"There is no machine {name!r}. Write CHIP-GB, as in m4-max-128, from: {choices}.")
    limit_bytes = int(working_sets["gib"][ram] * GIB)
    return Machine(
        DeviceInfo(name, is_gpu=True, limit_bytes=limit_bytes, memory_bytes=int(ram) * GIB),
        chips[chip][ram] * _BYTES_PER_GB,
        f"the GPU's working set is assumed to be macOS {working_sets['macos']}'s for {ram} GB of RAM",
    )


def this_machine() -> Machine:
    device = asyncio.run(describe_device())
    return Machine(device, known_bandwidth(device))


def known_bandwidth(device: DeviceInfo) -> int | None:
    """Return the bytes a second of a device that Metal names like "Apple M4 Max"."""
    chip = "-".join(device.name.lower().removeprefix("apple ").split())
    gb_per_second: int | None = (
        _profiles()["bandwidth"].get(chip, {}).get(str((device.memory_bytes or 0) // GIB))
    )
    return gb_per_second and gb_per_second * _BYTES_PER_GB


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
    max_num_seqs: int
    state_bytes: int
    """Of one sequence, in a model with recurrent layers."""
    window_tokens: int
    window_bytes_per_token: int
    """What the layers with a sliding window hold, beside `kv_bytes_per_token`, of each token within it."""
    window_bytes: int
    """The most that they hold of one sequence."""
    kept_types: list[str]
    """These types of a GGUF file stay as they are in it."""
    converted_types: list[str]
    ranks: list[RankPlan]
    """Empty for one rank. With several, the sizes above are those of rank 0."""
    link: LinkPlan | None
    one_rank: OneRank | None
    keeps_kv: bool
    """An encoder keeps none, and does not decode."""
    vision_tower: Literal["loaded", "left out"] | None
    """It is left out if the KV cache needs its memory."""
    vision_weights_bytes: int
    """The tower's part of `weights_bytes`. Its scratch and its cache are in `scratch_bytes`."""


@dataclass(frozen=True)
class ServerPlan:
    machine: Machine
    budget: Budget
    """Of rank 0's machine, with the pinned models and the largest that loads on demand."""
    models: list[ModelPlan]
    shared_limit_bytes: int
    """What the device and --memory-limit allow all servers together."""

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(model.problem for model in self.models if model.problem))


@dataclass(frozen=True)
class _Sized:
    name: str
    model_tokens: int
    has_tensors: bool
    settings: EngineSettings
    footprints: list[Footprint]
    """One for each rank."""
    state_bytes: int = 0
    link: LinkPlan | None = None
    unsplit: Footprint | None = None
    has_tower: bool = False


def make_plan(models: Sequence[ModelEntry], flags: ServerFlags, machine: Machine) -> ServerPlan:
    """Plan one server. Each model is sized beside the pinned ones, with their pools empty."""
    limit_bytes = memory_limit_bytes(machine.device.limit_bytes, flags.memory())
    sized = [_size(model.model, model.flags, machine) for model in models]
    is_pinned = [model.idle_seconds is None for model in models]
    sized = _with_affordable_parts(sized, is_pinned, limit_bytes)
    pinned = list(itertools.compress(sized, is_pinned))

    def members(model: _Sized) -> list[RankMemory]:
        others = [each.footprints for each in pinned if each is not model]
        return [
            RankMemory(
                footprint, machine.device, limit_bytes, [each[rank] for each in others if rank < len(each)]
            )
            for rank, footprint in enumerate(model.footprints)
        ]

    def budget_of(model: _Sized) -> Budget:
        if ranks := model.settings.ranks:
            return machine_budget(ranks, members(model), 0)
        return shared_budget([model.footprints[0], *members(model)[0].siblings], limit_bytes)

    plans = [_plan_model(each, members(each), budget_of(each), machine) for each in sized]
    budget = min(map(budget_of, sized), key=lambda each: each.free_bytes)
    shared = replace(flags.memory(), utilization=None)
    return ServerPlan(machine, budget, plans, allowed_bytes(machine.device.limit_bytes, shared))


def _size(model: str, flags: ServerFlags, machine: Machine) -> _Sized:
    ranks, device = flags.ranks(), machine.device
    if ranks and machine.assumption and not flags.hostfile:
        ranks = on_separate_macs(ranks)
    (config, tensors), tower = _fetch_headers(model, flags)
    settings = flags.engine_settings(Path(model), Path(flags.draft_model) if flags.draft_model else None)
    settings = replace(settings, ranks=ranks)
    if isinstance(config, EncoderConfig):
        footprint = estimate_encoder(config, tensors, settings, device)
        return _Sized(model, config.max_position_embeddings, tensors is not None, settings, [footprint])
    if isinstance(config, CompatConfig):
        if ranks:
            raise cannot_split_compat(config)
        model_tokens, footprint = ask_footprint(config, tensors, settings, device)
        return _Sized(model, model_tokens, tensors is not None, settings, [footprint])
    draft = _fetch_draft(flags.draft_model, config) if flags.draft_model else None
    if flags.wants_mtp and not (tensors and find_head(config, tensors)):
        draft = _head_of_alias(model, config, is_downloaded=tensors is not None)
    whole = estimate_footprint(config, tensors, settings, device, draft, tower=tower)
    sized = _Sized(
        model,
        config.max_position_embeddings,
        tensors is not None,
        settings,
        [whole],
        config.state_bytes,
        has_tower=tower is not None,
    )
    if ranks is None:
        return sized
    footprints = [
        rank_footprint((config, tensors), settings, device, rank, draft) for rank in range(ranks.size)
    ]
    element_bytes = 2 if device.is_gpu and settings.dtype != "float32" else 4
    return replace(
        sized,
        footprints=footprints,
        link=plan_link(config, ranks, element_bytes, device.is_gpu),
        unsplit=whole,
    )


def _head_of_alias(model: str, config: ModelConfig, is_downloaded: bool) -> Headers | None:
    """A head that is not here comes with its model's download. The server does without a damaged one."""
    if config.mtp_layer is None or head_name(model) is None:
        return None
    if head := cached_head(model):
        with contextlib.suppress(UserError):
            return read_sidecar(head, config)
    return None if is_downloaded else (described_head(config), None)


def _with_affordable_parts(sized: list[_Sized], is_pinned: list[bool], limit_bytes: int) -> list[_Sized]:
    """As at start-up, the pinned models decide together, and each of the others beside them."""
    pinned = list(itertools.compress(sized, is_pinned))

    def affordable(model: _Sized) -> _Sized:
        together = [model, *(each for each in pinned if each is not model)]
        own, *_ = with_affordable_parts(
            [(each.footprints[0], each.settings) for each in together], limit_bytes
        )
        return replace(model, footprints=[own, *model.footprints[1:]])

    return list(map(affordable, sized))


def _fetch_draft(model: str, served: ModelConfig) -> Headers:
    with tempfile.TemporaryDirectory(prefix="mlxserve-plan-") as folder:
        if is_sidecar(path := locate_headers(model, Path(folder))):
            return read_sidecar(path, served)
        config, tensors = read_headers(path)
    if not isinstance(config, ModelConfig):
        raise needs_own_decoder("--draft-model", config)
    return config, tensors


def _fetch_headers(model: str, flags: ServerFlags) -> tuple[AnyHeaders, TowerCheckpoint | None]:
    with tempfile.TemporaryDirectory(prefix="mlxserve-plan-") as folder:
        path = locate_headers(model, Path(folder))
        headers = read_headers(path, flags.hf_overrides)
        return headers, find_tower(flags.engine_settings(path), headers[0], warn_of_no_tower)


def _plan_model(model: _Sized, members: list[RankMemory], budget: Budget, machine: Machine) -> ModelPlan:
    footprint, shape = model.footprints[0], model.footprints[0].shape
    ranks, kv_bytes = model.settings.ranks, footprint.kv_limit_bytes(model.settings)
    warn_if_lowered(model.settings, footprint.limits)
    pages, context_tokens, problem = 0, 0, None
    try:
        if ranks:
            pages = tightest_pages(ranks, members, kv_bytes)
        else:
            pages = budget.capacity_pages(shape, kv_bytes, machine.device)
        if wanted_tokens := model.settings.max_model_len:
            budget.require(footprint.pool_bytes(wanted_tokens), machine.device)
        context_tokens = served_context(footprint.limits, model.model_tokens, wanted_tokens, pages)
    except UserError as error:
        problem = str(error)
    one_rank = None
    if model.unsplit and model.link:
        one_rank = compare_with_one(
            model.unsplit,
            budget.limit_bytes,
            read_bytes(ranks, model.footprints, 0),
            model.link,
            machine.bandwidth_bytes_per_second,
        )
    window = footprint.limits.window
    most_clients = (
        footprint.limits.max_num_seqs if footprint.limits.has_state or window else max(_CLIENT_COUNTS)
    )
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
            clients: min(context_tokens, footprint.limits.tokens_within(pages // clients))
            for clients in _CLIENT_COUNTS
            if clients <= most_clients
        },
        calculated_decode_ceiling=_decode_ceiling(model, context_tokens, machine),
        problem=problem,
        max_num_seqs=footprint.limits.max_num_seqs,
        state_bytes=model.state_bytes,
        window_tokens=window.tokens if window else 0,
        window_bytes_per_token=window.bytes_per_token if window else 0,
        window_bytes=window.most_bytes if window else 0,
        kept_types=list(footprint.kept_types),
        converted_types=list(footprint.converted_types),
        ranks=plan_ranks(ranks, model.footprints, pages) if ranks else [],
        link=model.link,
        one_rank=one_rank,
        keeps_kv=not footprint.limits.whole_prompts,
        vision_tower="loaded" if footprint.limits.tower else "left out" if model.has_tower else None,
        vision_weights_bytes=footprint.tower_weights_bytes,
    )


def _decode_ceiling(model: _Sized, context_tokens: int, machine: Machine) -> dict[int, float] | None:
    """A token cannot come faster than memory delivers the active weights and the whole context."""
    if (bandwidth := machine.bandwidth_bytes_per_second) is None or model.footprints[0].limits.whole_prompts:
        return None
    link_seconds = model.link.calculated_token_seconds if model.link else 0
    return {
        depth: round(
            1 / (read_bytes(model.settings.ranks, model.footprints, depth) / bandwidth + link_seconds), 1
        )
        for depth in (0, context_tokens)
    }
