"""With this folder on PYTHONPATH, a request can make the engine fail at its fifth token, by its top_k."""

import ctypes
import os
import sys
from pathlib import Path

CRASHES, HANGS, EXHAUSTS = 66, 67, 68


def install():
    from mlxserve.runtime.sampling.sampler import SamplerState

    draw = SamplerState.draw

    def faulty_draw(state):
        if state._sampled == 4 and state.sampling.top_k == CRASHES:
            raise RuntimeError("[METAL] Command buffer execution failed: GPU Address Fault Error")
        if state._sampled == 4 and state.sampling.top_k == HANGS:
            Path(os.environ["MLXSERVE_HOME"], "hangs").touch()
            ctypes.PyDLL(None).sleep(3600)  # keeps Python's lock
        if state._sampled == 4 and state.sampling.top_k == EXHAUSTS and not state.request.generated:
            raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")
        return draw(state)

    SamplerState.draw = faulty_draw


if __name__ == "sitecustomize" and "FAKE_MAC_FOLDER" in os.environ:
    import tests.product.fake_mac.sitecustomize  # noqa: F401 (Python runs only the first of that name)
if "mlxserve.runtime.process" in sys.orig_argv:
    install()
