"""Headers, tensor tables and split models."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType

from mlxserve.checkpoint.gguf import part_paths, read_header
from mlxserve.checkpoint.gguf.header import Array
from mlxserve.checkpoint.gguf.tensors import tensor_table
from mlxserve.checkpoint.opening import open_checkpoint
from tests.checkpoint.gguf.support import base_tensors, refusal, write

NUMBERS = {
    "UINT8": 255,
    "INT8": -128,
    "UINT16": 65535,
    "INT16": -32768,
    "UINT32": 2**32 - 1,
    "INT32": -(2**31),
    "UINT64": 2**64 - 1,
    "INT64": -(2**63),
    "FLOAT32": 1 / 3,
    "FLOAT64": 1 / 3,
    "BOOL": True,
}
UNDECODED = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64", "Q1_0"}


def blocks(kind, rows=3):
    return np.zeros((rows, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind


def assert_holds_the_base_tensors(checkpoint):
    expected = base_tensors("llama")
    assert checkpoint.tensors.keys() == expected.keys()
    for name, entry in checkpoint.tensors.items():
        data = entry.path.read_bytes()[entry.offset_bytes :][: entry.size_bytes]
        assert (data, entry.shape) == (expected[name].tobytes(), expected[name].shape)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_header_equals_the_gguf_packages(tmp_path, alignment):
    metadata = {"text": "naïve 日本", "texts": ["", "é", "a b"]}
    for name, value in NUMBERS.items():
        kind = GGUFValueType[name]
        metadata |= {name: (value, kind), f"{name}s": ([value] * 3, GGUFValueType.ARRAY, kind)}
    tensors = {kind.name: blocks(kind) for kind in GGMLQuantizationType if kind.name not in UNDECODED}
    path = write(tmp_path / "model.gguf", metadata, tensors, alignment=alignment)
    reference = gguf.GGUFReader(path)

    ours = read_header(path).metadata
    assert list(ours) == [key for key in reference.fields if not key.startswith("GGUF.")]
    for key, value in ours.items():
        field = reference.fields[key]
        if field.types == [GGUFValueType.FLOAT32]:
            value = float(np.float32(value))
        assert (value.unpack() if isinstance(value, Array) else value) == field.contents(), key
    assert {
        name: (entry.dtype, entry.shape, entry.offset_bytes, entry.size_bytes)
        for name, entry in tensor_table([read_header(path)]).items()
    } == {
        tensor.name: (tensor.tensor_type.name, tuple(tensor.shape[::-1]), tensor.data_offset, tensor.n_bytes)
        for tensor in reference.tensors
    }


@pytest.mark.parametrize("name", sorted(UNDECODED))
def test_a_type_without_a_decoder_is_refused_by_name(tmp_path, name):
    path = write(tmp_path / "model.gguf", tensors={"odd": blocks(GGMLQuantizationType[name])})
    assert f"type {name} of tensor odd is not supported" in refusal(path)


def test_the_header_of_a_model_that_we_cannot_run_can_still_be_listed(tmp_path):
    path = write(tmp_path / "model.gguf", tensors={"odd": blocks(GGMLQuantizationType.Q8_K)}, arch="mamba")
    assert read_header(path).metadata["general.architecture"] == "mamba"
    assert "architecture 'mamba'" in refusal(path)


def test_listing_does_not_import_the_gguf_package():
    code = "import sys, mlxserve.checkpoint.opening, mlxserve.checkpoint.gguf; print('gguf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"


def test_a_blob_without_an_extension_opens(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    checkpoint = open_checkpoint(path := write(folder / "sha256-0a1b"))
    assert (checkpoint.format, checkpoint.path, part_paths(path)) == ("gguf", path, [path])
    assert_holds_the_base_tensors(checkpoint)


def split(path, **options):
    return part_paths(write(path, **{"split_max_tensors": 2, "small_first_shard": True} | options))


def test_any_part_opens_the_whole_model(tmp_path):
    parts = split(tmp_path / "model.gguf")
    assert parts == sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        checkpoint = open_checkpoint(part)
        assert checkpoint.path == parts[0]
        assert_holds_the_base_tensors(checkpoint)


def test_parts_are_looked_for_beside_a_link(tmp_path):
    parts = split(tmp_path / "model.gguf")
    (tmp_path / "blobs").mkdir()
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / "blobs" / str(index)))
    assert_holds_the_base_tensors(open_checkpoint(parts[1]))


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_part_is_named(tmp_path, lost):
    parts = split(tmp_path / "model.gguf")
    parts[lost].unlink()
    assert f"{parts[lost]} is missing (2 of the model's 3 parts" in refusal(parts[1])


def test_a_part_that_is_cut_short_is_named(tmp_path):
    parts = split(tmp_path / "model.gguf")
    parts[2].write_bytes(parts[2].read_bytes()[:-64])
    assert f"{parts[2]} is cut short" in refusal(parts[0])


def test_a_renamed_part_is_refused(tmp_path):
    renamed = split(tmp_path / "model.gguf")[0].rename(tmp_path / "model.gguf")
    assert "is one of 3 parts" in refusal(renamed)


def test_a_part_in_the_wrong_place_is_named(tmp_path):
    parts = split(tmp_path / "model.gguf")
    parts[2].write_bytes(parts[1].read_bytes())
    assert f"{parts[2]} is not part 3 of this model" in refusal(parts[0])


def test_a_part_of_another_model_is_named(tmp_path):
    parts = split(tmp_path / "model.gguf")
    split(tmp_path / "other.gguf", tensors={"blk.0.attn_k.weight": None})[1].replace(parts[1])
    assert f"{parts[1]} is not part 2 of this model" in refusal(parts[0])


def test_parts_that_lack_tensors_are_refused(tmp_path):
    parts = split(tmp_path / "model.gguf")
    split(tmp_path / "other.gguf", split_max_tensors=3)[2].replace(parts[2])
    assert "the parts hold 3 tensors, not 4" in refusal(parts[0])
