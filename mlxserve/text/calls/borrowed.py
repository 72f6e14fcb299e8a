"""The formats that mlx-lm's parsers read. They take a whole call, so these calls do not stream."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.text.calls.format import Call, CallFormat
from mlxserve.text.calls.json_calls import call_object, object_rule, read_call_objects
from mlxserve.text.calls.json_text import sendable
from mlxserve.text.calls.scanner import MalformedError, Reading
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.lark import Lark
from mlxserve.text.tools import Tool

_PACKAGE = "_mlx_lm_tool_parsers"


@functools.cache
def _load(name: str) -> ModuleType:
    """The parsers are plain Python, but mlx_lm itself imports MLX. So they get a package of their own."""
    found = importlib.util.find_spec("mlx_lm")
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    folders = found and found.submodule_search_locations
    spec.submodule_search_locations = [str(Path(folder, "tool_parsers")) for folder in folders or ()]
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    except ImportError as error:
        raise UserError(
            f"mlx-lm's tool parser {name!r} cannot be loaded ({error}). "
            "Install mlxserve again, or pass --tool-call-parser hermes."
        ) from None


class Borrowed(CallFormat):
    """There is no grammar of these syntaxes. Under one, the model writes JSON between its own tags."""

    def __init__(self, name: str) -> None:
        module = _load(name)
        self._parse = module.parse_tool_call
        self._closer: str = module.tool_call_end
        self.openers = (module.tool_call_start,)
        self.tags = (self._closer,)

    def read_calls(self, opener: str, reply: Transcript) -> Reading[None]:
        scanner = reply.scanner
        if (yield from scanner.sees('{"name"')) or (yield from scanner.sees('[{"name"')):
            yield from read_call_objects(reply)
            yield from scanner.accept_after_space(self._closer)
            return
        pieces: list[str] = []
        if not (yield from scanner.until([self._closer], pieces.append)) and reply.ending is not Ending.TURN:
            raise MalformedError
        scanner.take(len(self._closer))
        for name, arguments in self._calls("".join(pieces), reply):
            reply.name(name)
            reply.arguments(arguments)
            reply.finish_call()

    def _calls(self, text: str, reply: Transcript) -> list[Call]:
        try:
            found: Any = self._parse(text, [tool.for_template() for tool in reply.tools.values()])
            calls = [
                (call["name"], sendable({**call["arguments"]}))
                for call in (found if isinstance(found, list) else [found])
            ]
            # Some of them make up a name rather than fail.
            if calls and all(name in reply.tools for name, _ in calls):
                return calls
        except Exception as error:  # they raise whatever they run into
            raise MalformedError from error
        raise MalformedError

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(call_object, calls))}]{self._closer}"

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(f"{object_rule(lark, tools)} {lark.literal(self._closer)}")
        return f"{call} ({lark.literal(opener)} {call})*" if parallel else call
