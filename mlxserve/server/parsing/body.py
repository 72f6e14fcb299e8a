"""Reads a request's JSON body into checked fields."""

import codecs
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import from_json

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.known_fields import FieldTable, Refused
from mlxserve.server.parsing.respelling import refuse_unless_neutral, respell
from mlxserve.text import cancellation

MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18
MAX_NESTING = 200
"""The parser's own limit."""
# The fast parser holds Python's lock until it is done, so it gets no more values than take it about 20 ms.
_MOST_VALUES_AT_ONCE = 1 << 16
# The memory that preparing takes at worst. One emoji makes Python store a whole text in four bytes a
# character, and it is copied as it is joined. An object may become a pydantic model.
_BYTES_PER_BYTE = 16
_BYTES_PER_VALUE = 128
_BYTES_PER_KEY = 192
_BYTES_PER_CONTAINER = 1024
# An object may be a message, which takes as long to prepare as at least this much text.
_CONTAINER_SIZE_BYTES = 64
_QUOTED_TYPE_CHARS = 40
# The closing quote is optional, or a string that lacks one would be searched again from each of its escapes.
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_LANDMARK = re.compile(
    rb'"model"\s*:\s*(?P<name>%b)|%b|(?P<open>[\[{])|(?P<close>[\]}])' % (_STRING, _STRING)
)
# Escaped backslashes and whole pairs are matched only so that the search steps over them.
_SURROGATE_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


@dataclass(frozen=True)
class JsonSize:
    """The measures of JSON text by which it is known, before it is parsed, what preparing it may cost.

    Commas and brackets in strings count too, since a call's arguments and a schema may be JSON text.
    """

    text_bytes: int = 0
    values: int = 0
    containers: int = 0
    colons: int = 0

    def plus(self, text: bytes) -> "JsonSize":
        return JsonSize(
            self.text_bytes + len(text),
            self.values + text.count(b","),
            self.containers + text.count(b"{") + text.count(b"["),
            self.colons + text.count(b":"),
        )

    def check(self) -> None:
        if self.values > MAX_VALUES or self.containers > MAX_CONTAINERS:
            message = (
                f"The request body holds over {MAX_VALUES:,} values, or over {MAX_CONTAINERS:,} objects and "
                "lists, going by its commas and brackets. Send less at once."
            )
            raise ApiError(message, code="request_too_large", status=413)

    @property
    def work_bytes(self) -> int:
        """The length of a plain text that takes as long to prepare."""
        return self.text_bytes + _CONTAINER_SIZE_BYTES * self.containers

    @property
    def memory_bytes(self) -> int:
        """The most memory that it takes to parse and check. Rendering and tokenising reserve their own."""
        return (
            _BYTES_PER_BYTE * self.text_bytes
            + _BYTES_PER_VALUE * self.values
            + _BYTES_PER_KEY * min(self.colons, self.values + self.containers)
            + _BYTES_PER_CONTAINER * self.containers
        )


class RequestFields(BaseModel):
    """A JSON object of a request. Null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    known: ClassVar[FieldTable] = {}
    """For a whole request: what becomes of the fields that the class does not declare."""
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that this one object refuses, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        cancellation.check()
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        data = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unimplemented.items():
            if name in data:
                refuse_unless_neutral(name, data[name], Refused(neutral))
        return data


_FieldsT = TypeVar("_FieldsT", bound=RequestFields)


def by_type(
    kinds: Mapping[str, type[RequestFields]],
    *,
    default: str | None = None,
    otherwise: type[RequestFields] | None = None,
) -> PlainValidator:
    """Return a validator that reads an object as the class that its `type` names.

    A union would do the same, but its errors would list every class.
    """

    def read(data: Any) -> RequestFields:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        if not isinstance(kind := data.get("type") or default, str):
            raise ValueError('Input should have a string in "type"')
        if fields := kinds.get(kind, otherwise):
            return fields.model_validate(data)
        raise ValueError(
            f"This server takes {', '.join(kinds)} here. Remove the {kind[:_QUOTED_TYPE_CHARS]!r} entry"
        )

    return PlainValidator(read)


def parse_body(body: bytes, fields: type[_FieldsT]) -> _FieldsT:
    return read_fields(parse_json(body), fields)


def parse_json(body: bytes) -> Any:
    size = JsonSize().plus(body)
    size.check()
    text = without_lone_surrogates(body.removeprefix(codecs.BOM_UTF8))
    try:
        if size.values + size.containers > _MOST_VALUES_AT_ONCE:
            return _GradualDecoder().decode(text.decode())
        # Unlike the standard parser, this one limits nesting.
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        hint = f" It may nest {MAX_NESTING} levels deep." if "recursion" in str(error) else ""
        raise ApiError(f"The request body is not valid JSON in UTF-8: {error}.{hint}") from None


class _GradualDecoder(json.JSONDecoder):
    """The standard parser in its Python form, which lets other threads run and can be cancelled."""

    def __init__(self) -> None:
        super().__init__(parse_constant=self._refuse)
        self._depth = 0
        self.parse_object: Callable[..., Any] = self._limited(self.parse_object)
        self.parse_array: Callable[..., Any] = self._limited(self.parse_array)
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _limited(self, parse: Callable[..., Any]) -> Callable[..., Any]:
        def parse_nested(*arguments: Any) -> Any:
            cancellation.check()
            if self._depth > MAX_NESTING:
                raise ValueError("recursion limit exceeded")
            self._depth += 1
            result = parse(*arguments)
            self._depth -= 1
            return result

        return parse_nested

    @staticmethod
    def _refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a value")


def model_named_in(body: bytes) -> str | None:
    """Return a body's `model`, if a search that builds no objects finds it."""
    depth = 0
    for match in _LANDMARK.finditer(body):
        if match.lastgroup == "name" and depth == 1:
            name: str = parse_json(match["name"])
            return name
        if match.lastgroup == "open":
            cancellation.check()
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
    return None


def without_lone_surrogates(json_text: bytes) -> bytearray:
    """Return JSON text in which each escape for half of a surrogate pair stands for U+FFFD.

    JavaScript's `slice` leaves such a half when it cuts an emoji, and the client then sends it with
    every later turn. No tokenizer can take it.
    """
    replaced = bytearray(json_text)
    for match in _SURROGATE_ESCAPE.finditer(json_text):
        if match["lone"]:
            replaced[match.start() : match.end()] = rb"\ufffd"
    return replaced


def read_fields(data: Any, fields: type[_FieldsT]) -> _FieldsT:
    sent_as: Mapping[str, str] = {}
    if fields.known and isinstance(data, dict):
        respelled = respell(data, fields.known, fields.model_fields)
        data, sent_as = respelled.values, respelled.sent_as
    try:
        return fields.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        location = [*(sent_as.get(str(name), name) for name in first["loc"][:1]), *first["loc"][1:]]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
        param = path.removeprefix(".") or None
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(f"Invalid {param or 'request body'}: {reason}.", param=param) from None
