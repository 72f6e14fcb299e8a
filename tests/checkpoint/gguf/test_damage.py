"""However a file is damaged, opening it gives one UserError and takes little memory."""

import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.units import GIB, MIB
from mlxserve.text.codec import TextCodec
from tests.checkpoint.gguf.support import TOKENS, base_metadata, refusal, write

u32, u64 = struct.Struct("<I").pack, struct.Struct("<Q").pack
# After a matrix's name: its number of axes, two sizes, its type, its offset.
AXES, SIZES, TYPE, OFFSET = 0, 4, 20, 24
# After an array's key: its type, its items' type, its count, the first item.
ITEM_TYPE, COUNT, FIRST_ITEM = 4, 8, 16
SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * len(TOKENS)}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def overwrite(path, landmark, distance, new):
    data = bytearray(path.read_bytes())
    start = data.index(landmark.encode()) + len(landmark) + distance
    data[start : start + len(new)] = new
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "is an HTML page"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"PK\x03\x04\x1b[2J", "is not a GGUF file"),
    ],
)
def test_impostors(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_what_is_not_a_file(tmp_path):
    assert "is missing" in refusal(tmp_path / "absent.gguf")
    os.mkfifo(tmp_path / "pipe")
    assert "is not a regular file" in refusal(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    assert "Cannot read" in refusal(tmp_path / "loop")


def test_big_endian(tmp_path):
    assert "big-endian" in refusal(write(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


def test_version_2_opens(path):
    tensors = open_checkpoint(path).tensors
    overwrite(path, "GGUF", 0, u32(2))
    assert open_checkpoint(path).tensors == tensors


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"nested": [[1], [2]]}, "'nested' is an array of arrays"),
        ({"general.name": b"\xff"}, "the value of 'general.name' is not UTF-8"),
        ({"general.alignment": 0}, "general.alignment is 0"),
        ({"general.alignment": 24}, "should be a power of two"),
        ({"general.alignment": 4096}, "is not aligned to 4096 bytes"),
        ({"general.sampling.top_p": 7.0}, "top_p is 7.0"),
        ({"tokenizer.chat_template": 7}, "chat_template is 7, and should be text"),
    ],
)
def test_bad_values(tmp_path, metadata, cause):
    assert cause in refusal(write(tmp_path / "model.gguf", metadata))


@pytest.mark.parametrize(
    ("landmark", "distance", "new", "cause"),
    [
        ("GGUF", 0, u32(1), "is GGUF version 1"),
        ("GGUF", 0, u32(4), "is GGUF version 4"),
        ("GGUF", 4, u64(2**40), "claims 1,099,511,627,776 tensors"),
        ("GGUF", 12, u64(2**40), "claims 1,099,511,627,776 metadata keys"),
        ("GGUF", 20, u64(GIB), "claims 1,073,741,824 bytes in a key"),
        ("general.architecture", 0, u32(13), "unknown value type 13"),
        ("general.architecture", 4, u64(GIB), "bytes in the value of 'general.architecture'"),
        ("ggml.merges", -6, b"tokens", "'tokenizer.ggml.tokens' appears twice"),
        ("ggml.tokens", ITEM_TYPE, u32(99), "unknown value type 99"),
        ("ggml.tokens", COUNT, u64(2**28), "items in 'tokenizer.ggml.tokens'"),
        ("ggml.tokens", FIRST_ITEM, u64(2**64 - 1), "runs past the end"),
        ("ggml.tokens", FIRST_ITEM, u64(GIB), "over 100 MiB long"),
        ("attn_k.weight", -8, b"q", "blk.0.attn_q.weight appears twice"),
        ("attn_k.weight", -8, b"\x1b", "a tensor is named"),
        ("attn_k.weight", AXES, u32(2**31), "2,147,483,648 axes"),
        ("attn_k.weight", SIZES, u64(0), "cannot have the shape (8, 0)"),
        ("attn_k.weight", TYPE, u32(gguf.GGMLQuantizationType.Q4_K), "cannot have the shape (8, 32)"),
        ("attn_k.weight", TYPE, u32(200), "type number 200 of tensor blk.0.attn_k.weight"),
        ("attn_k.weight", OFFSET, u64(32), "token_embd.weight and blk.0.attn_k.weight overlap"),
        ("attn_k.weight", OFFSET, u64(2**63), "is cut short"),
        ("ffn_down.weight", SIZES, u64(2**63) * 2, "is cut short"),
    ],
)
def test_bad_bytes_in_a_large_file(path, landmark, distance, new, cause):
    overwrite(path, landmark, distance, new)
    os.truncate(path, 2 * GIB)  # sparse; so that the file's own size does not bound a count
    open_checkpoint(write(path.with_name("sound.gguf")))  # imports are not the file's cost
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
        path.unlink()


