"""Metal sources, compiled at run time by mx.fast.metal_kernel."""
