import shutil
from types import SimpleNamespace

from mlxserve.launcher.models import prepare_models
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.server_config import ModelEntry
from mlxserve.server.monitoring.status import model_status
from tests.tiny import edit_json


def test_status_names_the_runner_of_a_model_that_has_never_loaded(tmp_path, monkeypatch, tiny_qwen3):
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))
    other = shutil.copytree(tiny_qwen3, tmp_path / "other")
    edit_json(other / "config.json", model_type="olmo2")
    entries = [ModelEntry(path.name, str(path), ServerFlags(), 60) for path in (tiny_qwen3, other)]
    prepared = prepare_models(entries, SimpleNamespace(private_ledger=False), lambda progress: None)
    shown = [model_status(each.model) for each in prepared]
    assert [(each["runner"], each["pid"]) for each in shown] == [("paged", 0), ("compat", 0)]

    shutil.copy(tiny_qwen3 / "config.json", other)
    replaced = prepared[1].model
    replaced.make_codec()
    assert model_status(replaced)["runner"] == "paged"
