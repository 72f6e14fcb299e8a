"""llguidance grammars that leave a model's thinking free and hold its answer to a JSON schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from mlxserve.core.errors import UserError
from mlxserve.text.reasoning import CLOSE_TAG, OPEN_TAG, Thinking
from mlxserve.text.vocabulary import Vocabulary

# Enough to indent. Given no bound, a small model writes whitespace until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_ERROR_PREFIX = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_QUOTED_GRAMMAR = re.compile(r"\n +\d+ \| .*", re.DOTALL)
_QUOTED_ERROR_CHARS = 500
# llguidance follows references by recursion. Near 2,000 levels it overflows an 8 MiB stack, which ends
# the whole process.
_MAX_REFERENCE_LEVELS = 1000


@dataclass(frozen=True)
class JsonOutput:
    schema: Mapping[str, Any]


OutputFormat = JsonOutput


def json_grammar(schema: Mapping[str, Any], thinking: Thinking, vocabulary: Vocabulary) -> str:
    """Compiling a large schema takes a while, but releases the GIL: call this in a thread."""
    if _reference_levels(schema) > _MAX_REFERENCE_LEVELS:
        raise UserError("The JSON schema refers to too many definitions through $ref. Use fewer.")
    answer = json.dumps({**schema, "x-guidance": _JSON_OPTIONS})
    answer_rule = f"answer: %json {answer}"
    grammar = "\n".join([*_start_rules(thinking, vocabulary), answer_rule])
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        reason = _QUOTED_GRAMMAR.sub("", _ERROR_PREFIX.sub("", messages[0]))[:_QUOTED_ERROR_CHARS]
        raise UserError(f"The JSON schema cannot be enforced: {reason}. Change or remove that part.")
    if not _can_begin(answer_rule):
        raise UserError(
            "The JSON schema cannot be enforced: no value can begin under it, as when a $ref leads only to "
            "itself. Give each such reference a type or an alternative."
        )
    return grammar


def _can_begin(answer_rule: str) -> bool:
    """Validation passes a rule that only names itself. It shows when the first mask is computed."""
    matcher = LLMatcher(LLTokenizer("byte"), f"start: answer\n{answer_rule}", log_level=0)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtensionBias")


def _reference_levels(schema: Mapping[str, Any]) -> int:
    """A bound on the nesting once references are followed: a chain enters each target at most once."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(node: Any, depth: int, scope: int) -> None:
        if isinstance(node, Mapping):
            # Under another id, the same reference names another target.
            if isinstance(node.get("$id", node.get("id")), str):
                scope = id(node)
            if isinstance(target := node.get("$ref"), str):
                deepest[scope, target] = max(depth, deepest.get((scope, target), 0))
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            visit(child, depth + 1, scope)

    visit(schema, 0, 0)
    return sum(deepest.values())


def _start_rules(thinking: Thinking, vocabulary: Vocabulary) -> list[str]:
    if thinking is Thinking.OFF:
        return ["start: answer"]
    opening, closing = vocabulary.added.get(OPEN_TAG), vocabulary.added.get(CLOSE_TAG)
    if opening is None or closing is None:
        block = [f'opening: "{OPEN_TAG}"', f'thought[lazy]: ANY "{CLOSE_TAG}"']
        rest_of_block = "thought"
    else:
        # A closing tag spelled in pieces would end the thinking for the reader, but not for the grammar.
        block = [
            f"opening: <[{opening}]>",
            f"thought: UNCLOSED <[{closing}]>",
            f'UNCLOSED: ANY & ~(ANY "{CLOSE_TAG}" ANY)',
        ]
        # A model that is only assumed to be thinking may still write the opening tag itself.
        rest_of_block = "opening? thought"
    before = "(opening thought GAP?)?" if thinking is Thinking.OPTIONAL else f"{rest_of_block} GAP?"
    return [f"start: {before} answer", *block, "ANY: /(?s:.*)/", r"GAP: /\n{1,2}/"]
