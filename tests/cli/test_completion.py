import subprocess
import sys

import pytest

from tests.product.support import run_command


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("se", {"serve", "service"}),
        ("serve --kv-cache-d", {"--kv-cache-dtype"}),
        ("run --kv-cache-dtype i", {"int8"}),
        ("run qwen3:8", {"qwen3:8b"}),
    ],
)
def test_bash_is_offered_commands_flags_values_and_aliases(tmp_path, line, expected):
    asking = {
        "_MLXSERVE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"mlxserve {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert set(run_command(tmp_path, environment=asking).stdout.split()) == expected


@pytest.mark.parametrize("words", ["--version", "--help", "serve --help", "service install --help"])
def test_help_imports_no_large_library(words):
    def imports_of(*arguments):
        command = [sys.executable, "-X", "importtime", *arguments]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in report.splitlines()}

    imported = imports_of("-m", "mlxserve", *words.split()) - imports_of("-c", "")
    assert "typer" in imported
    assert not imported & {"mlx", "numpy", "pydantic", "httpx2", "transformers", "rich", "asyncio", "psutil"}
