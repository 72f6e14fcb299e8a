"""Works out a server's models and the settings of each: flags over variables over the config file."""

import functools
import os
import shlex
import stat
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.catalog.locate import with_revision
from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.config_file import ConfigFile, ModelTable, read_config
from mlxserve.launcher.settings.flags import ServerFlags, flag_name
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
    reread: "Callable[[], ServerConfig] | None" = field(default=None, compare=False, repr=False)
    """Reads the config file again, if there is one."""

    @property
    def command(self) -> str:
        """The command that starts this server. Only `run` chooses a default model."""
        return "serve" if self.models or self.flags.library else "run"


def read_server_config(
    models: Sequence[str],
    given: Settings,
    config_path: Path | None,
    defaults: Settings | None = None,
    library_if_empty: bool = False,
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
        *(_from_table(table, flags_with(table.settings)) for table in config.models),
    ]
    # NAME:latest is NAME, so two models cannot share them out.
    names = (
        name for each in choices for name in {n.removesuffix(":latest") for n in (each.name, *each.aliases)}
    )
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(
                f"{count} models are named {name!r}. Give each its own name with --served-model-name."
            )
    if is_bare := library_if_empty and not choices:
        flags = replace(flags, library=True)
        _refuse_flags_for_one_model(flags)
    if flags.allow_pull and not flags.library:
        raise UserError(
            "--allow-pull adds models to the library, which this server does not offer. Add --library."
        )
    warnings = _exposure(config_path) if config_path and (config.keys or "api_key" in config.settings) else ()
    if flags.idle_timeout and not (flags.library or any(each.idle_seconds for each in choices)):
        warnings += ("--idle-timeout changes nothing, since every model is pinned and so never unloads.",)
    reread = functools.partial(read_server_config, models, given, config_path, defaults, is_bare)
    return ServerConfig(flags, tuple(choices), warnings, reread if config_path else None)


def _refuse_flags_for_one_model(flags: ServerFlags) -> None:
    general = replace(flags.for_library(), served_model_name=None)
    if name := next((name for name, value in vars(flags).items() if value != getattr(general, name)), None):
        raise UserError(
            f"{flag_name(name)} is for one model, and none is named. Name a MODEL, or set it in a model's "
            "table of the config file."
        )


def _from_table(table: ModelTable, flags: ServerFlags) -> ModelEntry:
    entry = _choice(table.name, table.model, flags)
    return replace(
        entry, idle_seconds=flags.idle_seconds if table.is_on_demand else None, aliases=table.aliases
    )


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


def _choice(name: str, model: str, flags: ServerFlags) -> ModelEntry:
    return ModelEntry(name, with_revision(model, flags.revision), flags)
