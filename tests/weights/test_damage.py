"""Files whose headers are intact and whose weights are not."""

import shutil

import pytest
import torch

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from tests import tiny, to_gguf
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate


@pytest.fixture
def folder(tmp_path, tiny_qwen3):
    return shutil.copytree(tiny_qwen3, tmp_path / "model")


def edit_tensor(folder, name, change):
    tiny.edit_weights(folder, lambda each, old: change(old) if each == name else old)


def answers(implementation, path, **settings):
    with engine_on(implementation, path, **settings) as engine:
        return len(generate(engine, [Request((1,), 2)])[0]) == 2


def test_any_file_whose_second_half_was_never_written(folder, tmp_path):
    gguf_path = to_gguf.convert(folder, tmp_path / "model.gguf", "Q8_0")
    for path in [gguf_path, *folder.glob("*.safetensors")]:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        with pytest.raises(UserError, match="the download is incomplete"):
            answers("mlx", path if path == gguf_path else folder)
        path.write_bytes(whole)


def test_a_norm_of_zeros_in_the_middle_of_a_file(folder):
    edit_tensor(folder, "model.layers.1.input_layernorm.weight", torch.zeros_like)
    with pytest.raises(UserError, match=r"layers\.1\.input_layernorm is all zeros.*download it again"):
        answers("mlx", folder)


def test_padding_rows_of_zeros_at_the_end_of_a_file_are_not_damage(folder, tmp_path):
    padding = torch.arange(tiny.TOKENS, tiny.VOCAB_SIZE)
    edit_tensor(folder, "lm_head.weight", lambda old: old.index_fill(0, padding, 0))
    path = to_gguf.convert(folder, tmp_path / "model.gguf")
    head = open_checkpoint(path).tensors["output.weight"]
    assert path.read_bytes().endswith(bytes(head.size_bytes // 6))
    assert answers("mlx", path)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("bits", [None, 8])
def test_weights_that_are_not_numbers(implementation, bits, folder):
    edit_tensor(folder, "model.layers.0.mlp.up_proj.weight", lambda old: old * torch.nan)
    with pytest.raises(UserError, match=r"not a number.*damaged"):
        answers(implementation, folder, quantize_bits=bits)


def test_a_model_that_overflows_float16_runs_in_the_type_that_the_message_names(folder):
    edit_tensor(folder, "model.layers.0.mlp.down_proj.weight", lambda old: old * 2e5)
    with pytest.raises(UserError, match="--dtype bfloat16"):
        answers("mlx", folder, dtype="float16")
    assert answers("mlx", folder, dtype="bfloat16")
