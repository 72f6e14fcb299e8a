"""Models and data that tests share."""

import functools
import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parent.parent
SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_MAC = sys.platform == "darwin" or "FAKE_MAC_FOLDER" in os.environ
"""Whether the commands that tests start find themselves on a Mac, which with --fake-mac is the fake one."""


@functools.cache
def hub_model(repo_id):
    """The folder of a real model, downloaded on first use."""
    if "FAKE_MAC_FOLDER" in os.environ:
        pytest.skip("a trained model is too slow for the fake Mac, whose GPU is emulated")
    return Path(snapshot_download(repo_id, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


def third_party_data(relative):
    """A file of Qwen configs, templates or tokenizers. They are not ours to ship, so a test skips without."""
    folder = os.environ.get("MLXSERVE_TEST_DATA")
    if not folder or not (path := Path(folder, relative)).exists():
        pytest.skip(
            f"third-party file {relative} is absent; set MLXSERVE_TEST_DATA to the folder that holds it"
        )
    return path
