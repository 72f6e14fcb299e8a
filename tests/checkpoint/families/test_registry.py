"""Only a family's own file knows the family by name."""

import ast
import json
import re

import pytest

from mlxserve.checkpoint.families import BY_GGUF_ARCHITECTURE, BY_MODEL_TYPE, parse_config
from mlxserve.core.errors import UserError
from tests.support import ROOT, third_party_data

NAMES = {*BY_MODEL_TYPE, *BY_GGUF_ARCHITECTURE}
SUSPECT = re.compile("|".join([r"\.hybrid", "model_type", *(f"{name}[\"']" for name in NAMES)]))
# The compat runner names mlx-lm's classes. Formats of calls and of reasoning go by a template, and some have
# a family's name. Towers and encoders have their own lists of families, and a description shows the type.
EXEMPT = (
    "checkpoint/families/",
    "checkpoint/vision/families.py",
    "checkpoint/encoder.py",
    "launcher/description.py",
    "checkpoint/compat/",
    "runtime/compat/",
    "text/",
    "checkpoint/text/chat_formats.py",
)
# GGUF has tokenizers with the names of families.
TOKENIZERS = {
    ("checkpoint/gguf/byte_level.py", "qwen2"),
    ("checkpoint/gguf/byte_level.py", "qwen35"),
    ("checkpoint/gguf/text_assets.py", "gemma4"),
    ("checkpoint/gguf/text_assets.py", "llama"),
}


def family_knowledge(source):
    """Names of families, and reads of `.hybrid` or `.model_type`, outside messages and made-up configs."""
    if not SUSPECT.search(source):
        return
    nodes = list(ast.walk(ast.parse(source)))
    harmless = [each.value for each in nodes if isinstance(each, ast.FormattedValue)]
    for node in (each for each in nodes if isinstance(each, ast.Dict)):
        pairs = zip(node.keys, node.values, strict=True)
        harmless += [value for key, value in pairs if getattr(key, "value", None) == "model_type"]
    for node in nodes:
        if isinstance(node, ast.Constant) and node.value in NAMES and node not in harmless:
            yield node.value
        if isinstance(node, ast.Attribute) and node.attr in ("hybrid", "model_type") and node not in harmless:
            yield node.attr


def test_no_other_file_tests_a_family():
    package = ROOT / "mlxserve"
    files = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    found = {
        (name, what)
        for name, path in files.items()
        if not name.startswith(EXEMPT)
        for what in family_knowledge(path.read_text("utf-8"))
    }
    assert len(files) > 100
    assert found - TOKENIZERS == set()


@pytest.mark.parametrize(
    "line",
    ["if config.hybrid: pass", "x = kind in ('gpt2', 'granitemoe')", "x = config.model_type[0] == 'q'"],
)
def test_the_search_finds_such_a_test(line):
    assert list(family_knowledge(line))


def real_config(name, **changes):
    return parse_config(json.loads(third_party_data(f"configs/{name}.json").read_text()) | changes, name)


def test_each_layer_of_a_makers_config_says_what_it_is():
    config = real_config("Qwen3.5-35B-A3B")
    assert [layer.mixer in config.attentions for layer in config.layers] == [False, False, False, True] * 10
    (attention,), (moe,) = set(config.attentions), set(config.moes)
    assert (attention.output_gate, attention.rotary_size, attention.bytes_per_token(2)) == (True, 64, 2048)
    assert (moe.experts, moe.shared_width) == (256, 512)


def test_an_absurd_number_of_layers_is_refused():
    with pytest.raises(UserError, match="num_hidden_layers is 2000000000, and should be at most 10,000"):
        real_config("Qwen3-0.6B", num_hidden_layers=2_000_000_000)
