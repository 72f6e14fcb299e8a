"""Finds where a value ends in an XML call.

Nothing in such a value is escaped, so a file may hold the very tag that closes it, or a whole example of a
call. Only what comes before and after a closing tag tells whether it is the value's own.
"""

import re
from dataclasses import dataclass

from mlxserve.text.calls.json_text import JsonText
from mlxserve.text.calls.scanner import Emit, MalformedError, Parsing, Scanner
from mlxserve.text.calls.transcript import Ending, Transcript


@dataclass(frozen=True)
class ValueTags:
    """The markup around one argument."""

    start: str
    """What an argument begins with."""
    opening: re.Pattern[str]
    """All that comes before its value. The first group is its key."""
    closing: str
    call_ends: tuple[str, ...]
    """The tags that follow the last argument, in order."""
    padding: str = ""
    """What stands between a value and its closing tag, and belongs to neither."""


def keyed_tags(prefix: str = "") -> ValueTags:
    """Return GLM's tags, in which the key and the value each have a pair. LongCat gives them a prefix."""
    key, value = f"{prefix}arg_key>", f"{prefix}arg_value>"
    opening = re.compile(rf"<{key}([^<>]*)</{key}(?:\\n|\s)*<{value}")
    return ValueTags(f"<{key}", opening, f"</{value}", (f"</{prefix}tool_call>",))


def read_opening(scanner: Scanner, tags: ValueTags) -> Parsing[re.Match[str]]:
    """Take all that comes before a value."""
    head: list[str] = []
    while not (opening := tags.opening.fullmatch(text := "".join(head))):
        # No format has more than three tags before a value.
        if text.count(">") >= 3 or not (yield from scanner.until((">",), head.append)):
            raise MalformedError
        head.append(scanner.take(1))
    return opening


def turn_ends(reply: Transcript, tags: ValueTags) -> Parsing[bool]:
    """Return whether only a call's last tags follow, so that one which the model forgot does no harm."""
    scanner = reply.scanner
    with scanner.looking_ahead():
        for tag in tags.call_ends:
            yield from scanner.accept_after_space(tag)
        yield from scanner.space()
        return not (yield from scanner.peek()) and reply.ending is Ending.TURN


def read_json_value(scanner: Scanner, tags: ValueTags, emit: Emit) -> Parsing[bool]:
    """Read a value and its closing tag, if the value is JSON. No tag counts within its strings."""
    start = scanner.position_chars
    with scanner.looking_ahead():
        try:
            yield from JsonText(scanner, len).value()
        except MalformedError:
            return False
        chars = scanner.position_chars - start
        if not (yield from scanner.accept(tags.padding + tags.closing)):
            return False
        if not (yield from scanner.sees_any((tags.start, tags.call_ends[0]))):
            return False
    emit(scanner.take(chars))
    scanner.take(len(tags.padding + tags.closing))
    return True


def read_value(reply: Transcript, tags: ValueTags, emit: Emit, gap: str | None = None) -> Parsing[None]:
    """Emit a value's text, and take its closing tag. With a `gap`, only that may come before the next tag."""
    scanner = reply.scanner
    unclosed_end = tags.padding + tags.call_ends[0]
    recent: list[str] = []  # the text since the last closing tag
    inner_closings = 0  # how many of the next closing tags are known to be text

    def add(text: str) -> None:
        recent.append(text)
        emit(text)

    while end := (yield from scanner.until((tags.padding + tags.closing, tags.closing, unclosed_end), add)):
        if end == unclosed_end:
            if (yield from turn_ends(reply, tags)):
                _check_closed(reply, tags, "".join(recent))
                return
            add(scanner.take(len(end)))
            continue
        scanner.take(len(end))
        text = "".join(recent) + end
        if not inner_closings and (yield from _tag_follows(reply, tags, gap)):
            inner_closings = yield from _closings_to_end(
                reply, tags, gap, is_inner=bool(tags.opening.search(text))
            )
            if not inner_closings:
                _check_closed(reply, tags, text)
                return
        inner_closings = max(inner_closings - 1, 0)
        emit(end)
        recent.clear()
    raise MalformedError


def _check_closed(reply: Transcript, tags: ValueTags, text: str) -> None:
    """Raise MalformedError if a value has lost its closing tag, and has swallowed a real argument.

    The argument is real if the tool has it, or if another call opens in the value too.
    """
    if (inner_keys := tags.opening.findall(text)) and (
        reply.ending is not Ending.TURN
        or reply.is_parameter(inner_keys[-1])
        or any(opener in text for opener in reply.openers)
    ):
        raise MalformedError


def _tag_follows(reply: Transcript, tags: ValueTags, gap: str | None) -> Parsing[bool]:
    scanner = reply.scanner
    with scanner.looking_ahead():
        space = yield from scanner.space()
        for tag in (tags.start, tags.call_ends[0]):
            if (gap in (None, space) and (yield from scanner.sees(tag))) or scanner.ends_within(tag):
                return True
        return (yield from turn_ends(reply, tags))


def _closings_to_end(reply: Transcript, tags: ValueTags, gap: str | None, is_inner: bool) -> Parsing[int]:
    """Look for a closing tag that no later argument accounts for, which shows that the value goes on.

    Return its place among the closing tags that are to come, or 0 if there is none. Unless an argument has
    opened inside the value, the search ends at the next argument.
    """
    scanner = reply.scanner
    markers = (tags.closing,) if is_inner else (tags.closing, tags.start)
    seems_whole = not is_inner and (yield from _call_ends(reply, tags))
    closings = 0
    with scanner.looking_ahead():
        pieces: list[str] = []
        while (yield from scanner.until(markers, pieces.append)) == tags.closing:
            scanner.take(len(tags.closing))
            closings += 1
            if not tags.opening.search("".join(pieces)) and (yield from _tag_follows(reply, tags, gap)):
                if seems_whole and (yield from turn_ends(reply, tags)):
                    return closings if (yield from _ends_call_again(reply, tags)) else 0
                return closings
            pieces.clear()
    return 0


def _call_ends(reply: Transcript, tags: ValueTags) -> Parsing[bool]:
    """Return whether all of a call's last tags come next."""
    with reply.scanner.looking_ahead():
        for tag in tags.call_ends:
            if not (yield from reply.scanner.accept_after_space(tag)):
                return False
    return True


def _ends_call_again(reply: Transcript, tags: ValueTags) -> Parsing[bool]:
    """Return whether a closing tag that ends the turn is the value's own, though the call seemed whole.

    It is if all of the call's last tags follow, and it is prose if none does. With some, it could be either.
    """
    if (yield from _call_ends(reply, tags)):
        return True
    if (yield from reply.scanner.sees_any(tags.call_ends)):
        raise MalformedError
    return False
