import math

import pytest

from mlxserve.core.errors import UserError
from mlxserve.core.units import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("10m", 600),
        ("1h30m", 5400),
        ("500ms", 0.5),
        (" 2 Hours", 7200),
        ("-1m", -60),
        ("inf", math.inf),
    ],
)
def test_durations_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "10 parsecs", "1h30", "nan", "m"])
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="10m or 1h30m"):
        parse_duration(text)
