"""Which models a server has, and the settings of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mlxserve.cli.flags import ServerFlags
from mlxserve.core.errors import UserError


@dataclass(frozen=True)
class ModelChoice:
    name: str
    model: str
    """As MODEL on the command line."""
    flags: ServerFlags
    idle_seconds: float | None = None
    """For a model that loads on demand: how long it stays without a request. None pins it."""


def named_models(models: Sequence[str], flags: ServerFlags) -> list[ModelChoice]:
    names = flags.served_model_name or models
    if len(names) != len(models):
        raise UserError(
            f"--served-model-name gives {len(names)} name(s) for {len(models)} MODEL(s). Give one for each, "
            "as in `mlxserve serve A B --served-model-name a b`."
        )
    return [ModelChoice(name or model, model, flags) for name, model in zip(names, models, strict=True)]


def refuse_duplicates(choices: Sequence[ModelChoice]) -> None:
    for name, count in Counter(choice.name for choice in choices).items():
        if count > 1:
            raise UserError(
                f"{count} models are named {name!r}. Give each its own name with --served-model-name."
            )
