"""Works out the memory that a model will need, before its weights are read and without MLX.

`plan` shows these figures, and the server starts from the same ones.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from mlxserve.checkpoint.adapter import read_adapter
from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.mtp import Headers, find_head
from mlxserve.checkpoint.vision.config import TowerCheckpoint
from mlxserve.core.errors import UserError
from mlxserve.core.kv_cache.window import PROMISED_CHUNK_TOKENS, Window
from mlxserve.core.memory.budget import ALLOWANCE_BYTES, Budget, PoolShape, allowed_bytes
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.settings import GPU_STEP_TOKENS, EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import MIB
from mlxserve.sizing import weight_sizes
from mlxserve.sizing.backend_choice import resolve_backend
from mlxserve.sizing.grammar_sizes import standing_grammar_bytes
from mlxserve.sizing.scratch_sizes import (
    Scratch,
    cpu_scratch,
    draft_rows_bytes,
    large_buffer_sequences,
    layers_in_flight,
    mlx_scratch,
    state_copies_bytes,
    widths,
    with_affordable_scores,
    with_state,
)
from mlxserve.sizing.tower_sizes import tower_sizes

logger = logging.getLogger(__name__)

# Resident sizes on Linux, measured with vocabularies of 49,152 and 151,936 tokens.
_ENGINE_BASE_BYTES, _ENGINE_BYTES_PER_TOKEN = 100 * MIB, 700
_FRONT_BASE_BYTES, _FRONT_BYTES_PER_TOKEN = 86 * MIB + ALLOWANCE_BYTES, 320

# Steps are also sized by time, and no device reads more than this of a useful model in that time.
_USEFUL_STEP_TOKENS = 8192
# What a step or a batch above the default may take of the room that the default leaves for KV.
_LARGER_STEPS_SHARE = 1 / 8

# Long enough to keep the device busy, short enough that other streams do not stall behind one step.
_CPU_STEP_TOKENS, _STOCK_CPU_STEP_TOKENS = 256, 64
_GPU_STEP_SCORED, _CPU_STEP_SCORED = 64, 16
# Attention multiplies floats, and at a lower rate than the weights' products.
_ATTENTION_SLOWNESS = 2

# Rounding a head to this many bits hardly changes how often it is right.
_MTP_BITS = 4


@dataclass(frozen=True)
class Footprint:
    """Gives the memory that one model needs, and the limits on a step that the figures allow for."""

    weights_bytes: int
    scratch_bytes: int
    engine_process_bytes: int
    front_process_bytes: int
    active_weights_bytes: int
    """What decoding one token reads: only the chosen experts, and no table that is merely looked up."""
    shape: PoolShape
    limits: SchedulerConfig
    """`max_model_len` is the context that the scratch allows for. The pool may hold less."""
    large_buffer_sequences: int = 0
    """The scratch allows for a decode step of this many sequences to have all its layers in flight."""
    headless: "Footprint | None" = None
    """What the model needs without its MTP head, if it has one that nobody asked for."""
    text_only: "Footprint | None" = None
    """The same without its vision tower."""
    tower_weights_bytes: int = 0
    """The tower's part of `weights_bytes`."""
    kept_types: tuple[str, ...] = ()
    converted_types: tuple[str, ...] = ()
    """The quantised types of a GGUF file that stay as they are in it, and those that do not."""
    most_pool_pages: int | None = None
    """More pages than this would be of no use to it."""

    def kv_limit_bytes(self, settings: EngineSettings) -> int | None:
        return (
            self.most_pool_pages * self.shape.page_bytes if self.most_pool_pages else settings.memory.kv_bytes
        )

    def budget(self, limit_bytes: int) -> Budget:
        """Return the budget of a server that has the limit to itself."""
        return shared_budget([self], limit_bytes)

    def pool_bytes(self, context_tokens: int) -> int:
        """Return what one sequence of this length is charged for its KV."""
        return self.limits.pages_for(context_tokens) * self.shape.charged_page_bytes


def shared_budget(footprints: Sequence[Footprint], limit_bytes: int) -> Budget:
    """Return the budget of one server with all these models: an engine each, and one front for all."""
    process_bytes = sum(each.engine_process_bytes + each.front_process_bytes for each in footprints)
    return Budget(
        limit_bytes,
        weights_bytes=sum(each.weights_bytes for each in footprints),
        scratch_bytes=sum(each.scratch_bytes for each in footprints),
        process_bytes=process_bytes - (len(footprints) - 1) * _FRONT_BASE_BYTES,
    )


