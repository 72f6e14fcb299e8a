"""The extension built from cpu_kernels/. A wrong type, shape or index raises ValueError.

A format is six numbers: outputs, inputs, bits, group_size, a float type (0 float32, 1 float16,
2 bfloat16) and a coding (0 affine, 1 centred, 2 MXFP4, 3 NVFP4). A coding of 100 plus the id of a GGUF type
stands for the three numbers before it too. An attention shape is query_heads, kv_heads, head_size,
page_tokens, a float type, int8_kv, window_tokens, latent_size and has_own_kv. Weights and caches are passed
as uint8.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Argument: TypeAlias = NDArray[Any] | memoryview | float | None

class Context: ...

def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""

def new_context(instruction_set: str, threads: int, /) -> Context: ...
def packed_bytes(context: Context, /, *format: int) -> int: ...
def set_codebook(context: Context, /, *arguments: _Argument) -> int:
    """the id of a GGUF type, its levels and its grid"""

def pack(context: Context, /, *arguments: _Argument) -> int:
    """*format, packed, weight, and if quantised scales, and if affine biases"""

def quantize(context: Context, /, *arguments: _Argument) -> int:
    """*format, source, weight, scales, biases"""

def embed(context: Context, /, *arguments: _Argument) -> int:
    """*format, packed, tokens, out"""

def linear(context: Context, /, *arguments: _Argument) -> int:
    """*format, packed, bias, first_output, x, out, residual"""

def rms_norm(context: Context, /, *arguments: _Argument) -> int:
    """x, weight, eps, out, residual, factor"""

def layer_norm(context: Context, /, *arguments: _Argument) -> int:
    """x, weight, bias, eps, out"""

def gelu(context: Context, /, *arguments: _Argument) -> int:
    """x, is_exact, out"""

def swiglu(context: Context, /, *arguments: _Argument) -> int:
    """the four numbers of an Activation, gate_up, ups, out"""

def route(context: Context, /, *arguments: _Argument) -> int:
    """logits, top_k, normalize, experts, weights, scales"""

def route_sigmoid(context: Context, /, *arguments: _Argument) -> int:
    """logits, top_k, normalize, experts, weights, bias, groups, top_groups, scale"""

def expert_linear(context: Context, /, *arguments: _Argument) -> int:
    """*format, packed (a row for each expert), bias, first_output, experts, per_token, x, out"""

def combine(context: Context, /, *arguments: _Argument) -> int:
    """weights, outputs, out, residual"""

def attention(context: Context, /, *arguments: _Argument) -> int:
    """*shape, scale, spans, pages, rotations, cache, query_norm, key_norm, norms_values, eps, sinks, qkv, out
    or None"""

def sigmoid_gate(context: Context, /, *arguments: _Argument) -> int:
    """x, gates, out, residual"""

def gated_delta(context: Context, /, *arguments: _Argument) -> int:
    """spans, states, the five numbers of a DeltaShape, convolution, log_decay, step_bias, norm, eps, mixed,
    out"""

def attention_depth_bytes(context: Context, /, *shape_and_context_tokens: int) -> int: ...
def release_scratch(context: Context, /) -> int:
    """Frees the memory that the kernels keep between calls, and returns its size."""
