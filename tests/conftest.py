import functools
import os
import signal
import sys
import tempfile

import pytest

from tests.product.fake_mac import FakeMac

# As in the engine process: OpenBLAS's spinning threads would fight the kernels' for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Likewise: on an M5, float32 would be TF32, and miss the references.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# On a Mac, clients would send even these through the proxy of the system's settings.
os.environ.setdefault("no_proxy", "127.0.0.1,localhost")
# A developer's own key would close the tests' servers.
for name in ("MLXSERVE_API_KEY", "VLLM_API_KEY"):
    os.environ.pop(name, None)
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# This cannot wait for pytest's hooks: by then other conftest files have asked which machine this is.
if "--fake-mac" in sys.argv and "FAKE_MAC_FOLDER" not in os.environ:
    _folder = tempfile.TemporaryDirectory()
    # Tests that know nothing of its clocks must not see them skip.
    _mac = FakeMac(_folder.name, prefill_tokens_per_second=10**6, wired_bytes_per_second=50 * 10**9)
    _mac.keep_awake()  # some tests supervise an engine from this process, which is not on that Mac
    os.environ.update(_mac.environment)


def pytest_addoption(parser):
    parser.addoption("--fake-mac", action="store_true", help="start every server and command on the fake Mac")


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    """Shared by many tests: copy it before changing it."""
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny_qwen3"))


@pytest.fixture(scope="session")
def shrunk_models(tmp_path_factory):
    """Gives the folder of one of `shrunk.MODELS`. Copy it before changing it."""
    from tests import shrunk

    return functools.cache(lambda name: shrunk.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def mxfp4_gpt_oss(shrunk_models, tmp_path_factory):
    from tests import shrunk

    return shrunk.in_mxfp4(shrunk_models("gpt-oss"), *map(tmp_path_factory.mktemp, ("mxfp4", "rounded")))


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    """Gives the folder of one of `tiny_vision.MODELS`. Copy it before changing it."""
    from tests import tiny_vision

    return functools.cache(lambda name: tiny_vision.write_model(tmp_path_factory.mktemp(name), name))
