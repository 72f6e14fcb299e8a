"""A local inference server on MLX.

The public surface is the command line, the HTTP routes and `__version__`. Every submodule is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
