"""Finds the packages, and declares the CPU kernels, which only Linux builds. pyproject.toml has the rest."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

# The last two are folders beside the package, which pyproject.toml maps into it.
PACKAGES = [*find_namespace_packages(include=["mlxserve*"]), "mlxserve.configs", "mlxserve.metal_kernels"]
CPU_KERNELS = Extension(
    "mlxserve.ops._cpu",
    sources=sorted(glob("cpu_kernels/*.cpp")),
    depends=[*sorted(glob("cpu_kernels/*.h")), "metal_kernels/gguf_blocks.h"],
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Left to itself, a compiler fuses multiplications and additions differently in tiles of different
    # heights, and a row's result would depend on its batch.
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    # Without a compiler the package still installs, and runs on MLX's own ops.
    optional=True,
)


class BuildExtension(build_ext):
    def build_extension(self, ext: Extension) -> None:
        """Compile the sources side by side. setuptools does that only for separate extensions."""
        compile_sources = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_sources([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(ext)

    def copy_file(self, infile: str, outfile: str, *args: Any, **kwargs: Any) -> tuple[str, bool]:
        """Replace an in-place build in one step, so that a starting process never loads half of it."""
        partial = f"{outfile}.{os.getpid()}.partial"
        super().copy_file(infile, partial, *args, **kwargs)
        os.replace(partial, outfile)
        return outfile, True


if sys.platform == "linux":
    setup(
        packages=PACKAGES,
        ext_modules=[CPU_KERNELS],
        cmdclass={"build_ext": BuildExtension},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
else:
    setup(packages=PACKAGES)
