"""Reads the TOML file of `--config`."""

import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from mlxserve.checkpoint.files import read_text
from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.flags import Scope, flags_in
from mlxserve.launcher.settings.keys import checked_keys
from mlxserve.launcher.settings.values import (
    SETTING_NAMES,
    Settings,
    checked,
    merged,
    read_setting,
    suggestion,
)

FORMAT_VERSION = 1
_QUOTED_CHARS = 80
_KEY_SETTING = re.compile(r"(?i)(api.?key|\bkeys?\b).*")
_TOP_KEYS = {"version", "models", "keys", *SETTING_NAMES}
_MODEL_KEYS = {"model", "load", "aliases", *SETTING_NAMES} - flags_in(Scope.SERVER, Scope.LISTENER)
_TABLE_EXAMPLE = 'Give each model a table, such as [models.small] with model = "qwen3:4b" under it.'


@dataclass(frozen=True)
class ModelTable:
    name: str
    model: str
    settings: Settings
    is_on_demand: bool
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class ConfigFile:
    settings: Settings = field(repr=False)
    models: tuple[ModelTable, ...]
    keys: tuple[str, ...] = field(default=(), repr=False)
    """Those of the [keys] table, which carry their names."""


def read_config(path: Path) -> ConfigFile:
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text), path.absolute().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_quote_line(text, str(error))}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _quote_line(text: str, fault: str) -> str:
    """Quote the faulty line, escaped so that curly quotes and invisible characters show, but never a key."""
    match = re.search(r"\(at line (\d+),", fault)
    line = text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]
    before = text.split("\n")[: int(match[1])] if match else text.split("\n")
    headers = [each for each in before if each.lstrip().startswith("[")]
    if headers and re.match(r"\W*keys\b", headers[-1]):
        return ' The line is not shown. Under [keys], write each name once, as NAME = "KEY".'
    # A key may stand on a line of its own, in a list. Only what is plainly something else is shown.
    name = re.match(r"\s*(\[models\b|[\w-]*)", line)
    is_known = name and (name[1] == "[models" or name[1].replace("-", "_") in _TOP_KEYS | _MODEL_KEYS)
    if _KEY_SETTING.search(text) and not is_known:
        return " The line is not shown, as it may hold an API key."
    line = _KEY_SETTING.sub(r"\1 ...", line)
    return f' It reads {line[:_QUOTED_CHARS]!a}. Settings look like port = 8000 or host = "localhost".'


def _parse(document: dict[str, Any], folder: Path) -> ConfigFile:
    # First, because a newer file may well have keys that this version does not know.
    version = checked(document.get("version", 1), Annotated[int, Field(ge=1)], "version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"it has format version {version}, and this mlxserve reads up to {FORMAT_VERSION}. "
            "Upgrade mlxserve."
        )
    values = _by_name(document, _TOP_KEYS, "")
    tables = values.get("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise UserError(f"models must hold only tables. {_TABLE_EXAMPLE}")
    models = tuple(_model(name, table, folder) for name, table in tables.items())
    return ConfigFile(
        _settings(values, "", folder), models, _keys(values["keys"]) if "keys" in values else ()
    )


def _keys(table: object) -> tuple[str, ...]:
    if not isinstance(table, dict) or not table:
        raise UserError('[keys] must be a table with a line for each client, as NAME = "KEY".')
    for name in table:
        # Otherwise host = "0.0.0.0" at the end of the file would make that address a key.
        if name.replace("-", "_") in _TOP_KEYS | _MODEL_KEYS:
            raise UserError(
                f"{name} is a setting, but stands under [keys]. Move it above that table, or give the client "
                "another name."
            )
    return tuple(checked_keys(table, "[keys]"))


def _model(name: str, table: dict[str, Any], folder: Path) -> ModelTable:
    if not name.strip():
        raise UserError(f"a model's name is empty. {_TABLE_EXAMPLE}")
    prefix = f"models.{name}."
    values = _by_name(table, _MODEL_KEYS, prefix)
    model = checked(values.get("model", name), Annotated[str, Field(min_length=1)], f"{prefix}model")
    load = checked(values.get("load", "pinned"), Literal["pinned", "on-demand"], f"{prefix}load")
    if load == "pinned" and "idle_timeout" in values:
        raise UserError(
            f'{prefix}idle-timeout is set, but a pinned model never unloads. Add load = "on-demand".'
        )
    given = values.get("aliases", [])
    aliases = checked(
        [given] if isinstance(given, str) else given,
        list[Annotated[str, Field(min_length=1)]],
        f"{prefix}aliases",
    )
    settings = _settings(values, prefix, folder)
    return ModelTable(name, _beside(folder, model), settings, load == "on-demand", tuple(aliases))


def _by_name(table: dict[str, Any], known: Collection[str], prefix: str) -> dict[str, Any]:
    """Return the table with underscores for dashes, and refuse a key that is not `known`."""
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            raise UserError(f"{prefix}{key} is not a setting here. {_advice(name, value, known, prefix)}")
        if name in values:
            raise UserError(f"{prefix}{key} is set twice, with dashes and with underscores. Keep one.")
        values[name] = value
    return values


def _advice(name: str, value: object, known: Collection[str], prefix: str) -> str:
    if name == "served_model_name":
        return "A model's name is that of its table, as in [models.NAME]."
    if name in _TOP_KEYS:
        return "It applies to the whole server: move it above the first table."
    if name in _MODEL_KEYS:
        return f"It belongs to one model. {_TABLE_EXAMPLE}"
    if prefix and isinstance(value, dict):
        return 'A name with a dot needs quotes, as in [models."qwen2.5"].'
    return suggestion(name, known)


def _settings(values: dict[str, Any], prefix: str, folder: Path) -> Settings:
    settings: Settings = {}
    for name, value in values.items():
        if name in SETTING_NAMES:
            settings = merged(settings, read_setting(name, value, prefix + name.replace("_", "-"), folder))
    if draft_model := settings.get("draft_model"):
        settings["draft_model"] = _beside(folder, draft_model)
    return settings


def _beside(folder: Path, model: str) -> str:
    """Resolve a path relative to the file. A hub id or an alias stays as it is."""
    stem = model.rpartition(":")[0] or model
    is_path = model.startswith(".") or os.path.exists(folder / model) or os.path.isdir(folder / stem)
    return str(folder / model) if is_path else model
