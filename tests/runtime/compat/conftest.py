import functools

import pytest

from tests import tiny
from tests.runtime.compat.support import MODELS


@pytest.fixture(scope="session")
def compat_model(tmp_path_factory):
    """The folder of one of MODELS, by its name."""
    return functools.cache(lambda name: tiny.write_model(tmp_path_factory.mktemp(name), **MODELS[name]))
