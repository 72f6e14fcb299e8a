import os
import signal
import tempfile

import pytest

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


def pytest_addoption(parser):
    parser.addoption("--fake-mac", action="store_true", help="start every server and command on the fake Mac")


def pytest_configure(config):
    if config.getoption("fake_mac"):
        from tests.product.fake_mac import FakeMac

        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        # Tests that know nothing of its clocks must not see them skip.
        mac = FakeMac(folder.name, prefill_tokens_per_second=10**6, wired_bytes_per_second=50 * 10**9)
        mac.keep_awake()  # some tests supervise an engine from this process, which is not on that Mac
        os.environ.update(mac.environment)


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    """Shared by many tests: copy it before changing it."""
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny_qwen3"))
