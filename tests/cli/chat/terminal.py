"""The chat in a real pseudo-terminal, with an emulator that shows what a user would see."""

import os
import sys
import time

import pexpect
import pyte

from tests.cli.chat.mock_endpoint import WAIT_SECONDS
from tests.support import ROOT

ROWS, COLUMNS = 24, 100
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"
_PROGRAM = """
import pathlib, sys
from mlxserve.cli.chat.app import run_chat
sys.exit(run_chat(sys.argv[1], None, pathlib.Path(sys.argv[2])))
"""


def chat_command(url, home):
    return [sys.executable, "-c", _PROGRAM, url, str(home)]


class Terminal:
    def __init__(self, url, home, folder):
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT)}
        environment |= {"TERM": "xterm-256color", "PYTHONUTF8": "1"}
        program, *arguments = chat_command(url, home)
        self.child = pexpect.spawn(
            program, arguments, env=environment, cwd=folder, dimensions=(ROWS, COLUMNS), encoding="utf-8"
        )
        self.child.delaybeforesend = None
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.Stream(self.screen)
        self.raw = ""

    def lines(self):
        """The scrollback and the screen."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(ROWS))]
        return ["".join(row[x].data for x in range(COLUMNS)).rstrip() for row in rows]

    def text(self):
        return "\n".join(self.lines()).rstrip()

    def wait_until(self, condition):
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition(self.text()):
            assert time.monotonic() < deadline, f"gave up waiting; the screen shows:\n{self.text()}"
            try:
                received = self.child.read_nonblocking(1 << 16, timeout=0.05)
            except pexpect.TIMEOUT:
                continue
            self.raw += received
            self._stream.feed(received)

    def wait_for(self, expected):
        self.wait_until(lambda text: expected in text)

    def wait_for_prompt(self, typed=""):
        self.wait_until(lambda text: text.endswith(f">>> {typed}".rstrip()))

    def press(self, keys):
        """Returns what appears from the current prompt up to the next one."""
        start = self.text().rindex(">>>")
        self.child.send(keys)
        self.wait_until(lambda text: text.endswith("\n>>>") and text.rindex(">>>") > start)
        return self.text()[start:]

    def ask(self, keys, endpoint):
        """Waits for the request that the keys make.

        It reads meanwhile, since a Mac's terminal holds about 1 KiB, and a full one blocks the chat.
        """
        self.child.send(keys)
        self.wait_until(lambda _: not endpoint.requests.empty())

    def enter(self, line):
        return self.press(f"{line}\r")

    def exit_status(self):
        self.child.expect(pexpect.EOF, timeout=WAIT_SECONDS)
        return self.child.wait()
