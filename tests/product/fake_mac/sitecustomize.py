"""With this folder on PYTHONPATH, an engine process finds a Mac.

Only MLX's Mac-only calls are replaced, each behaving as MLX's Metal back end does. FAKE_MAC holds the
machine as JSON, and names the file that records the calls.
"""

import json
import os
import platform
import sys


def install(machine):
    import mlx.core as mx

    from tests.emulator import metal_kernel

    working_set_bytes = machine["ram_gb"] * 2**30 * (2 / 3 if machine["ram_gb"] <= 32 else 3 / 4)
    details = {
        "device_name": "Apple M0 (fake)",
        "architecture": "applegpu_g0",
        "max_buffer_length": machine["ram_gb"] * 2**29,
        "max_recommended_working_set_size": int(working_set_bytes),
        "memory_size": machine["ram_gb"] * 2**30,
        "resource_limit": 499_000,
    }

    def record(**call):
        with open(machine["calls"], "a") as file:
            print(json.dumps(call | {"pid": os.getpid()}), file=file)

    def set_wired_limit(limit):
        if limit > details["max_recommended_working_set_size"]:
            raise ValueError("a wired limit above the working set is not allowed")
        record(call="wire", limit=limit, active=mx.get_active_memory(), cached=mx.get_cache_memory())

    def make_kernel(*, name, source, **options):
        record(call="kernel", name=name)
        kernel = metal_kernel(name=name, source=machine.get("kernel_prefix", "") + source, **options)
        return lambda **call: record(call="run", name=name) or kernel(**call)

    mx.metal.is_available = lambda: True
    mx.device_info = lambda: details
    mx.set_wired_limit = set_wired_limit
    mx.fast.metal_kernel = make_kernel
    platform.mac_ver = lambda: (machine.get("macos", "15.5"), ("", "", ""), "arm64")

    def best_seconds(kernel, shape, rows, depth_tokens, clock):
        """The emulator's speed says nothing of a GPU's, so the machine lists where a kernel loses."""
        record(call="time", kernel=kernel, rows=rows, depth_tokens=depth_tokens)
        return [3e-5 if kernel in machine.get("slow_kernels", ()) else 1e-5, 2e-5]

    if "mlxserve.runtime.tuning" in sys.orig_argv:
        from mlxserve.runtime import kernel_timing

        kernel_timing.best_seconds = best_seconds


if any(argument.startswith("mlxserve.runtime") for argument in sys.orig_argv):
    install(json.loads(os.environ["FAKE_MAC"]))
