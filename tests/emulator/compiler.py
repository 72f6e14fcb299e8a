"""Turns Metal source into a shared library whose entry point runs one GPU thread."""

import re

from tests.emulator import lint, mlx_headers, toolchain
from tests.emulator.errors import CompileError

_LANGUAGE_FLAGS = [
    "-std=c++17",
    "-nostdinc",
    f"-I{toolchain.HERE / 'include'}",
    "-fno-exceptions",
    "-fno-rtti",
    "-flax-vector-conversions=none",
    "-Xclang",
    "-cl-single-precision-constant",
    "-Wno-unknown-attributes",
    "-Wno-duplicate-decl-specifier",
]
_LINT_FLAGS = [
    "-DEMULATOR_LINT",
    "-fsyntax-only",
    "-Werror=implicit-float-conversion",
    "-Werror=vla",
    "-Werror=return-type",
    "-Werror=uninitialized",
    "-Werror=c++20-extensions",
]
_BUILD_FLAGS = [
    "-c",
    "-O2",
    "-fPIC",
    "-fvisibility-inlines-hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ftrivial-auto-var-init=pattern",  # Floats start as NaN.
    "-fsanitize=array-bounds,local-bounds,alignment,signed-integer-overflow,integer-divide-by-zero",
    "-fsanitize-trap=all",
    "-Wframe-larger-than=32768",  # Half of a fiber's stack.
    "-Werror=frame-larger-than",
    "-Wno-pass-failed",
]
# Unoptimised, so that every load in the source counts, even one that a compiler would merge with another.
_COUNTING_FLAGS = ["-O0", "-fsanitize-coverage=func,trace-loads"]
_ATTRIBUTES = {
    "threadgroup_position_in_grid": "emulator_triple(emulator_thread->group_position)",
    "threadgroups_per_grid": "emulator_triple(emulator_thread->group_count)",
    "thread_position_in_threadgroup": "emulator_triple(emulator_thread->position)",
    "threads_per_threadgroup": "emulator_triple(emulator_thread->group_size)",
    "thread_position_in_grid": "emulator_triple(emulator_thread->grid_position)",
    "thread_index_in_threadgroup": "emulator_thread->index",
    "simdgroup_index_in_threadgroup": "emulator_thread->index / EMULATOR_LANES",
    "thread_index_in_simdgroup": "emulator_thread->index % EMULATOR_LANES",
}
_LIBRARY_INCLUDE = re.compile(r"^#include <metal_(math|logging|simdgroup|simdgroup_matrix)>", re.M)
_SHARED_DECLARATION = re.compile(r"\bthreadgroup\s+[\w:<>, ]+?\s+(\w+)(?:\[[^\]]+\])*;")
_INSTANTIATION_ATTRIBUTES = re.compile(r"template \[\[host_name\(.*?\)\]\] \[\[kernel\]\]")


def parameters(source, function):
    """(name, attribute) for each parameter of a kernel, such as ("keys", "buffer(1)")."""
    name = function.partition("<")[0]
    signature = re.search(rf"void {name}\((.*?\]\])\)\s*\{{", source, re.S)[1]
    return re.findall(r"(\w+)\s*\[\[(\w+(?:\(\d+\))?)", signature)


def compile_kernel(source, function, counts_reads=False):
    """Lint and build `source`, and return the library's path. `function` includes its template arguments."""
    flags = _BUILD_FLAGS + (_COUNTING_FLAGS if counts_reads else [])

    def build(library):
        if broken := lint.violations(source):
            raise CompileError("\n".join(broken))
        unit = _translation_unit(source)
        toolchain.clang(*_LANGUAGE_FLAGS, *_LINT_FLAGS, source=f"{unit}\nauto linted = &{function};")
        compiled = library.with_suffix(".o")
        toolchain.clang(*_LANGUAGE_FLAGS, *flags, "-o", compiled, source=unit + _entry(source, function))
        toolchain.link_library(compiled, "-o", library, "-lm")

    return toolchain.cached(f"{flags}{function}{source}", build)


def _translation_unit(source):
    source = _INSTANTIATION_ATTRIBUTES.sub("template", source)
    # All fibers must see one array, and only one threadgroup runs at a time.
    source = _SHARED_DECLARATION.sub(
        r"static \g<0> emulator_declare_shared((void*)(size_t)&\1, sizeof \1);", source
    )
    # The flag 3 marks a system header, in which clang reports no warnings.
    unit = f'#include <metal_stdlib>\n# 1 "utils.h" 3\n{mlx_headers.preamble()}\n# 1 "kernel.metal"\n{source}'
    return _LIBRARY_INCLUDE.sub("", unit)


def _entry(source, function):
    arguments = []
    for _, attribute in parameters(source, function):
        if buffer := re.fullmatch(r"buffer\((\d+)\)", attribute):
            arguments.append(f"EmulatorBuffer{{buffers[{buffer[1]}]}}")
        elif attribute in _ATTRIBUTES:
            arguments.append(_ATTRIBUTES[attribute])
        else:
            raise CompileError(f"the attribute {attribute} is not emulated")
    call = f"{function}({', '.join(arguments)})"
    return f'\n#include <entry.h>\nextern "C" void emulator_entry(void** buffers) {{ {call}; }}\n'
