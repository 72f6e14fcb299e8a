"""Runs a plan against one server, or against several in alternating rounds."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mlxserve.cli.bench.measures import Sample, SkippedError, Trial
from mlxserve.cli.bench.plan import BenchPlan, Case
from mlxserve.cli.bench.target import BenchTarget
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line

Contender = Callable[[str], BenchTarget]
"""Gives the server for a measure."""


@dataclass
class Outcome:
    samples: dict[int, Sample] = field(default_factory=dict)
    """By round."""
    skipped: str | None = None
    failed: str | None = None


Outcomes = dict[Case, Outcome]


def run_plan(plan: BenchPlan, contenders: Mapping[str, Contender]) -> dict[str, Outcomes]:
    """Measure every case. What was measured is kept when a case fails, or on Ctrl-C."""
    cases = plan.cases()
    results = {name: {case: Outcome() for row in cases.values() for case in row} for name in contenders}
    try:
        for measure, row in cases.items():
            targets = {}
            for name, contender in contenders.items():
                try:
                    targets[name] = contender(measure)
                except UserError as error:
                    print(printable_line(f"{name}: {measure}: {error}"), file=sys.stderr)
                    results[name] |= {case: Outcome(failed=str(error)) for case in row}
            _run_measure(plan, row, targets, results)
    except KeyboardInterrupt:
        for outcome in (outcome for outcomes in results.values() for outcome in outcomes.values()):
            if len(outcome.samples) < plan.rounds and not outcome.skipped:
                outcome.failed = outcome.failed or "Interrupted."
    return results


def schedule(row: Sequence[Case], rounds: int, keeps_every_prefix: bool) -> list[tuple[Case, int]]:
    """Order the cases in rounds that each go over all, so that a drift in the machine's speed is no trend.

    But a server that keeps one sequence for each slot forgets the long prompt when it gets a shorter one.
    There the first round climbs through the depths, and the others are all taken on the way down.
    """
    if row[0].measure != "depth" or keeps_every_prefix:
        return [(case, turn) for turn in range(rounds) for case in row]
    return [(case, 0) for case in row] + [(case, turn) for case in row[::-1] for turn in range(1, rounds)]


def _run_measure(
    plan: BenchPlan, row: Sequence[Case], targets: Mapping[str, BenchTarget], results: Mapping[str, Outcomes]
) -> None:
    run_id = secrets.token_hex(8)
    for case, turn in schedule(row, plan.rounds, all(target.is_mlxserve for target in targets.values())):
        for name in list(targets)[:: -1 if turn % 2 else 1]:
            outcome = results[name][case]
            if outcome.skipped or outcome.failed:
                continue
            try:
                outcome.samples[turn] = Trial(targets[name], plan, run_id, turn).measure(case)
                said = f"{outcome.samples[turn].tokens_per_second:.1f} tok/s"
            except SkippedError as error:
                outcome.skipped, said = str(error), "skipped"
            except UserError as error:
                outcome.failed, said = str(error), "failed"
            print(
                printable_line(f"{name}: {case}, round {turn + 1} of {plan.rounds}: {said}"), file=sys.stderr
            )
