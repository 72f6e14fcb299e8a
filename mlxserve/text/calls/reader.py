"""Finds the calls in an answer."""

from collections.abc import Sequence

from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.parts import AnswerText, CallStart, Part
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls


class CallReader:
    def __init__(
        self,
        call_format: CallFormat,
        tools: Sequence[Tool],
        written: WrittenCalls,
        held_chars: float,
        has_output: bool = False,
    ) -> None:
        self.transcript = Transcript(
            tools,
            written,
            held_chars,
            openers=call_format.openers,
            tags=call_format.tags,
            has_closer=bool(call_format.closers),
            gap=call_format.gap,
            has_output=has_output,
        )
        self._reading = call_format.read_reply(self.transcript)
        self._written = written
        self._texts: list[str] = []
        self._kept: list[AnswerText | CallStart] = []

    def push(self, text: str, ending: Ending | None = None) -> list[Part]:
        """The parts that are now certain. With an `ending`, nothing is held back."""
        last = ending is not None
        self.transcript.scanner.feed(text, last)
        self.transcript.ending = ending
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
