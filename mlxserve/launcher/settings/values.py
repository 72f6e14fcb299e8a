"""Checks settings that come from a file or the environment, by the declarations of their flags."""

import dataclasses
import difflib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import Field, TypeAdapter, ValidationError

from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.flag_values import parse_count, parse_generation_config, parse_object
from mlxserve.launcher.settings.flags import RULES, Scope, ServerFlags, flags_setting
from mlxserve.launcher.settings.keys import API_KEY_VARIABLE, checked_keys, keys_in_variable

Settings = dict[str, Any]
"""Some of the fields of ServerFlags, by name."""

_DECLARATIONS = {
    field.name: get_args(field.type)[:2]
    for field in dataclasses.fields(ServerFlags)
    if RULES[field.name].scope is not Scope.COMMAND_LINE
}
"""The type and the option of each setting."""
# Within Annotated, typer keeps an option's first name as its `default`, and its further names here.
_ALIASES = {
    flag.removeprefix("--").replace("-", "_"): name
    for name, (_, option) in _DECLARATIONS.items()
    for flag in option.param_decls
    if flag.startswith("--")
}
# These hold a JSON object, as text so that it goes back on a command line unchanged.
_OBJECTS = [name for name, (_, option) in _DECLARATIONS.items() if option.metavar == "JSON"]
# Settings that stand for one key of those objects, each with its type.
_SAMPLING_KEYS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "max_tokens": int}
SETTING_NAMES = (*_DECLARATIONS, *_ALIASES, *_SAMPLING_KEYS, "thinking")


def checked(value: object, kind: Any, where: str, strict: bool = True) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it", 1)
        hint = (
            " Write it without quotes." if isinstance(value, str) and strict and _parses(value, kind) else ""
        )
        raise UserError(f"{where} is {value!r}, but {reason}.{hint}") from None


def _parses(text: str, kind: Any) -> bool:
    try:
        TypeAdapter(kind).validate_python(text)
    except ValidationError:
        return False
    return True


def read_setting(name: str, value: object, where: str, folder: Path | None = None) -> Settings:
    """Check one setting, and return the fields of ServerFlags that it sets.

    With the `folder` of a file the value must have the right type. Without, it is a variable's text.
    """
    name = _ALIASES.get(name, name)
    if name == "max_tokens" and isinstance(value, str):
        try:
            value = parse_count(value)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    if name in _SAMPLING_KEYS:
        text = json.dumps({name: checked(value, _SAMPLING_KEYS[name], where, folder is not None)})
        parse_generation_config(where, text)
        return {"override_generation_config": text}
    if name == "thinking":
        variables = {"enable_thinking": checked(value, bool, where, folder is not None)}
        return {"default_chat_template_kwargs": json.dumps(variables)}
    kind, option = _DECLARATIONS[name]
    if name in _OBJECTS and isinstance(value, Mapping):
        value = json.dumps(dict(value), default=str)
    if option.parser and (isinstance(value, str) or value == -1):
        try:
            value = option.parser(str(value))
        except typer.BadParameter as error:
            raise UserError(f"{where}: {error.message}") from None
    if RULES[name].takes_number and type(value) in (int, float):
        value = str(value)
    if name == "api_key":
        return {name: checked_keys(value, where)}
    if list[str] in get_args(kind) and isinstance(value, str):
        value = [value]
    if Path in get_args(kind):
        return {name: (folder or Path()) / Path(checked(value, str, where)).expanduser()}
    value = checked(value, Annotated[kind, Field(ge=option.min, le=option.max)], where, folder is not None)
    if name == "enable_prefix_caching" and not value:
        return {"no_enable_prefix_caching": True}
    if (reason := RULES[name].already_so) and not value:
        raise UserError(f"{where} cannot be false: {reason}. Leave it out.")
    try:
        ServerFlags(**{name: value}).check()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return {name: value}


def from_environment(environment: Mapping[str, str]) -> Settings:
    settings: Settings = {}
    for name in SETTING_NAMES:
        variable = f"MLXSERVE_{name.upper()}"
        if text := environment.get(variable):
            value = keys_in_variable(environment, variable) if variable == API_KEY_VARIABLE else text
            settings = merged(settings, read_setting(name, value, variable))
    return settings


def from_keywords(keywords: Mapping[str, Any]) -> Settings:
    settings: Settings = {}
    for name, value in keywords.items():
        if value is None:
            continue
        if name in RULES and RULES[name].scope is Scope.COMMAND_LINE:
            settings[name] = [value] if isinstance(value, str) else list(value)
        elif name in SETTING_NAMES:
            value = str(value) if isinstance(value, Path) else value
            settings = merged(settings, read_setting(name, value, name, Path()))
        else:
            raise UserError(f"{name} is not a setting. {suggestion(name, SETTING_NAMES).replace('-', '_')}")
    return settings


def merged(earlier: Settings, later: Settings) -> Settings:
    """Join two sets of settings. The later wins, and within a JSON object it wins key by key."""
    settings = earlier | later
    for name in _OBJECTS:
        if earlier.get(name) and later.get(name):
            flag = f"--{name.replace('_', '-')}"
            settings[name] = json.dumps(parse_object(flag, earlier[name]) | parse_object(flag, later[name]))
    return settings


def layered(*layers: Settings) -> Settings:
    """Join layers of settings, of which the later win."""
    settings: Settings = {}
    for layer in layers:
        overridden = {other for name in layer if (sets := RULES[name].sets) for other in flags_setting(sets)}
        settings = merged({name: value for name, value in settings.items() if name not in overridden}, layer)
    return settings


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {close[0].replace('_', '-')}?"
    return f"The keys here are {', '.join(names).replace('_', '-')}."
