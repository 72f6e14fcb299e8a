"""What a starting engine books before it reads a tokenizer."""

from pathlib import Path

import pytest

from mlxserve import system
from mlxserve.core.errors import UserError
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.core.units import GIB, MIB
from mlxserve.runtime.reservation import MemoryReservation


@pytest.fixture
def starting(tmp_path, monkeypatch):
    """A starting engine, and two models, of which the second has a tokenizer too large for the headroom."""
    monkeypatch.setattr(system, "resident_bytes", lambda: 50 * MIB)
    models = [tmp_path / "own", tmp_path / "sibling"]
    for model, size_bytes in zip(models, (1, 2 * MIB), strict=True):
        model.mkdir()
        (model / "tokenizer.json").write_bytes(bytes(size_bytes))
    settings = EngineSettings(Path(), sharing=SharingSettings(home=tmp_path, queue_seconds=0.1))
    return MemoryReservation(settings, GIB, lambda progress: None), models


def test_the_largest_tokenizer_is_booked(starting):
    reservation, models = starting
    reservation.wait_to_read_tokenizer(models[:1])
    assert reservation.tenant.entry.fixed_bytes == 0
    reservation.wait_to_read_tokenizer(models)
    assert reservation.tenant.entry.fixed_bytes == 76 * MIB


def test_a_tokenizer_that_gets_no_room_in_time_is_not_read(starting, tmp_path):
    reservation, models = starting
    busy = Tenant(Ledger(tmp_path), Entry(pool_bytes=950 * MIB, promised_bytes=950 * MIB, since=1))
    with pytest.raises(UserError, match="did not come free in time"):
        reservation.wait_to_read_tokenizer(models)
    busy.leave()
