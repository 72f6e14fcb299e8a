import os

import mlx.core as mx
import pytest

from tests.emulator import metal_available
from tests.support import ROOT

# A Mac runs the kernels on its GPU, and has no emulator to test.
collect_ignore_glob = ["test_emulator*.py"] if mx.metal.is_available() else []


@pytest.fixture(autouse=True)
def _metal():
    with metal_available():
        yield


@pytest.fixture
def dispatched(monkeypatch):
    make_kernel, names = mx.fast.metal_kernel, []

    def recording(**definition):
        kernel = make_kernel(**definition)
        return lambda **call: names.append(definition["name"]) or kernel(**call)

    monkeypatch.setattr(mx.fast, "metal_kernel", recording)
    return names


@pytest.fixture
def child_kernel(tmp_path, monkeypatch):
    """Call it with a Python expression, and child processes use that as mx.fast.metal_kernel."""

    def install(expression):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, signal, time\n"
            "import mlx.core as mx\n"
            "from tests.metal.faults import FAULTS, Fault, with_fault, working_kernel\n"
            f"mx.fast.metal_kernel = {expression}\n"
        )
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT, tmp_path])))

    return install
