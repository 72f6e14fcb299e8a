import os
import signal

import pytest

from mlxserve.core.child_process import run_child


def test_a_crash_keeps_what_was_reported_before_it():
    script = (
        """read word; echo noise; echo "at: [$word]"; printf 'at: [2'; echo a >&2; echo b >&2; kill -9 $$"""
    )
    child = run_child(["sh", "-c", script], 60, given=b"1\n")
    assert (child.status, child.json_lines("at: "), child.last_error) == (-signal.SIGKILL, [[1]], "b")


def test_a_child_that_hangs_is_killed():
    child = run_child(["sh", "-c", "echo $$; exec sleep 60"], 0.5)
    assert child.status is None
    with pytest.raises(ProcessLookupError):
        os.kill(child.json_lines()[0], 0)
