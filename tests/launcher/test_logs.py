import logging
import os
import re
import sys

from mlxserve.launcher import logs


def test_an_unread_pipe_costs_only_lines_and_they_are_counted(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(logs, "_QUEUE_CHARS", 10_000)
    with open(reading) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        handler = logs._BackgroundHandler(logs._StderrHandler())
        handler.setFormatter(logs._Formatter())
        for number in range(5000):
            handler.handle(logging.makeLogRecord({"msg": f"line {number} {'x' * 80}", "levelno": 20}))
        assert sum(map(len, list(handler._lines))) < 10_200
        accounted = lost = 0
        while accounted < 5000:
            if match := re.search(r"warning: (\d+) log lines were lost", line := reader.readline()):
                accounted, lost = accounted + int(match[1]), lost + int(match[1])
            else:
                assert re.match(rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d line {accounted} ", line)
                accounted += 1
        handler.wait_until_written()
        handler.close()
    assert accounted == 5000
    assert lost > 3000


def test_the_log_of_an_earlier_release_is_still_ours(tmp_path):
    (tmp_path / "log").write_text("12:00:00 Loading\n")
    assert not logs._holds_something_else(str(tmp_path / "log"))
