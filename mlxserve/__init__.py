"""A local inference server on MLX.

The public surface is the command line, the HTTP routes and `__all__`. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from mlxserve.core.version import __version__

if TYPE_CHECKING:
    from mlxserve.library import Server, ServerError

__all__ = ["Server", "ServerError", "__version__"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and the engine's process do not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mlxserve import library

    return getattr(library, name)
