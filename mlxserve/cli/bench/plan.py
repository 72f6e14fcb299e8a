"""Declares the flags of `bench`, and turns them into the cases to measure."""

import math
from dataclasses import dataclass
from typing import Annotated

import typer

from mlxserve.core.errors import UserError

SWEEPS = ("prefill", "decode", "depth", "concurrency")
MEASURES = (*SWEEPS, "freeze", "fairness", "text")
WORKLOADS = ("copy", "edit", "prose", "question", "sampled", "clients")
CROWDS = ("batch", "keys")
"""How a client sends the prompts of fairness: in one request, or each in its own and with another key."""
_MAX_PROMPT_TOKENS = 2**22
# Each client is a thread and a socket, and macOS starts a process with 256 open files.
_MAX_CLIENTS = 200


@dataclass(frozen=True)
class Case:
    measure: str
    size: int | str
    """Tokens of the prompt (of the answer, for decode), clients, or the name of a workload or a crowd."""

    def __str__(self) -> str:
        return f"{self.measure} {self.size}"


def _option(text: str, metavar: str) -> object:
    return typer.Option(help=text, metavar=metavar)


@dataclass(frozen=True)
class BenchPlan:
    measures: Annotated[str, _option(f"Any of {', '.join(MEASURES)}; or all.", "A,B")] = ",".join(SWEEPS)
    prefill_tokens: Annotated[str, _option("Prompt lengths for prefill.", "N,N")] = "128,512,2048"
    decode_tokens: Annotated[int, _option("Length of each answer.", "N")] = 128
    depths: Annotated[str, _option("Prompt lengths to decode after.", "N,N")] = "256,1024,2048,4096"
    clients: Annotated[str, _option("Numbers of clients at once.", "N,N")] = "1,2,4,8"
    freeze_tokens: Annotated[int, _option("Length of the long prompt for freeze.", "N")] = 6000
    fairness_prompts: Annotated[int, _option("Prompts of the busy client for fairness.", "N")] = 200
    workloads: Annotated[str, _option("Tasks for text.", "A,B")] = ",".join(WORKLOADS)
    temperature: Annotated[float, _option("For every measure but text.", "T")] = 0.0
    rounds: Annotated[int, _option("Times that each case is measured.", "N")] = 3
    timeout: Annotated[float, _option("The longest that one request may take.", "SECONDS")] = 900.0

    def cases(self) -> dict[str, list[Case]]:
        """Return the cases of each measure. A plan that makes no sense is refused."""
        if self.decode_tokens < 2:
            raise UserError("--decode-tokens must be at least 2: decode is timed from the first token on.")
        if self.rounds < 1:
            raise UserError("--rounds must be at least 1.")
        if not 0 < self.timeout < 1e6:
            raise UserError("--timeout must be a number of seconds above 0, such as 900.")
        if not 0 <= self.temperature < math.inf:
            raise UserError("--temperature must be 0 or more, such as 0.7.")
        _numbers("--fairness-prompts", str(self.fairness_prompts), _MAX_CLIENTS)
        sizes: dict[str, list[int] | list[str]] = {
            "prefill": _numbers("--prefill-tokens", self.prefill_tokens, _MAX_PROMPT_TOKENS),
            "decode": [self.decode_tokens],
            "depth": _numbers("--depths", self.depths, _MAX_PROMPT_TOKENS),
            "concurrency": _numbers("--clients", self.clients, _MAX_CLIENTS),
            "freeze": _numbers("--freeze-tokens", str(self.freeze_tokens), _MAX_PROMPT_TOKENS),
            "fairness": list(CROWDS),
            "text": _names("--workloads", self.workloads, WORKLOADS),
        }
        measures = _names("--measures", self.measures, MEASURES)
        return {measure: [Case(measure, size) for size in sizes[measure]] for measure in measures}


def _numbers(flag: str, text: str, most: int) -> list[int]:
    try:
        numbers = sorted({int(word) for word in text.split(",")})
    except ValueError:
        numbers = [0]
    if numbers[0] < 1 or numbers[-1] > most:
        raise UserError(f"{flag} is {text!r}. Give whole numbers from 1 to {most}, with commas between them.")
    return numbers


def _names(flag: str, text: str, known: tuple[str, ...]) -> list[str]:
    names = {word.strip() for word in text.split(",")}
    if unknown := sorted(names - {*known, "all"}):
        raise UserError(f"{flag} has no {unknown[0]!r}. Choose from {', '.join(known)}; or all.")
    return [name for name in known if names & {name, "all"}]
