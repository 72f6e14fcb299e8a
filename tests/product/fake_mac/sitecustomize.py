"""With this folder on PYTHONPATH, every Python process finds itself on the Mac in FAKE_MAC_FOLDER."""

import os
import sys

from tests.product.fake_mac import macos
from tests.product.fake_mac.machine import Machine

machine = Machine(os.environ["FAKE_MAC_FOLDER"])
macos.install(machine)
if any(argument.startswith("mlxserve.runtime") for argument in sys.orig_argv):
    from tests.product.fake_mac import gpu

    gpu.install(machine)
