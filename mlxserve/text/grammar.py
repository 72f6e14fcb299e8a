"""llguidance grammars that leave a model's thinking free and hold its answer to a JSON schema."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from mlxserve.core.errors import UserError
from mlxserve.text.reasoning import CLOSE_TAG, OPEN_TAG, Thinking
from mlxserve.text.vocabulary import Vocabulary

# Enough to indent. Given no bound, a small model writes whitespace until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_ERROR_PREFIX = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_QUOTED_GRAMMAR = re.compile(r"\n +\d+ \| .*", re.DOTALL)
_QUOTED_ERROR_CHARS = 500


def json_grammar(schema: Mapping[str, Any], thinking: Thinking, vocabulary: Vocabulary) -> str:
    """Compiling a large schema takes a while, but releases the GIL: call this in a thread."""
    answer = json.dumps({**schema, "x-guidance": _JSON_OPTIONS})
    grammar = "\n".join([*_start_rules(thinking, vocabulary), f"answer: %json {answer}"])
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        reason = _QUOTED_GRAMMAR.sub("", _ERROR_PREFIX.sub("", messages[0]))[:_QUOTED_ERROR_CHARS]
        raise UserError(f"The JSON schema cannot be enforced: {reason}. Change or remove that part.")
    return grammar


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
