"""What the user asked of one engine. None leaves the choice to the engine, which knows the device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DType = Literal["auto", "bfloat16", "float16", "float32"]
AttentionPath = Literal["auto", "kernel", "gather"]
PAGE_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class MemorySettings:
    limit_bytes: int | None = None
    utilization: float | None = None
    kv_bytes: int | None = None


@dataclass(frozen=True)
class EngineSettings:
    model_path: Path
    memory: MemorySettings = MemorySettings()
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_step_tokens: int | None = None
    page_tokens: int = 32
    dtype: DType = "auto"
    quantize_bits: int | None = None
    prefix_caching: bool = True
    attention: AttentionPath = "auto"
    wire: bool = True
    threads: int | None = None
