"""Puts a grammar together in llguidance's dialect of Lark. Methods return expressions, to use in rules."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mlxserve.text.grammar.schema import ARGUMENT_SPACING, json_rule
from mlxserve.text.vocabulary import Vocabulary

_TAG = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")


class Lark:
    """Collects the rules and terminals of one grammar, and gives each a name."""

    def __init__(
        self, vocabulary: Vocabulary, thinking_tag: str | None = None, has_output: bool = False
    ) -> None:
        """`thinking_tag` is the tag that opens thinking, if the reply may think."""
        self.has_output = has_output
        """The answer is held to a format."""
        self._vocabulary = vocabulary
        # Where the tag is only letters, thinking could otherwise pass for an answer.
        self._not_first = [json.dumps(thinking_tag)] if thinking_tag else []
        self._thinking_tag = thinking_tag
        self._names: dict[tuple[str, str, str], str] = {}
        self._spelled: list[str] = []

    def grammar(self, start: str, user_text: str) -> str:
        """Return the whole grammar. `user_text` holds the client's schemas and patterns that are in it."""
        rules = (f"{name}{options}: {body}" for (_, options, body), name in self._names.items())
        # llguidance forces fixed text as the tokenizer would split it, and then refuses a tag's token in it.
        fixed_text = " ".join([user_text.replace("\\", ""), *self._spelled])
        spells_tag = any(map(self.token, _TAG.findall(fixed_text)))
        options = ['%llguidance {"no_forcing": true}'] if spells_tag else []
        return "\n".join([*options, f"start: {start}", "ANY: /(?s:.*)/", *rules])

    def rule(self, body: str, options: str = "") -> str:
        key = ("rule", options and f"[{options}]", body)
        return self._names.setdefault(key, f"rule_{len(self._names)}")

    def recursive(self, name: str, body: Callable[[str], str]) -> str:
        """Return a rule whose body refers to the rule itself. The `name` must stand for only this body."""
        self._names["rule", "", body(name)] = name
        return name

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", "", body), f"TERMINAL_{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def token(self, tag: str) -> str | None:
        token = self._vocabulary.added.get(tag)
        return None if token is None else f"<[{token}]>"

    def literal(self, text: str) -> str:
        """Match this text, with each tag in it as a token if the model has one for it."""
        pieces = (self.token(piece) or json.dumps(piece) for piece in _TAG.split(text) if piece)
        return f"({' '.join(pieces)})"

    def spelled(self, text: str) -> str:
        """Match this text as letters, so that it can be part of a terminal.

        The engine allows a tag's token wherever its letters are allowed.
        """
        self._spelled.append(text)
        return json.dumps(text)

    def arguments(self, schema: Mapping[str, Any]) -> str:
        return self.rule(json_rule(schema, ARGUMENT_SPACING))

    def text_without(self, markers: Sequence[str], not_first: str | None = None) -> str:
        """Match text in which no marker is spelled out. A reader could not tell that from the token."""
        if self._thinking_tag and self.token(self._thinking_tag):
            markers = [*markers, self._thinking_tag]  # it could begin more thinking, beyond any budget
        # One alternation costs llguidance's lexer far less than a negation for each marker.
        barred = [f"ANY ({' | '.join(map(json.dumps, markers))}) ANY"] if markers else []
        barred += [rf"/\s*/ {first} ANY" for first in (*self._not_first, not_first) if first]
        return self.terminal(" & ".join(["/(?s:.+)/", *(f"~({part})" for part in barred)]))

    def text_through(self, marker: str, markers: Sequence[str]) -> str:
        """Match any text up to the first of `markers`, and then `marker`."""
        text = self.text_without(markers)
        if any(self.token(piece) for piece in _TAG.split(marker)):
            return f"{text}? {self.literal(marker)}"
        return self.rule(f"{text}? {json.dumps(marker)}", "lazy")

    def limited(self, terminal: str, tokens: int | None) -> str:
        return terminal if tokens is None else self.rule(terminal, f"max_tokens={tokens}")

    def anything(self) -> str:
        """Match any text, and every added token but the one that opens thinking."""
        text = self.text_without(())
        tokens = ",".join(
            str(token)
            for tag, token in self._vocabulary.added.items()
            if tag != self._thinking_tag and tag.strip()
        )
        return f"{text}? (<[{tokens}]> {text}?)*" if tokens else f"{text}?"
