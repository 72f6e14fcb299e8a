"""The `plan` command shows what fits, as text or as JSON."""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from mlxserve.checkpoint.gguf.loaded_formats import REPACKABLE_TYPES
from mlxserve.cli.inspection.plan_ranks import LinkPlan, OneRank
from mlxserve.cli.inspection.planning import ModelPlan, ServerPlan, machine_profile, make_plan, this_machine
from mlxserve.cli.inspection.ps import usage
from mlxserve.cli.servers import read_ledger
from mlxserve.cli.table import table
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.memory.ledger import LedgerState
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size
from mlxserve.launcher import logs
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.server_config import ModelEntry

_BAR_CELLS = 60
_TEXT_COLUMNS = 100
_LABEL_COLUMNS = 10
# For weights, scratch, processes, KV cache, unused and headroom.
_SHADES, _ASCII_SHADES = "█▓▒░ ·", "#%+= ."


def print_plan(
    models: Sequence[ModelEntry], machine_name: str | None, flags: ServerFlags, as_json: bool
) -> int:
    """Returns the exit status."""
    logs.log_to_terminal()
    flags.check()
    is_here = machine_name is None
    plan = make_plan(models, flags, this_machine() if machine_name is None else machine_profile(machine_name))
    running = read_ledger() if is_here else LedgerState()
    print(_as_json(plan, running) if as_json else "\n".join(_lines(plan, running)))
    return 1 if plan.problems else 0


def _as_json(plan: ServerPlan, running: LedgerState) -> str:
    report = {
        "fits": not plan.problems,
        "machine": plan.machine.device.name,
        "assumption": plan.machine.assumption,
        "bandwidth_bytes_per_second": plan.machine.bandwidth_bytes_per_second,
        **asdict(plan.budget),
        "headroom_bytes": plan.budget.headroom_bytes,
        "running_instances_bytes": running.used_bytes,
        "models": list(map(asdict, plan.models)),
    }
    return json.dumps(report, indent=2)


def _lines(plan: ServerPlan, running: LedgerState) -> Iterator[str]:
    machine = plan.machine
    yield _row("Machine", machine.device.name + (f": {machine.assumption}" if machine.assumption else ""))
    limit_bytes, device_bytes = plan.budget.limit_bytes, machine.device.limit_bytes
    lowered = f", of the device's {format_size(device_bytes)}" if limit_bytes < device_bytes else ""
    yield _row("Budget", format_size(limit_bytes) + lowered)
    if (machines := len({rank.host for rank in plan.models[0].ranks})) > 1:
        yield _row("", f"on each of {machines} such machines. The bar is that of rank 0.")
    yield f"\n{_bar(plan)}"
    for model in plan.models:
        yield ""
        yield from _model_lines(model, plan)
    yield ""
    if len(plan.models) > 1 and not plan.problems:
        yield "The models share the room for KV: each has its figures above while the others are idle."
    if running.entries:
        yield _beside_running(plan, running)
    for verdict in plan.problems or ["It fits."]:
        yield printable_line(verdict)


def _row(label: str, text: str) -> str:
    return f"{label:<{_LABEL_COLUMNS}}{printable_line(text)}"


def _bar(plan: ServerPlan) -> str:
    budget = plan.budget
    free_bytes = max(budget.free_bytes, 0)
    kv_bytes = min(free_bytes, sum(model.kv_capacity_bytes for model in plan.models))
    parts = {
        "weights": budget.weights_bytes,
        "scratch": budget.scratch_bytes,
        "processes": budget.process_bytes,
        "KV cache, at most": kv_bytes,
        "spare, and for resizing": free_bytes - kv_bytes,
        "headroom": budget.headroom_bytes,
    }
    shades = _SHADES if (sys.stdout.encoding or "").lower().startswith("utf") else _ASCII_SHADES
    total_bytes = sum(parts.values())
    # Even a small part gets a cell, and the largest takes up the rounding.
    cells = [size and max(1, round(_BAR_CELLS * size / total_bytes)) for size in parts.values()]
    cells[cells.index(max(cells))] += _BAR_CELLS - sum(cells)
    bar = "".join(shade * count for shade, count in zip(shades, cells, strict=True))
    inside = round(_BAR_CELLS * budget.limit_bytes / total_bytes)
    over = f" {format_size(-budget.free_bytes)} over" if budget.free_bytes < 0 else ""
    legend = [
        (shade, name, f"{format_size(size):>12}")
        for shade, (name, size) in zip(shades, parts.items(), strict=True)
        if size
    ]
    return textwrap.indent(f"[{bar[:inside]}]{bar[inside:]}{over}\n{table(legend)}", " " * _LABEL_COLUMNS)


