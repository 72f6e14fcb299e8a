"""Finds the calls in an answer."""

from collections.abc import Sequence

from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.parts import AnswerText, CallStart, Part
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls


class CallReader:
    def __init__(self, call_format: CallFormat, tools: Sequence[Tool], written: WrittenCalls) -> None:
        self.transcript = Transcript(tools, written, call_format.gap)
        self._reading = call_format.read_reply(self.transcript)
        self._written = written
        self._texts: list[str] = []
        self._kept: list[AnswerText | CallStart] = []

    def push(self, text: str, last: bool = False, cut_off: bool = False) -> list[Part]:
        """The parts that are now certain. The `last` call holds nothing back."""
        self.transcript.scanner.feed(text, last)
        self.transcript.cut_off = cut_off
        next(self._reading, None)
        if last:
            self.transcript.end()
        parts = self.transcript.drain()
        self._texts.append(text)
        self._kept += [part for part in parts if isinstance(part, AnswerText | CallStart)]
        if last and self.transcript.whole_calls:
            call_ids = [part.id for part in self._kept if isinstance(part, CallStart)]
            content = "".join(part.text for part in self._kept if isinstance(part, AnswerText))
            self._written.remember_answer(call_ids, content, "".join(self._texts))
        return parts