def estimate_footprint(
    config: ModelConfig,
    tensors: Mapping[str, TensorEntry] | None,
    settings: EngineSettings,
    device: DeviceInfo,
    draft: Headers | None = None,
    cpu_problem: str | None = None,
    tower: TowerCheckpoint | None = None,
) -> Footprint:
    """Return what a model will need. Without `tensors`, the weights are those that the config describes.

    `draft` is a draft model, or an MTP head from another file. `cpu_problem` says why the CPU kernels do not
    load, if they are known not to.
    """

    def estimate(draft: Headers | None) -> Footprint:
        def at(settings: EngineSettings) -> Footprint:
            return _estimate(config, tensors, settings, device, draft, cpu_problem, tower)

        return at(with_useful_steps(settings, device, at))

    if draft is None and tensors and settings.wants_mtp:
        draft = find_head(config, tensors)
    # Without the tensors, a model of a family that has heads may yet prove to have one.
    is_known = draft or tensors or config.mtp_layer is None
    if settings.speculative == "mtp" and is_known and not (draft and draft[0].is_mtp_head):
        raise UserError(
            f"--speculative mtp is not possible: {settings.draft_model_path or settings.model_path} has no "
            "MTP head. Give one as --draft-model, or leave the flag out."
        )
    footprint = estimate(draft)
    if draft is not None and not settings.needs_drafter:
        footprint = replace(footprint, headless=estimate(None))
    if tower and settings.tower != "required":
        return replace(
            footprint, text_only=estimate_footprint(config, tensors, settings, device, draft, cpu_problem)
        )
    return footprint


def with_block_types(
    footprint: Footprint, model: Headers, settings: EngineSettings, device: DeviceInfo, kept: frozenset[str]
) -> Footprint:
    """Return a model's footprint on a GPU if only these types of GGUF's stay as they are in the file."""
    backend, stored = resolve_backend(model[0], settings, device), weight_sizes.stored_tensors(*model)
    (planned, _), (now, _) = (
        weight_sizes.weights_bytes(
            model[0], stored, weight_sizes.Loading(backend.element_bytes, False, None, each)
        )
        for each in (backend.block_types, kept)
    )
    return replace(footprint, weights_bytes=footprint.weights_bytes + now - planned)


def asked_pages(footprint: Footprint, settings: EngineSettings) -> int:
    return max(
        footprint.limits.pages_for(settings.max_model_len or 1),
        (settings.memory.kv_bytes or 0) // footprint.shape.page_bytes,
    )


