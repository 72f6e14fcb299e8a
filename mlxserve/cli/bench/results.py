"""Turns samples into the JSON document, from which the tables and the plot are drawn."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mlxserve.cli.bench.plan import SWEEPS, BenchPlan, Case
from mlxserve.cli.bench.sweep import Outcome, Outcomes
from mlxserve.core.version import __version__

Json = dict[str, Any]
FORMAT_VERSION = 1
PERCENTILES = (50, 90, 99)
_FEWEST_DEPTHS = 3
_LOOPING_SHARE = 0.3


def document(plan: BenchPlan, results: Mapping[str, Outcomes], not_speculating: Sequence[str]) -> Json:
    """Build the document. `not_speculating` names the servers that are known to make no drafts."""
    servers = []
    for name, outcomes in results.items():
        rows = [_row(case, outcome) for case, outcome in outcomes.items()]
        notes = _notes(plan, rows, name in not_speculating)
        servers.append({"name": name, "results": rows, "cliff": _depth_cliff(rows), "notes": notes})
    return {"version": FORMAT_VERSION, "mlxserve": __version__, "plan": asdict(plan), "servers": servers}


def has_failures(report: Json) -> bool:
    rows = [row for server in report["servers"] for row in server["results"]]
    return any(row["failed"] for row in rows) or not measured(rows)


def measured(rows: Sequence[Json], measure: str | None = None) -> list[Json]:
    return [row for row in rows if row["rounds"] and measure in (None, row["measure"])]


def spread(values: Sequence[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def ratios(results: Mapping[str, Outcomes], pairs: Sequence[tuple[str, str]]) -> list[Json]:
    """Return the ratios of each pair. Each is taken within a round, whose two figures are close in time."""
    rows = []
    for name, baseline in pairs:
        for case, outcome in results[name].items():
            ours, theirs = outcome.samples, results[baseline][case].samples
            if turns := ours.keys() & theirs.keys():
                values = [ours[turn].tokens_per_second / theirs[turn].tokens_per_second for turn in turns]
                rows.append({"server": name, "baseline": baseline, **asdict(case), "ratio": spread(values)})
    return rows


def cliff(depths: Sequence[float], token_ms: Sequence[float]) -> Json:
    """Fits by relative error, or the deep and slow points alone would place the line."""
    times = np.array(token_ms)
    slope, intercept = np.polyfit(depths, times, 1, w=1 / times)
    # A line that falls to zero fits nothing, and must not give a negative ratio.
    above = times / np.maximum(intercept + slope * np.array(depths), times.min() / 100)
    apart = np.maximum(above, 1 / above)
    return {
        "ratio": float(apart.max()),
        "at_depth": round(depths[int(apart.argmax())]),
        "step_ratio": float(max(later / earlier for earlier, later in itertools.pairwise(above))),
        "intercept_ms": float(intercept),
        "slope_ms_per_1000_tokens": float(slope * 1000),
    }


def mean_depth(row: Json) -> float:
    return float(row["prompt_tokens"] + row["completion_tokens"] / 2)


def _depth_cliff(rows: Sequence[Json]) -> Json | None:
    points = measured(rows, "depth")
    depths = list(map(mean_depth, points))
    if len(set(depths)) < _FEWEST_DEPTHS:
        return None
    return cliff(depths, [1000 / row["tokens_per_second"]["median"] for row in points])


def _row(case: Case, outcome: Outcome) -> Json:
    samples = [outcome.samples[turn] for turn in sorted(outcome.samples)]
    rates = [sample.tokens_per_second for sample in samples]
    row = asdict(case) | {"skipped": outcome.skipped, "failed": outcome.failed, "rounds": rates}
    if not samples:
        return row
    replies = [reply for sample in samples for reply in sample.replies]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    shares = [sample.repeated_share for sample in samples if sample.repeated_share is not None]
    # At depth, the first token waits for as much of the prompt as happens not to be cached.
    first_tokens = [] if case.measure == "depth" else [reply.first_token_seconds for reply in replies]
    row |= {
        "tokens_per_second": spread(rates),
        "first_token_ms": _percentiles_ms(first_tokens),
        "inter_token_ms": _percentiles_ms([gap for reply in replies for gap in reply.inter_token_seconds]),
        "prompt_tokens": statistics.fmean(reply.prompt_tokens for reply in replies),
        "completion_tokens": statistics.fmean(reply.completion_tokens for reply in replies),
        "cached_tokens": statistics.fmean(cached) if cached else None,
        "repeated_share": statistics.fmean(shares) if shares else None,
    }
    if case.measure == "freeze":
        row["longest_pause_ms"] = spread([1000 * (s.longest_pause_seconds or 0) for s in samples])
        row["short_first_token_ms"] = spread([1000 * (s.short_first_token_seconds or 0) for s in samples])
    if waits := [sample.fairness for sample in samples if sample.fairness]:
        row["newcomer_first_token_ms"] = spread([1000 * wait.beside_seconds for wait in waits])
        row["alone_first_token_ms"] = spread([1000 * wait.alone_seconds for wait in waits])
        row["reply_ms"] = spread([1000 * wait.reply_seconds for wait in waits])
        row["share_of_limit"] = spread([wait.beside_seconds / wait.limit_seconds for wait in waits])
    return row


def _percentiles_ms(seconds: Sequence[float]) -> Json | None:
    if not seconds:
        return None
    values = np.percentile(seconds, PERCENTILES) * 1000
    return {f"p{percent}": float(value) for percent, value in zip(PERCENTILES, values, strict=True)}


def _notes(plan: BenchPlan, rows: Sequence[Json], not_speculating: bool) -> list[str]:
    notes = []
    if any(row["cached_tokens"] is None for row in measured(rows, "prefill")):
        notes.append("The server does not report cached tokens. Every prefill prompt was new to it.")
    decodes = [row for row in measured(rows) if row["measure"] in SWEEPS and row["measure"] != "prefill"]
    if any(row["completion_tokens"] < plan.decode_tokens for row in decodes):
        notes.append("Some answers stopped early, despite ignore_eos. Rates count the tokens that came.")
    share = max((row["repeated_share"] for row in decodes), default=0)
    if share > _LOOPING_SHARE and not not_speculating:
        notes.append(
            f"Answers to random words looped: up to {share:.0%} repeats earlier text. If the server "
            "speculates, these rates flatter it: turn that off, or use --measures text."
        )
    return notes
