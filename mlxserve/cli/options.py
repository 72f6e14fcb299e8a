"""Gives a command an option for each field of a dataclass."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

import typer

from mlxserve.cli.bench.plan import Plan
from mlxserve.cli.flags import ServerFlags


def with_server_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """Spreads a command's `flags` parameter into an option for each field of ServerFlags, or `only` these."""
    fields = [field for field in dataclasses.fields(ServerFlags) if not only or field.name in only]
    return _spread(command, "flags", ServerFlags, fields)


def with_plan_flags(command: Callable[..., None]) -> Callable[..., None]:
    return _spread(command, "plan", Plan, dataclasses.fields(Plan))


def _spread(
    command: Callable[..., None], into: str, kind: type, fields: Collection[dataclasses.Field[Any]]
) -> Callable[..., None]:
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != into]
    options = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields
    ]

    def spread(**values: Any) -> None:
        gathered = kind(**{field.name: values.pop(field.name) for field in fields})
        command(**{into: gathered}, **values)

    spread.__name__, spread.__doc__ = command.__name__, command.__doc__
    spread.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
    return spread


def typed_flags(context: typer.Context, flags: ServerFlags) -> dict[str, Any]:
    """The flags on the command line, even those that give a default value."""
    return {
        name: value
        for name, value in vars(flags).items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }
