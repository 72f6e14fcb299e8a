import sys

import mlx.core as mx
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.runtime.backend import choose_backend
from mlxserve.system import cgroup_memory
from tests import tiny


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b\n",
            "sys/fs/cgroup/a/b/memory.max": "max\n",
            "sys/fs/cgroup/a/memory.max": "900\n",
        },
        {
            "proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        },
    ],
)
def test_cgroup_limits(tmp_path, files):
    assert cgroup_memory(tmp_path) == []
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_memory(tmp_path) == [(900, 0)]


@pytest.mark.parametrize("is_gpu", [True, False] if sys.platform == "linux" else [True])
def test_a_head_size_without_kernels_falls_back_unless_they_are_insisted_on(tmp_path, is_gpu, caplog):
    config = open_checkpoint(tiny.write_model(tmp_path, head_dim=24)).config
    device = DeviceInfo("any", is_gpu, 2**33)
    backend = choose_backend(device, config, mx.float16, EngineSettings(tmp_path))
    assert "gathered attention" in backend.note
    assert "slower" in caplog.text
    with pytest.raises(UserError, match=r"--attention kernel.*24"):
        choose_backend(device, config, mx.float16, EngineSettings(tmp_path, attention="kernel"))
