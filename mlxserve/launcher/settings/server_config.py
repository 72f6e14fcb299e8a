"""Works out a server's models and the settings of each: flags over variables over the config file."""

import os
import shlex
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlxserve.catalog.locate import with_revision
from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.config_file import ConfigFile, read_config
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.keys import VLLM_KEY_VARIABLE, joined_keys, keys_in_variable
from mlxserve.launcher.settings.values import Settings, from_environment, layered


@dataclass(frozen=True)
class ModelEntry:
    name: str
    model: str
    """As MODEL on the command line, with the revision that its flags name."""
    flags: ServerFlags
    idle_seconds: float | None = None
    """For a model that loads on demand: how long it stays without a request. None pins it."""
    aliases: tuple[str, ...] = ()
    """Further names that requests may use."""


@dataclass(frozen=True)
class ServerConfig:
    flags: ServerFlags
    """Those of the server, and of a model that has no table."""
    models: tuple[ModelEntry, ...]
    warnings: tuple[str, ...] = ()
    """For the log, which is not set up yet when the config is read."""


def read_server_config(
    models: Sequence[str], given: Settings, config_path: Path | None, defaults: Settings | None = None
) -> ServerConfig:
    """Join the typed flags in `given` with the variables and the file. The result may have no models."""
    config = read_config(config_path) if config_path else ConfigFile({}, ())
    environment = from_environment(os.environ)
    # As in vLLM, its variable applies only if nothing else gives a key.
    if not config.keys and not any("api_key" in layer for layer in (config.settings, environment, given)):
        environment["api_key"] = keys_in_variable(os.environ, VLLM_KEY_VARIABLE) or None

    def flags_with(overrides: Settings) -> ServerFlags:
        flags = ServerFlags(**layered(defaults or {}, config.settings, overrides, environment, given))
        flags.check()
        # The table is never overridden, or a key exported for `chat` would lock the team out.
        return replace(flags, api_key=joined_keys(flags.api_key or (), config.keys)) if config.keys else flags

    flags = flags_with({})
    choices = [
        *(named_models(models, flags) if models or config.models else ()),
        *(_choice(t.name, t.model, flags_with(t.settings), t.idle_seconds) for t in config.models),
    ]
    for name, count in Counter(name for choice in choices for name in (choice.name, *choice.aliases)).items():
        if count > 1:
            raise UserError(
                f"{count} models are named {name!r}. Give each its own name with --served-model-name."
            )
    holds_keys = config.keys or "api_key" in config.settings
    return ServerConfig(flags, tuple(choices), _exposure(config_path) if config_path and holds_keys else ())


def _exposure(path: Path) -> tuple[str, ...]:
    """Returns a warning if other users can read this file of keys."""
    if not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return ()
    return (f"{path} holds API keys, and other users can read it. Run `chmod 600 {shlex.quote(str(path))}`.",)


def named_models(models: Sequence[str], flags: ServerFlags) -> tuple[ModelEntry, ...]:
    names = flags.served_model_name or models
    if len(models) == 1:  # as in vLLM, it answers to all the names
        return (replace(_choice(names[0] or models[0], models[0], flags), aliases=tuple(names[1:])),)
    if len(names) != len(models):
        raise UserError(
            f"--served-model-name gives {len(names)} name(s) for {len(models)} MODEL(s). Give one for each, "
            "as in `mlxserve serve A B --served-model-name a b`."
        )
    return tuple(_choice(name or model, model, flags) for name, model in zip(names, models, strict=True))


def _choice(name: str, model: str, flags: ServerFlags, idle_seconds: float | None = None) -> ModelEntry:
    return ModelEntry(name, with_revision(model, flags.revision), flags, idle_seconds)
