import functools

import pytest

from mlxserve.checkpoint.families import BY_MODEL_TYPE, deepseek, gemma, gpt_oss
from tests import tiny
from tests.runtime.compat.support import MODELS


@pytest.fixture(autouse=True, scope="module")
def _as_if_the_paged_runner_lacked_an_option():
    """These families then come to the compat runner, and between them have each of its kinds of cache."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (deepseek, gemma, gpt_oss):
            for model_type in module.FAMILY.model_types:
                patch.delitem(BY_MODEL_TYPE, model_type)
        yield


@pytest.fixture(scope="session")
def compat_model(tmp_path_factory):
    """The folder of one of MODELS, by its name."""
    return functools.cache(lambda name: tiny.write_model(tmp_path_factory.mktemp(name), **MODELS[name]))
