"""A Mac for product tests on Linux, which is as hard on a program as we know a real one to be.

docs/development.md lists what it does. `machine.py` has the state that its processes share, `macos.py` what
every process sees, and `gpu.py` what those that use MLX see.
"""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from tests.product.fake_mac.machine import Machine, Model

_HERE = Path(__file__).parent


class FakeMac(Machine):
    """Makes the machine in `folder`. The keywords are the fields of `Model`."""

    def __init__(self, folder, **model):
        folder = Path(folder, "mac")
        (folder / "assertions").mkdir(parents=True, exist_ok=True)
        (folder / "model.json").write_text(json.dumps(asdict(Model(**model))))
        super().__init__(folder)
        self.environment = {
            "FAKE_MAC_FOLDER": str(folder),
            "FAKE_MAC_PYTHON": sys.executable,
            "PATH": os.pathsep.join([str(_HERE / "bin"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(_HERE.parents[2]), str(_HERE)]),
        }
