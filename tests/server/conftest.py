import logging

import pytest

from mlxserve.text.codec import TextCodec
from tests.server.support import serve, wait_for
from tests.text.support import qwen_assets, smollm_assets


@pytest.fixture(scope="package")
def smollm_server():
    with serve(TextCodec(smollm_assets())) as endpoint:
        yield endpoint


@pytest.fixture(scope="package")
def qwen_server():
    with serve(TextCodec(qwen_assets())) as endpoint:
        yield endpoint


def _fresh(endpoint, caplog):
    """No test may leave a request running or an error in the log."""
    endpoint.engine.reset()
    yield endpoint
    wait_for(lambda: endpoint.engine.running == 0)
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def api(smollm_server, caplog):
    yield from _fresh(smollm_server, caplog)


@pytest.fixture
def qwen(qwen_server, caplog):
    yield from _fresh(qwen_server, caplog)
