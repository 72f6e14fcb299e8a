import contextlib

import pytest
from typer.testing import CliRunner

from mlxserve.cli.main import app
from mlxserve.core.memory.ledger import Entry, Ledger, Membership
from mlxserve.launcher import logs


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command in this process, with a state folder of its own."""
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(logs, "log_to_terminal", lambda: None)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def join(tmp_path):
    """Enters a live member in that folder's ledger."""
    with contextlib.ExitStack() as cleanup:

        def enter(**fields):
            membership = Membership(Ledger(tmp_path / "home"))
            membership.write(Entry(**fields))
            cleanup.callback(membership.leave)
            return membership

        yield enter
