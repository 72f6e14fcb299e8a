import logging

from mlxserve.core.wire import Progress
from mlxserve.launcher.progress import ProgressDisplay


def test_models_that_report_in_turns_do_not_flood_the_log(caplog):
    labels = ["a: Waiting for memory", "[/b]: Warming up"]
    with caplog.at_level(logging.INFO, "mlxserve"), ProgressDisplay() as display:
        for label in labels * 10:
            display(Progress(label))
    assert caplog.messages == labels
