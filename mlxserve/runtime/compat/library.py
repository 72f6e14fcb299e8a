"""Imports mlx-lm's model classes without the rest of it.

Importing `mlx_lm` brings transformers, and torch if that is installed, into every engine: seconds, and up to
hundreds of megabytes. So its files are imported under a package name of our own, with its tokenizers left
out. The real `mlx_lm` stays untouched, for a process that imports it too.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mlxserve.checkpoint.compat.config import mlx_lm_folder
from mlxserve.core.errors import UserError
from mlxserve.sizing.compat_footprint import GROWTH_TOKENS

VERSION = importlib.metadata.version("mlx-lm")
_PACKAGE = "_mlx_lm"
_SHOWN_CHARACTERS = 300


def module(name: str) -> Any:
    """Imports a module by its name within mlx_lm, such as models.cache."""
    _prepare_package()
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _prepare_package() -> None:
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(mlx_lm_folder())]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    tokenizers = ModuleType(f"{_PACKAGE}.tokenizer_utils")
    vars(tokenizers).update(TokenizerWrapper=object, load=None)
    sys.modules[tokenizers.__name__] = tokenizers
    # Its own step would leave each sequence up to 255 tokens that it does not use.
    caches = importlib.import_module(f"{_PACKAGE}.models.cache")
    caches.KVCache.step = caches.BatchKVCache.step = caches.ChunkedKVCache.step = GROWTH_TOKENS


@contextlib.contextmanager
def explained(origin: str, doing: str) -> Iterator[None]:
    """Turns any exception into a UserError, since mlx-lm does not check that a config suits its class."""
    try:
        yield
    except (UserError, MemoryError, ConnectionError):
        raise
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{origin}: mlx-lm {VERSION} cannot {doing} this model ({brief(error)}). Check that the config "
            "belongs to these weights, or choose another model."
        ) from None


def brief(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_SHOWN_CHARACTERS].rstrip(".")