def _model_lines(model: ModelPlan, plan: ServerPlan) -> Iterator[str]:
    yield _row("Model", model.name)
    origin = ", going by its config" if model.sized_from == "config" else ""
    where = " on rank 0" if model.ranks else ""
    yield _row("Weights", f"{format_size(model.weights_bytes)}{where} once loaded{origin}")
    if model.vision_tower == "loaded":
        yield _row("Images", f"the vision tower is {format_size(model.vision_weights_bytes)} of those")
    elif model.vision_tower:
        yield _row(
            "Images", "none, as the KV cache needs the tower's memory; lower --max-model-len to load it"
        )
    if model.kept_types:
        yield _row("Formats", f"{', '.join(model.kept_types)} as in the file")
        is_alone = len(plan.models) == 1 and not model.ranks
        if (
            plan.machine.device.is_gpu
            and is_alone
            and (kinds := sorted(REPACKABLE_TYPES.intersection(model.kept_types)))
        ):
            yield _row("", f"start-up repacks {', '.join(kinds)} if that is faster and leaves this context")
    if model.converted_types:
        yield _row("" if model.kept_types else "Formats", f"{', '.join(model.converted_types)} converted")
    if not model.keeps_kv:
        yield _row("Context", f"{model.max_model_len:,} tokens for each text")
        return
    if model.state_bytes:
        yield _row(
            "State", f"{format_size(model.state_bytes)} a sequence, for at most {model.max_num_seqs} at once"
        )
    capacity = f"{format_size(model.kv_capacity_bytes)}, {model.kv_capacity_tokens:,} tokens"
    growth = f"; grows on demand to {capacity}" if model.kv_capacity_tokens else ""
    yield _row("KV cache", f"{model.kv_bytes_per_token:,} bytes a token{where}{growth}")
    if model.window_tokens:
        size, tokens = format_size(model.window_bytes), f"{model.window_tokens:,} tokens"
        yield _row("Window", f"up to {size} of that a sequence, for its last {tokens} and a prompt's chunk")
    if model.ranks:
        yield _rank_table(model)
    if model.problem:
        return
    contexts = model.context_by_concurrency
    yield _row("Clients", "".join(f"{clients:<9}" for clients in contexts).rstrip())
    yield _row("Context", "".join(f"{tokens:<8,} " for tokens in contexts.values()) + "tokens each")
    if (ceiling := model.calculated_decode_ceiling) and (
        bandwidth := plan.machine.bandwidth_bytes_per_second
    ):
        deep = f"{ceiling[model.max_model_len]:,.0f} at {model.max_model_len:,} tokens deep"
        yield _row("Decode", f"at most {ceiling[0]:,.0f} tok/s for one client, and {deep}")
        yield _row("", f"calculated from {bandwidth / 1e9:,.0f} GB/s of memory bandwidth, not measured")
    else:
        yield _row("Decode", "no ceiling is calculated: this machine's memory bandwidth is not known")
    if model.link and model.one_rank:
        yield from _link_lines(model.link, model.one_rank)


def _rank_table(model: ModelPlan) -> str:
    rows = [("rank", "host", "weights", "scratch", "process", "KV, at most")]
    for each in model.ranks:
        sizes = (each.weights_bytes, each.scratch_bytes, each.process_bytes, each.kv_capacity_bytes)
        weights, scratch, process, kv = map(format_size, sizes)
        rows.append((str(each.rank), each.host, weights, scratch, process, kv))
    return f"{'Ranks':<{_LABEL_COLUMNS}}" + textwrap.indent(table(rows), " " * _LABEL_COLUMNS).lstrip()


def _link_lines(link: LinkPlan, one: OneRank) -> Iterator[str]:
    collectives = f"{link.collectives_per_step} collectives of {format_size(link.collective_bytes)}"
    yield _row("Link", f"{link.calculated_token_seconds * 1e3:.1f} ms a token, for {collectives}")
    each = f"{link.calculated_collective_seconds * 1e6:.0f} us"
    yield _row("", f"calculated from an assumed {each} each with {link.medium}, not measured")
    if not one.fits:
        yield _row("One Mac", "cannot hold this model")
    elif one.break_even_collective_seconds is None:
        yield _row("One rank", "would hold this model too, and have no link to pay for")
    else:
        verdict = "would be faster" if one.is_faster else "would be slower"
        yield _row("One Mac", f"{verdict}, at up to {one.calculated_decode_ceiling:,.0f} tok/s")
        if seconds := one.break_even_collective_seconds:
            yield _row("", f"several are faster where a collective takes under {seconds * 1e6:.0f} us")


def _beside_running(plan: ServerPlan, running: LedgerState) -> str:
    """Running instances give up their pools when asked, but not the rest. The lowest shared limit applies."""
    limit_bytes = min(plan.shared_limit_bytes, running.limit_bytes or plan.shared_limit_bytes)
    kept_bytes = sum(e.fixed_bytes - e.reserved_bytes for e in running.entries if not e.unloadable)
    room_bytes = limit_bytes - headroom_bytes(limit_bytes) - kept_bytes - plan.budget.fixed_bytes
    room_bytes = min(room_bytes, plan.budget.free_bytes)
    room = f"{format_size(room_bytes)} would be left for KV" if room_bytes > 0 else "this would not load"
    return textwrap.fill(
        f"Running instances hold {usage(running)}, which the figures above leave out. Beside them, {room}. "
        "See `mlxserve ps`.",
        _TEXT_COLUMNS,
    )
