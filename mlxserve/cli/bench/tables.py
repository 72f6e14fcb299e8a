"""Prints the results as tables of text."""

from collections.abc import Sequence

from mlxserve.cli.bench.measures import FAIR_FACTOR
from mlxserve.cli.bench.results import PERCENTILES, Json, measured
from mlxserve.cli.table import table
from mlxserve.core.terminal import printable_line

_PERCENTILES = "/".join(f"p{percent}" for percent in PERCENTILES)


def as_text(report: Json) -> str:
    blocks = [_server(server) for server in report["servers"]]
    if report.get("ratios"):
        blocks.append(_ratios(report))
    return "\n\n".join(blocks)


def _server(server: Json) -> str:
    heads = (
        "Measure",
        "Prompt",
        "Answer",
        "tok/s (range)",
        "First token, ms",
        "Between tokens, ms",
        "Repeats",
    )
    rows = [heads, ("", "", "", "", _PERCENTILES, _PERCENTILES, "")]
    rows += [
        (
            _label(row),
            f"{row['prompt_tokens']:.0f}",
            f"{row['completion_tokens']:.0f}",
            _spread(row["tokens_per_second"], 1),
            _percentiles(row["first_token_ms"], 0),
            _percentiles(row["inter_token_ms"], 1),
            "" if row["repeated_share"] is None else f"{row['repeated_share']:.0%}",
        )
        for row in measured(server["results"])
    ]
    lines = [*_findings(server), *(f"Note: {note}" for note in server["notes"])]
    return "\n".join([printable_line(server["name"]), table(rows), *map(printable_line, lines)])


def _findings(server: Json) -> list[str]:
    lines = []
    if fit := server["cliff"]:
        lines.append(
            f"Cliff: time per token is within {fit['ratio']:.2f}x of a line of {fit['intercept_ms']:.1f} ms "
            f"{fit['slope_ms_per_1000_tokens']:+.2f} ms per 1,000 tokens (furthest at {fit['at_depth']:,}); "
            f"largest step {fit['step_ratio']:.2f}x."
        )
    for row in measured(server["results"], "freeze"):
        lines.append(
            f"Freeze: longest pause of a running stream {_spread(row['longest_pause_ms'], 0)} ms; "
            f"first token of a short prompt {_spread(row['short_first_token_ms'], 0)} ms."
        )
    for row in measured(server["results"], "fairness"):
        wait = _spread(row["newcomer_first_token_ms"], 0)
        verdict = "within" if row["share_of_limit"]["median"] <= 1 else "over"
        lines.append(
            f"Fairness ({row['size']}): a newcomer's first token {wait} ms, "
            f"{verdict} the limit of {FAIR_FACTOR} x {row['alone_first_token_ms']['median']:.0f} ms alone "
            f"+ {row['reply_ms']['median']:.0f} ms for one reply: {_spread(row['share_of_limit'], 2)} of it."
        )
    for row in server["results"]:
        if row["skipped"]:
            lines.append(f"Skipped {_label(row)}: {row['skipped'].rstrip('.')}.")
        if row["failed"]:
            lines.append(f"Failed {_label(row)}: {row['failed']}")
    return lines


def _ratios(report: Json) -> str:
    rates = {
        (server["name"], _label(row)): f"{row['tokens_per_second']['median']:.1f}"
        for server in report["servers"]
        for row in measured(server["results"])
    }
    rows: list[Sequence[str]] = [("Measure", "Server", "tok/s", "Against", "tok/s", "Ratio (range)")]
    for row in report["ratios"]:
        label, ours, theirs = _label(row), row["server"], row["baseline"]
        rows.append((label, ours, rates[ours, label], theirs, rates[theirs, label], _spread(row["ratio"], 2)))
    return table(rows)


def _label(row: Json) -> str:
    return f"{row['measure']} {row['size']}"


def _spread(values: Json, digits: int) -> str:
    median, lowest, highest = (f"{values[key]:.{digits}f}" for key in ("median", "min", "max"))
    return median if lowest == highest else f"{median} ({lowest} to {highest})"


def _percentiles(values: Json | None, digits: int) -> str:
    return "/".join(f"{value:.{digits}f}" for value in (values or {}).values())
