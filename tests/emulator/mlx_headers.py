"""MLX's own Metal headers, from its wheel, adapted just enough for clang."""

import functools
import re
from pathlib import Path

import mlx.core as mx

KERNELS = Path(mx.__file__).parent / "include" / "mlx" / "backend" / "metal" / "kernels"

_OWN_INCLUDE = re.compile(r'^#include "mlx/backend/metal/kernels/(.+)"$', re.M)
# C++ cannot overload on the address space of `this`, so only the `thread` overloads of complex_t stay.
_ADDRESS_SPACE_OVERLOAD = re.compile(
    r"(template\s*<[^;{}]*>\s*)?constexpr [^;{}]*\b(threadgroup|device|constant)\b[^;{}]*\{[^{}]*\};?"
)
# clang allows an address space on what a parameter points to, but not on an array parameter.
_ARRAY_PARAMETER = re.compile(r"(constant const \w+) (\w+)\[\d\]")


@functools.cache
def preamble():
    """utils.h and all it includes, which MLX puts before every custom kernel."""
    text = _inline("utils.h", set())
    # Declared only: a kernel that calls one of Apple's built-ins fails to link.
    builtins = sorted(set(re.findall(r"\b__metal_\w+", text)))
    return "".join(f"template <class T, class... Rest> T {name}(T, Rest...);\n" for name in builtins) + text


def _inline(name, seen):
    if name in seen:
        return ""
    seen.add(name)
    text = (KERNELS / name).read_text(encoding="utf-8").replace("#pragma once", "")
    if name == "complex.h":
        text = re.sub(r"(\d\.\d+)h\b", r"\1f16", _ADDRESS_SPACE_OVERLOAD.sub("", text))
    text = _ARRAY_PARAMETER.sub(r"\1* \2", text)
    return _OWN_INCLUDE.sub(lambda include: _inline(include[1], seen), text) + "\n"
