"""Reads a GGUF file's header, config and tokenizer."""

from mlxserve.checkpoint.gguf.header import read_header
from mlxserve.checkpoint.gguf.parts import part_paths

__all__ = ["part_paths", "read_header"]
