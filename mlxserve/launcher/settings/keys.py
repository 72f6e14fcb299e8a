"""Reads the API keys of a server and of its clients. No message here quotes a key."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence

from mlxserve.core.errors import UserError
from mlxserve.server.http.access import NamedKey, by_name, checked_key, is_this_machine

API_KEY_VARIABLE = "MLXSERVE_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
KEY_VARIABLES = (API_KEY_VARIABLE, VLLM_KEY_VARIABLE)
_FLAG = "--api-key"
_CLIENT_COMMANDS = ("chat", "bench", "ps", "stop")
_NAME = re.compile(r"\w[\w.@-]{0,31}")


def checked_keys(value: object, source: str = "The API key") -> list[str]:
    """Returns the keys of a setting that holds one, a list of them, or a table of them by name."""
    if isinstance(value, Mapping):
        value = [
            _named(name, key, f"Entry {n} of {source}") for n, (name, key) in enumerate(value.items(), 1)
        ]
    keys = [value] if isinstance(value, str) else value
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise UserError(f"{source} must be text, or a list of texts. Put each key in quotes.")
    checked = [key if isinstance(key, NamedKey) else checked_key(key, source) for key in keys or [""]]
    places: dict[str, int] = {}
    for place, key in enumerate(checked, 1):
        if (first := places.setdefault(key, place)) != place:
            raise UserError(
                f"{source} has the same key in places {first} and {place}. Give each client a key of its own."
            )
    if any(isinstance(key, NamedKey) and key.name in places for key in checked):
        raise UserError(f"{source} has a name that is also a key. Names are shown in logs: choose another.")
    return checked


def _named(name: object, key: object, source: str) -> NamedKey:
    """No message quotes the name either, as it may be a key that was written on the wrong side."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UserError(
            f'{source} has an unfit name. Write NAME = "KEY", with a NAME of up to 32 letters, digits and '
            "_ . @ - that begins with a letter or digit."
        )
    if not isinstance(key, str):
        raise UserError(f"{source} is not text. Put the key in quotes, and also a name that has a dot.")
    return NamedKey(checked_key(key, source), name)


def joined_keys(keys: Sequence[str], table: Sequence[str]) -> list[str]:
    """Returns `keys`, then those of a [keys] table. A key that is in both has the table's name."""
    others = [key for key in keys if key not in table]
    if {key.name for key in others if isinstance(key, NamedKey)} & by_name(table).keys():
        raise UserError(
            f"A name in [keys] has another key in {API_KEY_VARIABLE} or api-key. Keep one of the two."
        )
    return [*others, *table]


def keys_in_variable(environment: Mapping[str, str], name: str) -> list[str]:
    """Returns the variable's one key, or those of its JSON, since a key may hold any separator."""
    if not (text := environment.get(name)):
        return []
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list | dict):
            return checked_keys(listed, name)
    return checked_keys(text, name)


def keys_in_environment(environment: Mapping[str, str]) -> list[str]:
    return keys_in_variable(environment, API_KEY_VARIABLE) or keys_in_variable(environment, VLLM_KEY_VARIABLE)


def as_variables(keys: Sequence[str] | None) -> dict[str, str]:
    """Returns the environment that hands keys to a server, whose command line any user could read."""
    if not keys:
        return {}
    if any(isinstance(key, NamedKey) for key in keys):
        return {API_KEY_VARIABLE: json.dumps(by_name(keys))}
    is_plain = len(keys) == 1 and not keys[0].lstrip().startswith(("[", "{"))
    return {API_KEY_VARIABLE: keys[0] if is_plain else json.dumps(list(keys))}


def refuse_empty_variable(keys: Sequence[str] | None) -> None:
    """Stops a server that would have no key because `MLXSERVE_API_KEY=$SECRET` came out empty."""
    for name in KEY_VARIABLES:
        if not keys and os.environ.get(name) == "":
            raise UserError(
                f"{name} is set but empty, which would leave the server open. Put a key in it, or run "
                f"`unset {name}` to serve without one."
            )


class ClientKey:
    """The key of a client for one host.

    An exported key is meant for the user's own server, so another machine gets it only after it has asked.
    """

    def __init__(self, given: str | None, host: str) -> None:
        keys = keys_in_environment(os.environ) if given is None else checked_keys(given)
        self._key = keys[0] if keys else None
        self._is_withheld = given is None and not is_this_machine(host)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key and not self._is_withheld else {}

    def note_asked(self) -> dict[str, str]:
        """Notes that the host has answered 401, and returns the headers to send from now on."""
        self._is_withheld = False
        return self.headers()


def repeat_key_flag(words: list[str]) -> list[str]:
    """Rewrites vLLM's `--api-key a b` with a flag for each key.

    A key that is taken for a MODEL would be quoted in an error or sent to the hub, and a MODEL that is taken
    for a key would be easy to guess. So a word that could be either is refused.
    """
    arguments = words[2:] if words[:1] == ["service"] else words[1:]
    has_models = bool(arguments) and not arguments[0].startswith("-")
    has_config = any(word.partition("=")[0] == "--config" for word in words)
    rewritten, rest = [], list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if word == _FLAG and rest:
            if rest[0].startswith("--") or (not has_models and _is_known_model(rest[0])):
                raise UserError(
                    f"{_FLAG} has no key after it. If it looks like a flag or a MODEL, write {_FLAG}=KEY."
                )
            word = f"{_FLAG}={rest.pop(0)}"
        rewritten.append(word)
        if not word.startswith(f"{_FLAG}="):
            continue
        following = list(itertools.takewhile(lambda each: not each.startswith("-"), rest))
        keys = list(itertools.takewhile(lambda each: not _may_be_model(each), following))
        models_follow = len(keys) < len(following)
        lacks_models = not (has_models or models_follow or has_config or "--" in rest)
        if (has_models and models_follow) or (keys and lacks_models):
            raise UserError(
                f"A word after {_FLAG} could be a key or a MODEL. Put the MODELs first, and give each key a "
                f"{_FLAG} of its own."
            )
        rewritten += (f"{_FLAG}={key}" for key in keys)
        del rest[: len(keys)]
    if sum(word.startswith(f"{_FLAG}=") for word in rewritten) > 1 and words[0] in _CLIENT_COMMANDS:
        raise UserError(f"`{words[0]}` sends one key. Give {_FLAG} only one.")
    return rewritten + rest


def _may_be_model(word: str) -> bool:
    from mlxserve.catalog.hub_name import parse_hub_name  # not needed for --help

    return word.startswith((".", "/", "~")) or parse_hub_name(word) is not None or _is_known_model(word)


def _is_known_model(word: str) -> bool:
    """Decides from this disk alone, because asking the hub would send it a key."""
    from mlxserve.catalog import ollama  # not needed for --help
    from mlxserve.catalog.aliases import aliases

    if os.path.exists(word) or word.endswith(".gguf"):
        return True
    families = {"hf", "ollama", "lmstudio", *(alias.partition(":")[0] for alias in aliases())}
    stem = re.split("[:@]", word)[0]
    return stem.lower() in families or os.path.isdir(stem) or ollama.find(word) is not None