def with_useful_steps(
    settings: EngineSettings, device: DeviceInfo, estimate: Callable[[EngineSettings], Footprint]
) -> EngineSettings:
    """Lower a step or a batch that is above the default until its scratch is worth what it takes from KV.

    vLLM's users pass sizes that were meant for other hardware, and they must not keep a model from fitting.
    """
    usual_seqs = min(settings.max_num_seqs, EngineSettings.max_num_seqs)
    if settings.max_step_tokens is None and settings.max_num_seqs == usual_seqs:
        return settings
    usual = estimate(replace(settings, max_num_seqs=usual_seqs, max_step_tokens=None))
    limit_bytes, shape = allowed_bytes(device.limit_bytes, settings.memory), usual.shape
    free_bytes = usual.budget(limit_bytes).free_bytes
    least_pages = asked_pages(usual, settings)
    spare_bytes = min(free_bytes * _LARGER_STEPS_SHARE, free_bytes - least_pages * shape.charged_page_bytes)
    # The context is held still, since a shorter one would hide part of the cost.
    held = replace(settings, max_model_len=usual.limits.max_model_len)

    def is_affordable(seqs: int, tokens: int) -> bool:
        larger = replace(held, max_num_seqs=seqs, max_step_tokens=tokens)
        return free_bytes - estimate(larger).budget(limit_bytes).free_bytes <= spare_bytes

    asked_tokens = settings.max_step_tokens or max(usual.limits.max_step_tokens, settings.max_num_seqs)
    usual_tokens = min(asked_tokens, usual.limits.max_step_tokens)
    seqs, tokens = min(settings.max_num_seqs, _USEFUL_STEP_TOKENS), min(asked_tokens, _USEFUL_STEP_TOKENS)
    while seqs > usual_seqs and not is_affordable(seqs, max(seqs, usual_tokens)):
        seqs = max(seqs // 2, usual_seqs)
    if settings.max_step_tokens is None:
        return replace(settings, max_num_seqs=seqs)
    least_tokens = min(max(seqs, usual_tokens), tokens)
    while tokens > least_tokens and not is_affordable(seqs, tokens):
        tokens = max(tokens // 2, least_tokens)
    return replace(settings, max_num_seqs=seqs, max_step_tokens=tokens)


def warn_if_lowered(settings: EngineSettings, limits: SchedulerConfig) -> None:
    """Say which flags `with_useful_steps` has lowered."""
    asked_seqs = settings.max_num_seqs if settings.max_num_seqs > EngineSettings.max_num_seqs else 0
    for flag, asked, given in (
        ("--max-num-batched-tokens", settings.max_step_tokens or 0, limits.max_step_tokens),
        ("--max-num-seqs", asked_seqs, limits.max_num_seqs),
    ):
        if given < asked:
            logger.warning(
                "%s is lowered from %d to %d: more would take memory from the KV cache for little gain.",
                *(flag, asked, given),
            )


def _estimate(
    config: ModelConfig,
    tensors: Mapping[str, TensorEntry] | None,
    settings: EngineSettings,
    device: DeviceInfo,
    draft: Headers | None,
    cpu_problem: str | None,
    tower: TowerCheckpoint | None,
) -> Footprint:
    shallow, scratch = _shallow(config, tensors, settings, device, cpu_problem, draft, tower)
    if draft and not draft[0].is_mtp_head:
        shallow, scratch = _with_draft(shallow, scratch, draft, settings, device, cpu_problem)
    context_tokens = settings.max_model_len or _affordable_context(shallow, scratch, settings, device)
    return replace(
        shallow,
        scratch_bytes=scratch.at_depth(context_tokens),
        limits=replace(shallow.limits, max_model_len=context_tokens),
    )


def _shallow(
    config: ModelConfig,
    tensors: Mapping[str, TensorEntry] | None,
    settings: EngineSettings,
    device: DeviceInfo,
    cpu_problem: str | None,
    draft: Headers | None = None,
    tower: TowerCheckpoint | None = None,
) -> tuple[Footprint, Scratch]:
    """Return the footprint without the scratch that grows with depth, and the scratch itself.

    It includes an MTP head and a tower. Of a draft model it includes only the states, which limit the batch.
    """
    backend = resolve_backend(config, settings, device, cpu_problem)
    element_bytes, on_cpu_kernels = backend.element_bytes, backend.kind == "cpu_kernels"
    int8_kv = settings.kv_cache_dtype == "int8"

    stored = weight_sizes.stored_tensors(config, tensors)
    if settings.quantize_bits and weight_sizes.is_quantised(stored):
        raise weight_sizes.quantised_twice(settings.model_path)
    loading = weight_sizes.Loading(element_bytes, on_cpu_kernels, settings.quantize_bits, backend.block_types)
    weights_bytes, active_bytes = weight_sizes.weights_bytes(config, stored, loading)
    if settings.adapter_path:
        weights_bytes += read_adapter(settings.adapter_path).most_loaded_bytes

    limits = replace(
        step_limits(config.max_position_embeddings, settings, device.is_gpu, backend.kind == "stock_cpu"),
        even_depth_tokens=_even_depth_tokens(config),
    )
    in_flight = layers_in_flight(config, weights_bytes)
    token_bytes, draft_state_bytes = config.kv_bytes_per_token(element_bytes, int8_kv), 0
    if draft and draft[0].is_mtp_head:
        head_loading = replace(loading, quantize_bits=mtp_bits((config, tensors), draft, settings))
        weights_bytes += weight_sizes.weights_bytes(
            draft[0], weight_sizes.stored_tensors(*draft), head_loading
        )[0]
        token_bytes += draft[0].kv_bytes_per_token(element_bytes, int8_kv)
        limits = replace(limits, mtp=True)
    elif draft:
        draft_state_bytes = 2 * draft[0].state_bytes  # a copy is kept while it drafts
        limits = replace(limits, draft_model=True, draft_has_state=draft_state_bytes > 0)
    vision = tower and tower_sizes(tower, loading, device.is_gpu, limits.max_step_tokens)
    whole_tokens = vision.limits.tile_tokens if vision and vision.limits.whole_tiles else 0
    if vision:
        weights_bytes += vision.weights_bytes
        limits = replace(limits, tower=vision.limits)
    # A resize and the device's largest buffer go by one layer's share, so it must be the largest layer's.
    full = (each for each in config.attentions if not each.window_tokens)
    layers = token_bytes // max(each.bytes_per_token(element_bytes, int8_kv) for each in full)
    if window_bytes := config.window_bytes_per_token(element_bytes, int8_kv):
        windowed = (each for each in config.attentions if each.window_tokens)
        layers = min(
            layers, window_bytes // max(each.bytes_per_token(element_bytes, int8_kv) for each in windowed)
        )
        chunk_tokens = max(min(limits.max_step_tokens, PROMISED_CHUNK_TOKENS), whole_tokens)
        cost = Fraction(window_bytes, token_bytes)
        limits = replace(
            limits,
            window=Window(config.window_tokens, window_bytes, cost, settings.page_tokens, chunk_tokens),
        )
    shape = PoolShape(layers, settings.page_tokens, token_bytes, device.max_buffer_bytes)
    free_bytes = allowed_bytes(device.limit_bytes, settings.memory) - weights_bytes
    if window_bytes:  # each place in the batch takes scratch, which is lost if its window would not fit
        windows = max(free_bytes // (config.window_tokens * window_bytes), 1)
        limits = replace(limits, max_num_seqs=min(limits.max_num_seqs, windows))
    states_bytes = limits.max_num_seqs * draft_state_bytes
    if config.recurrences:
        copies_bytes = 0 if on_cpu_kernels else state_copies_bytes(config, in_flight)
        limits, states_bytes = _with_states(
            config, limits, shape, copies_bytes + draft_state_bytes, free_bytes
        )
    if device.is_gpu:
        limits = with_affordable_scores(config, limits, element_bytes, free_bytes)
    longest = replace(limits, max_step_tokens=limits.max_step_tokens + whole_tokens)
    if on_cpu_kernels:
        scratch = cpu_scratch(config, longest, settings.threads)
    else:
        scratch = mlx_scratch(config, longest, element_bytes, device.is_gpu, int8_kv)
    if vision:
        scratch = replace(
            scratch, fixed_bytes=max(scratch.fixed_bytes, vision.layer_bytes) + vision.held_bytes
        )
    scratch = replace(scratch, fixed_bytes=scratch.fixed_bytes + states_bytes)
    engine_bytes, front_bytes = process_sizes(config.vocab_size)
    engine_bytes += standing_grammar_bytes(config.vocab_size, settings, device)
    kept_types, converted_types = weight_sizes.gguf_types(config, stored, loading)
    shallow = Footprint(
        weights_bytes=weights_bytes,
        scratch_bytes=scratch.fixed_bytes,
        engine_process_bytes=engine_bytes,
        front_process_bytes=front_bytes,
        active_weights_bytes=active_bytes,
        shape=shape,
        limits=limits,
        large_buffer_sequences=large_buffer_sequences(config, in_flight, limits),
        tower_weights_bytes=vision.weights_bytes if vision else 0,
        kept_types=kept_types,
        converted_types=converted_types,
    )
    return shallow, scratch


def _with_states(
    config: ModelConfig, limits: SchedulerConfig, shape: PoolShape, copies_bytes: int, free_bytes: int
) -> tuple[SchedulerConfig, int]:
    """A sequence's `copies_bytes` come out of the same share as its state."""
    state_bytes = config.state_bytes
    free_bytes = free_bytes * state_bytes // (state_bytes + copies_bytes)
    limits, states_bytes = with_state(limits, state_bytes, shape.page_bytes, free_bytes)
    # A snapshot is copied once more, into the layout of the pool.
    states_bytes += state_bytes + (limits.max_num_seqs + limits.speculates) * copies_bytes
    return limits, states_bytes + draft_rows_bytes(config, limits)


def mtp_bits(served: Headers, head: Headers, settings: EngineSettings) -> int | None:
    """Return the bits to quantise a head to. A head in floats would be slow beside a quantised model."""
    model_is, head_is = (
        weight_sizes.is_quantised(weight_sizes.stored_tensors(*each)) for each in (served, head)
    )
    return _MTP_BITS if (model_is or settings.quantize_bits) and not head_is else None


def draft_settings(
    config: ModelConfig, tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings
) -> EngineSettings:
    """Return the served model's settings without its adapter. A draft model that is quantised stays so."""
    settings = replace(settings, adapter_path=None)
    return (
        replace(settings, quantize_bits=None)
        if weight_sizes.is_quantised(weight_sizes.stored_tensors(config, tensors))
        else settings
    )


def _with_draft(
    served: Footprint,
    served_scratch: Scratch,
    draft: Headers,
    settings: EngineSettings,
    device: DeviceInfo,
    cpu_problem: str | None,
) -> tuple[Footprint, Scratch]:
    config, tensors = draft
    settings = replace(draft_settings(config, tensors, settings), max_num_seqs=served.limits.max_num_seqs)
    # Past its own context it only drafts badly.
    config = replace(config, max_position_embeddings=served.limits.max_model_len)
    small, small_scratch = _shallow(config, tensors, settings, device, cpu_problem)
    # One page holds the KV of both. What counts about layers is the share of the largest.
    bytes_per_token = served.shape.bytes_per_token + small.shape.bytes_per_token
    # Even the draft model's layers with a window keep theirs there.
    bytes_per_token += small.limits.window.bytes_per_token if small.limits.window else 0
    layers = bytes_per_token // max(
        each.shape.bytes_per_token // each.shape.layers for each in (served, small)
    )
    if window := served.limits.window:
        window, layers = (
            replace(window, page_cost=Fraction(window.bytes_per_token, bytes_per_token)),
            served.shape.layers,
        )
    # They take turns, so they share their scratch.
    scratch = Scratch.shared_by([served_scratch, small_scratch])
    return replace(
        served,
        weights_bytes=served.weights_bytes + small.weights_bytes,
        scratch_bytes=scratch.fixed_bytes,
        engine_process_bytes=served.engine_process_bytes + _ENGINE_BYTES_PER_TOKEN * config.vocab_size,
        shape=replace(served.shape, bytes_per_token=bytes_per_token, layers=layers),
        limits=replace(served.limits, window=window),
    ), scratch


def process_sizes(vocab_size: int) -> tuple[int, int]:
    """Return the resident sizes of the engine and of the front."""
    engine_bytes = _ENGINE_BASE_BYTES + _ENGINE_BYTES_PER_TOKEN * vocab_size
    return engine_bytes, _FRONT_BASE_BYTES + _FRONT_BYTES_PER_TOKEN * vocab_size


def step_limits(
    model_tokens: int, settings: EngineSettings, is_gpu: bool, on_stock_cpu: bool
) -> SchedulerConfig:
    if settings.max_model_len is not None and settings.max_model_len > model_tokens:
        raise UserError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{model_tokens}. Lower it. If RoPE scaling lets this model go further, raise "
            "max_position_embeddings in its config too."
        )
    step_tokens = GPU_STEP_TOKENS if is_gpu else _STOCK_CPU_STEP_TOKENS if on_stock_cpu else _CPU_STEP_TOKENS
    return SchedulerConfig(
        page_tokens=settings.page_tokens,
        max_model_len=settings.max_model_len or model_tokens,
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_step_tokens or max(step_tokens, settings.max_num_seqs),
        max_step_scored=_GPU_STEP_SCORED if is_gpu else _CPU_STEP_SCORED,
        prefix_caching=settings.prefix_caching,
        step_seconds=settings.step_seconds,
        ngram_drafts=settings.speculative in ("auto", "ngram"),
    )


def _even_depth_tokens(config: ModelConfig) -> int:
    """Return the depth at which attention takes as long as the weights' products."""
    qkv, inner, _ = widths(config)
    attended = max(attention.query_size for attention in config.attentions)
    layer_products = config.hidden_size * (qkv + attended + 3 * inner)
    weight_products = (
        layer_products * len(config.layers) // sum(not each.window_tokens for each in config.attentions)
    )
    return max(weight_products // (2 * attended * _ATTENTION_SLOWNESS), 1)


def _affordable_context(
    shallow: Footprint, scratch: Scratch, settings: EngineSettings, device: DeviceInfo
) -> int:
    """Scratch for a context that the pool cannot hold would only take room from the pool."""
    shape = shallow.shape
    free_bytes = shallow.budget(allowed_bytes(device.limit_bytes, settings.memory)).free_bytes
    page_bytes, depth_bytes = shape.charged_page_bytes, shape.page_tokens * scratch.bytes_per_context_token
    pages = free_bytes // (page_bytes + depth_bytes)
    if window := shallow.limits.window:  # the context is longer than the window, or else it all counts twice
        pages = max(
            (free_bytes - window.cost(window.most_pages) * page_bytes) // (page_bytes + depth_bytes),
            free_bytes // (page_bytes * (1 + window.page_cost) + depth_bytes),
        )
    if settings.memory.kv_bytes is not None:
        pages = min(pages, settings.memory.kv_bytes // shape.page_bytes)
    return min(shallow.limits.max_model_len, max(pages, 1) * shape.page_tokens)
