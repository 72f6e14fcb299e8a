import pytest
from huggingface_hub import constants

from mlxserve.catalog import hub as downloads
from mlxserve.catalog import ollama, retries
from tests import to_gguf
from tests.mock_hub import mock_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub for this process, with `tmp_path` as the home folder."""
    with mock_hub({}, tmp_path) as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        # The library reads its variables when it is imported.
        url = hub.environment["HF_ENDPOINT"]
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.environment["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(retries, "_PAUSES_SECONDS", (0, 0))
        monkeypatch.setattr(ollama, "_LINUX_SERVICE_STORE", tmp_path / "service")
        monkeypatch.chdir(tmp_path)
        yield hub


@pytest.fixture(scope="session")
def gguf_bytes(tiny_qwen3, tmp_path_factory):
    return to_gguf.convert(tiny_qwen3, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0").read_bytes()


@pytest.fixture
def unchecked(monkeypatch):
    """Lets any bytes pass for a GGUF model, so that each file is requested once."""
    monkeypatch.setattr(downloads, "_fetch_gguf_headers", lambda listing, variant, folder: None)
