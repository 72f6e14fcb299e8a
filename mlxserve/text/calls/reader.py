"""Finds the calls in an answer."""

from collections.abc import Sequence

from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.parts import Part
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls


class CallReader:
    def __init__(self, call_format: CallFormat, tools: Sequence[Tool], written: WrittenCalls) -> None:
        self.transcript = Transcript(tools, written, call_format.gap)
        self._reading = call_format.read_reply(self.transcript)

    def push(self, text: str, last: bool = False, cut_off: bool = False) -> list[Part]:
        """The parts that are now certain. The `last` call holds nothing back."""
        self.transcript.scanner.feed(text, last)
        self.transcript.cut_off = cut_off
        next(self._reading, None)
        if last:
            self.transcript.end()
        return self.transcript.drain()
