import pytest

from mlxserve.catalog.variants import choose_variant, find_variants
from mlxserve.core.errors import UserError

FILES = [
    "README.md",
    "Qwen3-30B-A3B-Q4_K.gguf",
    "Qwen3-30B-A3B-Q4_K_M.gguf",
    "._Qwen3-30B-A3B-Q4_K_M.gguf",
    "Qwen3-30B-A3B-Q4_K_XL.gguf",
    "Qwen3-30B-A3B-UD-Q4_K_XL.gguf",
    "Qwen3-30B-A3B-UD-Q2_K_XL.gguf",
    "Qwen3-30B-A3B.i1-IQ4_XS.gguf",
    "qwen3_30b_q5_k_m_imatrix.GGUF",
    "Qwen3-30B-A3B-f16.gguf",
    "BF16/Qwen3-30B-A3B-BF16-00002-of-00002.gguf",
    "BF16/Qwen3-30B-A3B-BF16-00001-of-00002.gguf",
    "Q6_K/model.gguf",
    "qwen3-q8_0-00001-of-00002.gguf",
    "qwen3-q8_0-00002-of-00002.gguf",
    "qwen3-q8_0.gguf",
    "mmproj-F16.gguf",
    "Qwen3.mmproj-F32.gguf",
    "imatrix_unsloth.gguf",
]


def choose(tag, files=FILES):
    return choose_variant("a/b", find_variants(dict.fromkeys(files, 1024)), tag).parts


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        (None, ["Qwen3-30B-A3B-Q4_K_M.gguf"]),
        ("q4_k_M", ["Qwen3-30B-A3B-Q4_K_M.gguf"]),
        ("Q4_K", ["Qwen3-30B-A3B-Q4_K.gguf"]),
        ("Q4_K_XL", ["Qwen3-30B-A3B-Q4_K_XL.gguf"]),
        ("ud-q4_k_xl", ["Qwen3-30B-A3B-UD-Q4_K_XL.gguf"]),
        ("IQ4_XS", ["Qwen3-30B-A3B.i1-IQ4_XS.gguf"]),
        ("Q5_K_M", ["qwen3_30b_q5_k_m_imatrix.GGUF"]),
        ("F16", ["Qwen3-30B-A3B-f16.gguf"]),
        ("BF16", [f"BF16/Qwen3-30B-A3B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]),
        ("Q6_K", ["Q6_K/model.gguf"]),
        ("Q8_0", ["qwen3-q8_0.gguf"]),
        ("Qwen3-30B-A3B-Q4_K.gguf", ["Qwen3-30B-A3B-Q4_K.gguf"]),
    ],
)
def test_a_tag_picks_exactly_its_files(tag, parts):
    assert list(choose(tag)) == parts


@pytest.mark.parametrize("tag", ["Q2_K_XL", "Q4", "Q4_XS", "F32", "imatrix_unsloth", "mmproj-F16.gguf"])
def test_a_missing_tag_lists_the_choices_with_sizes(tag):
    with pytest.raises(UserError, match=rf"has no {tag}\..*UD-Q2_K_XL \(1 KiB\).*BF16 \(2 KiB\)"):
        choose(tag)


@pytest.mark.parametrize("tag", [None, "Q4_K_M"])
def test_two_models_of_one_quantisation_are_told_apart_by_name(tag):
    files = ["base-Q4_K_M.gguf", "chat-Q4_K_M.gguf"]
    with pytest.raises(UserError, match=r"several models.*base-Q4_K_M .*chat-Q4_K_M "):
        choose(tag, files)
    assert choose("chat-Q4_K_M", files) == ("chat-Q4_K_M.gguf",)


def test_the_default_is_complete_and_may_have_no_tag():
    assert choose(None, ["m-Q4_K_M-00001-of-00002.gguf", "m-Q8_0.gguf"]) == ("m-Q8_0.gguf",)
    assert choose(None, ["model.gguf", "mmproj-model-f16.gguf"]) == ("model.gguf",)
