"""Puts each tool result where its id says that it belongs.

Most templates leave the ids out, so the model can only take the first result for that of the first call.
"""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from mlxserve.text.calls.format import as_json
from mlxserve.text.prompt import template_polyfills
from mlxserve.text.prompt.template_polyfills import Message

_QUOTED_CHARS = 200
_UNKNOWN_CALL = "[This is the result of a call that the conversation no longer holds.]"


def with_results_in_order(messages: Sequence[Message], shows_lone_results: bool) -> list[Message]:
    """Return the messages with each call's result right behind it, in the order of the calls.

    A result never moves past an answer of the model's. One that came later than that names its call instead.
    """
    result: list[Message] = []
    earlier: dict[str, Callable[[], str]] = {}  # makes the label of each earlier call, by its id
    for answers, others in _rounds(messages):
        calls = [call for answer in answers for call in answer.get("tool_calls", ())]
        if not any(message["role"] == "tool" for message in others):
            result += [*answers, *others]
        elif calls:
            result += _paired(answers, calls, others, earlier)
        else:
            result += answers
            for message in others:
                if message["role"] == "tool":
                    message = _labelled(message, earlier, "")
                    message = message if shows_lone_results else template_polyfills.result_as_text(message)
                result.append(message)
        earlier |= {call["id"]: _lazy_label(call) for call in calls if call["id"]}
    return result


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Yield each row of the assistant's messages, with all that follows it up to the next."""
    answers: list[Message] = []
    for is_answer, group in itertools.groupby(messages, key=lambda message: message["role"] == "assistant"):
        if is_answer:
            answers = [*group]
        else:
            yield answers, [*group]
            answers = []
    yield answers, []


def _paired(
    answers: Sequence[Message],
    calls: Sequence[Message],
    others: Sequence[Message],
    earlier: Mapping[str, Callable[[], str]],
) -> list[Message]:
    places = _places(calls, {i: m for i, m in enumerate(others) if m["role"] == "tool"}, earlier)
    results: dict[int, Message] = {}
    rest: list[Message] = []
    for position, message in enumerate(others):
        if message["role"] != "tool":
            rest.append(message)
        elif (place := places.get(position)) is None:
            rest.append(template_polyfills.result_as_text(_labelled(message, earlier, _UNKNOWN_CALL)))
        else:
            results[place] = (
                template_polyfills.appended(results[place], message["content"])
                if place in results
                else message
            )
    # A gap is filled if any result follows it, which would otherwise move up into it.
    has_strays = len(places) < sum(message["role"] == "tool" for message in others)
    count = len(calls) if has_strays else max(results, default=-1) + 1
    calls = _with_distinct_ids(calls)
    in_order = [
        {**results.get(place, template_polyfills.NO_RESULT), "tool_call_id": call["id"]}
        for place, call in enumerate(calls[:count])
    ]
    first_caller = next(position for position, answer in enumerate(answers) if answer.get("tool_calls"))
    caller = {**template_polyfills.joined_answers(answers[first_caller:]), "tool_calls": calls}
    return [*answers[:first_caller], caller, *in_order, *rest]


def _places(
    calls: Sequence[Message], results: Mapping[int, Message], earlier: Mapping[str, Callable[[], str]]
) -> dict[int, int]:
    """Map the position of each result that has a call here to the position of that call."""
    by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        by_id[call["id"]].append(place)
    places: dict[int, int] = {}
    for position, result in results.items():
        # Calls that share an id take their results in turn, and the last takes all further ones.
        if (call_id := result.get("tool_call_id")) and (own := by_id.get(call_id)):
            places[position] = own.popleft() if len(own) > 1 else own[0]
    loose = {p: r for p, r in results.items() if p not in places and r.get("tool_call_id") not in earlier}
    # Ids say nothing if the calls have none, or if a client makes up its own for all of the results.
    if "" not in by_id and (places or len(loose) != len(calls)):
        loose = {position: result for position, result in loose.items() if not result.get("tool_call_id")}
    free = dict.fromkeys(sorted({*range(len(calls))} - {*places.values()}))
    by_name: defaultdict[str, deque[int]] = defaultdict(deque)
    for place in free:
        by_name[calls[place]["function"]["name"]].append(place)
    for position, result in loose.items():
        if own := by_name.get(result.get("name") or result.get("tool_call_id", "")):
            places[position] = own.popleft()
            del free[places[position]]
    return places | dict(zip([position for position in loose if position not in places], free, strict=False))


def _with_distinct_ids(calls: Sequence[Message]) -> list[Message]:
    """Give each call its own id, or a template would give every result to the last that shares one."""
    result, seen = [], set()
    for position, call in enumerate(calls):
        if call["id"] in seen:
            digest = hashlib.sha256(f"{call['id']}/{position}".encode()).hexdigest()
            call = {**call, "id": digest[: template_polyfills.STRICT_ID_CHARS]}
        seen.add(call["id"])
        result.append(call)
    return result


def _lazy_label(call: Message) -> Callable[[], str]:
    """Return a function that makes the line naming a call, which is seldom needed.

    The line is short, since any number of results may repeat it.
    """
    made = ""

    def label() -> str:
        nonlocal made
        if not made:
            texts = (call["function"]["name"], as_json(call["function"]["arguments"]))
            name, arguments = (text if len(text) <= _QUOTED_CHARS else "…" for text in texts)
            made = f"[This is the result of the earlier call {name}({arguments}).]"
        return made

    return label


def _labelled(result: Message, earlier: Mapping[str, Callable[[], str]], otherwise: str) -> Message:
    label = earlier.get(result.get("tool_call_id", ""))
    return template_polyfills.prepended(result, label() if label else otherwise)
