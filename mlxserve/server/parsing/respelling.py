"""Applies a table of known fields to a request: renames synonyms, and refuses what the route lacks."""

import functools
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.known_fields import FieldTable, Refused, Synonym

logger = logging.getLogger(__name__)

_LOGGED_NAMES = 8
_LOGGED_NAME_CHARS = 60


@dataclass
class Respelled:
    """A request's fields under our names."""

    values: dict[str, Any] = field(default_factory=dict)
    sent_as: dict[str, str] = field(default_factory=dict)
    """The client's name for each, which is the one that an error has to use."""

    def add(self, name: str, value: Any, sent_name: str) -> None:
        if self.values.setdefault(name, value) != value:
            message = (
                f"{self.sent_as[name]} and {sent_name} set the same thing, but disagree. Send one of them."
            )
            raise ApiError(message, param=sent_name)
        self.sent_as.setdefault(name, sent_name)


def respell(data: Mapping[str, Any], table: FieldTable, declared: Collection[str]) -> Respelled:
    """Return the fields of `data` that a class with the `declared` fields is to read."""
    objects = {name.partition(".")[0] for name in table if "." in name}
    given = dict(_flattened(data, objects))
    for name, synonym in table.items():
        if isinstance(synonym, Synonym) and synonym.supersedes and name in given:
            given.pop(synonym.name, None)
    respelled = Respelled({name: data[name] for name in objects if isinstance(data.get(name), dict)})
    unknown: list[str] = []
    for sent_name, sent_value in given.items():
        name, value = _translated(sent_name, sent_value, table)
        if value is None:
            continue
        if name.partition(".")[0] not in declared:
            if isinstance(entry := table.get(name), Refused):
                refuse_unless_neutral(sent_name, value, entry, can_be_set=value is sent_value)
            elif entry is None:
                unknown.append(name[:_LOGGED_NAME_CHARS])
        respelled.add(name, value, sent_name)
    if unknown:
        _log_once(tuple(unknown[:_LOGGED_NAMES]))
    return respelled


def refuse_unless_neutral(name: str, value: Any, refused: Refused, *, can_be_set: bool = True) -> None:
    """Raise the 400 for a field that asks for something. It names a neutral value if `can_be_set`."""
    if value not in refused.neutral:
        other = f", or set it to {json.dumps(refused.neutral[0])}" if refused.neutral and can_be_set else ""
        message = f"This server does not implement {name} here. Leave it out{other}. {refused.advice}"
        raise ApiError(message.rstrip(), param=name, code="unsupported_parameter")


def _flattened(data: Mapping[str, Any], objects: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the fields that are not null, with dotted names for those inside one of `objects`."""
    for name, value in data.items():
        if name in objects and isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items() if inner is not None)
        elif value is not None:
            yield name, value


def _translated(name: str, value: Any, table: FieldTable) -> tuple[str, Any]:
    if not isinstance(synonym := table.get(name), Synonym):
        return name, value
    try:
        value = synonym.convert(value)
    except ValueError as error:
        raise ApiError(f"Invalid {name}: {error}.", param=name) from None
    is_level = isinstance(value, str) and synonym.name_for_level
    return is_level or synonym.name, value


@functools.lru_cache(maxsize=64)
def _log_once(names: tuple[str, ...]) -> None:
    """Log these names only once, since a client sends the same fields with every request."""
    logger.warning("Requests have fields that this server does not know, and ignores: %s.", list(names))
