import pytest

from mlxserve.catalog.variants import choose_variant, find_variants
from mlxserve.core.errors import UserError
from tests.support import third_party_data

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
        ("q2_k_xl", ["Qwen3-30B-A3B-UD-Q2_K_XL.gguf"]),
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


@pytest.mark.parametrize(
    "tag", ["Q2_K", "UD-Q4_K_M", "Q4", "Q4_XS", "F32", "imatrix_unsloth", "mmproj-F16.gguf"]
)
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


@pytest.mark.parametrize("draft", ["mtp-m", "dflash-m", "DSpark-m", "eagle3-m", "Q4_0/mtp-m", "MTP/m"])
def test_a_draft_is_not_a_model(draft):
    assert choose(None, [f"{draft}-Q4_0.gguf", "m-Q8_0.gguf"]) == ("m-Q8_0.gguf",)


@pytest.mark.parametrize("name", ["m-MTP-Q4_0.gguf", "smtp-helper-Q4_0.gguf", "mtp-builds/m-Q4_0.gguf"])
def test_a_model_may_have_a_drafts_word_in_its_name(name):
    assert choose("Q4_0", [name]) == (name,)


@pytest.mark.parametrize(("model", "default"), [("Qwen3-8B", "Q8_0"), ("Qwen3.6-35B-A3B", "Q4_K_M")])
def test_ggml_orgs_real_listings(model, default):
    files = third_party_data(f"listings/ggml-org-{model}.txt").read_text().split()
    assert choose(None, files) == (f"{model}-{default}.gguf",)
    assert choose("Q8_0", files) == (f"{model}-Q8_0.gguf",)
    with pytest.raises(UserError, match="has no Q4_0"):
        choose("Q4_0", files)
