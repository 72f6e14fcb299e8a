import pytest

from tests import tiny


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """Its first layer is dense."""
    return tiny.write_model(tmp_path_factory.mktemp("tiny_moe"), mlp_only_layers=[0], **tiny.MOE)