def test_a_file_cut_short_anywhere(path):
    header = read_header(path)
    lengths = [*range(1, header.data_offset_bytes), *range(header.data_offset_bytes, header.file_bytes, 97)]
    for length in [header.file_bytes - 1, *reversed(lengths)]:
        os.truncate(path, length)
        assert "is cut short" in refusal(path)


def opens(path):
    """Whatever opens must also be able to encode and decode."""
    try:
        assets = open_checkpoint(path).text
    except UserError as error:
        message = str(error)
    else:
        codec = TextCodec(assets, chat_template="")
        tokens = codec.encode("abc 12 é<think>", add_special_tokens=True)
        assert max(tokens) < assets.vocab_size
        codec.decode(tokens)
        return True
    assert message.isprintable()
    return False


@pytest.mark.parametrize(("arch", "metadata"), [("llama", SENTENCEPIECE), ("qwen3moe", {})])
def test_random_bytes_in_the_header(tmp_path, arch, metadata):
    path = write(tmp_path / "model.gguf", metadata, {"rope_freqs.weight": np.ones(4, np.float32)}, arch)
    sound, header_bytes = path.read_bytes(), read_header(path).data_offset_bytes
    # The vocabulary is most of the header, so aim at the settings before it and the tensors after it too.
    regions = [range(600), range(header_bytes - 500, header_bytes), range(header_bytes)]
    generator, outcomes = random.Random(0), set()
    for _ in range(1000):
        data = bytearray(sound)
        for _ in range(generator.randint(1, 3)):
            start = generator.choice(generator.choice(regions))
            new = generator.choice(
                [generator.randbytes(1), generator.randbytes(8), bytes(4), b"\xff" * 8, b"\1"]
            )
            data[start : start + generator.choice([len(new)] * 9 + [0])] = new
        path.write_bytes(data)
        outcomes.add(opens(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize(("arch", "metadata"), [("granitemoe", SENTENCEPIECE), ("qwen3moe", {})])
def test_random_values_for_the_keys(tmp_path, arch, metadata):
    optional = {
        arch: "attention.key_length attention.sliding_window attention.scale logit_scale pooling_type "
        "rope.freq_base rope.scaling.type rope.scaling.factor rope.scaling.attn_factor",
        "tokenizer.ggml": "bos_token_id eot_token_id add_bos_token add_eos_token add_space_prefix scores",
        "general": "type alignment sampling.temp sampling.top_k",
        "split": "count",
    }
    keys = [
        *base_metadata(arch),
        *(f"{start}.{end}" for start in optional for end in optional[start].split()),
    ]
    values = [None, 0, 1, 2, -1, 0.5, 1e-45, 3e38, float("inf"), float("nan"), True, False, "yarn", "\x1b"]
    values += [[1], [0.5], ["a b"], [7] * len(TOKENS), [float("nan")] * len(TOKENS)]
    values += [(2**64 - 1, gguf.GGUFValueType.UINT64), (1e308, gguf.GGUFValueType.FLOAT64)]
    generator, outcomes = random.Random(0), set()
    for _ in range(500):
        changes = {key: generator.choice(values) for key in generator.sample(keys, generator.randint(1, 2))}
        outcomes.add(opens(write(tmp_path / "model.gguf", metadata | changes, arch=arch)))
    assert outcomes == {True, False}
