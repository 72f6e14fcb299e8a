"""Finds the tool calls in a reply as its text arrives."""

from collections.abc import Callable, Sequence

from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.parts import AnswerText, CallStart, ReplyPart
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.reasoning import ReasoningSplitter
from mlxserve.text.stops import partial_match_start
from mlxserve.text.tools import Tool


class CallReader:
    """Feeds an answer's text to a call format, and returns the text and the calls that it finds."""

    def __init__(
        self,
        call_format: CallFormat,
        tools: Sequence[Tool],
        written: CallTextCache,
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
        self._parsing = call_format.read_reply(self.transcript)
        self._written = written
        self._texts: list[str] = []
        self._kept: list[AnswerText | CallStart] = []

    def push(self, text: str, ending: Ending | None = None) -> list[ReplyPart]:
        """Return the parts that are now certain. With an `ending`, nothing is held back."""
        last = ending is not None
        self.transcript.scanner.feed(text, last)
        self.transcript.ending = ending
        next(self._parsing, None)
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


class UnclosedThinking:
    """Finds calls that a model makes without closing its thinking first.

    It stands before the splitter, and holds thinking back from each opener on. If nothing but whole calls
    follows until the model ends its turn, the thinking ended at that opener. Anything else makes it a
    mention, which stays thinking. So does the closing tag of the thinking, even within an argument: a call
    that the model gave up must not swallow the answer.
    """

    def __init__(
        self, splitter: ReasoningSplitter, openers: Sequence[str], new_reader: Callable[[], CallReader]
    ) -> None:
        self._splitter = splitter
        self._openers = openers
        self._new_reader = new_reader
        self._trial: CallReader | None = None
        self._tried: list[str] = []
        self._tried_end = ""  # where a closing tag may have begun
        self._partial_opener = ""

    @property
    def in_call(self) -> bool:
        return self._trial is not None and self._trial.transcript.in_call

    def push(self, text: str, ending: Ending | None) -> tuple[str, str]:
        """Return the (reasoning, answer) text that is now certain."""
        text, self._partial_opener = self._partial_opener + text, ""
        splits = []
        while True:
            if self._trial is None:
                start = self._opener_start(text, is_last=ending is not None)
                splits.append(self._splitter.push(text[:start]))
                text = text[start:]
                if not text or not self._splitter.is_thinking:
                    break
                if not text.startswith(tuple(self._openers)):
                    text, self._partial_opener = "", text
                    break
                self._trial, self._tried, self._tried_end = self._new_reader(), [], ""
            self._tried.append(text)
            closing_tag, latest = self._splitter.closing_tag, self._tried_end + text
            if closing_tag in latest:
                self._trial, text = None, "".join(self._tried)
                break
            self._tried_end = latest[-len(closing_tag) :]
            parts = self._trial.push(text, ending)
            is_mention = any(isinstance(part, AnswerText) for part in parts)
            if not is_mention and ending is None:
                text = ""
                break
            mention_chars = max(self._trial.transcript.leading_calls_chars, 1)
            self._trial, text = None, "".join(self._tried)
            if not is_mention and ending is Ending.TURN:
                text = closing_tag + text
                break
            splits.append(self._splitter.push(text[:mention_chars]))
            text = text[mention_chars:]
        splits.append(self._splitter.push(text, last=ending is not None))
        return "".join(reasoning for reasoning, _ in splits), "".join(answer for _, answer in splits)

    def _opener_start(self, text: str, is_last: bool) -> int:
        starts = [start for opener in self._openers if (start := text.find(opener)) >= 0]
        if not is_last:
            starts += [partial_match_start(text, opener) for opener in self._openers]
        return min(starts, default=len(text))
