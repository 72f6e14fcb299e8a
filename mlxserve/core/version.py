"""Apart from the package's top, which the engine process must not import."""

__version__ = "0.2.0"
