import pytest
from typer.main import get_command
from typer.testing import CliRunner

from mlxserve.cli.help import GROUPS
from mlxserve.cli.main import app


@pytest.mark.parametrize("command", ["run", "serve"])
def test_every_flag_is_under_a_heading(command):
    shown = CliRunner().invoke(app, [command, "-h"]).output
    ungrouped = shown.partition("\nOptions:\n")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in ungrouped.splitlines()] == ["-h,"]
    assert "\nMemory:\n" in shown


def test_the_headings_list_only_flags_that_exist():
    names = {parameter.name for parameter in get_command(app).commands["run"].params}
    assert set(" ".join(GROUPS.values()).split()) <= names
