"""Reads a request's JSON body into checked fields."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import from_json

from mlxserve.server.errors import ApiError
from mlxserve.server.known_fields import FieldTable, Refused
from mlxserve.server.respelling import refuse_unless_neutral, respell

# Parsing holds Python's lock, and takes some 70 bytes for each "[]".
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18
MAX_NESTING = 200
"""The parser's own limit."""
_QUOTED_TYPE_CHARS = 40
# Escaped backslashes and whole pairs are matched only so that the search steps over them.
_SURROGATE_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


class Fields(BaseModel):
    """A JSON object of a request. Null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    known: ClassVar[FieldTable] = {}
    """For a whole request: what becomes of the fields that the class does not declare."""
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that this one object refuses, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        data = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unimplemented.items():
            if name in data:
                refuse_unless_neutral(name, data[name], Refused(neutral))
        return data


_FieldsT = TypeVar("_FieldsT", bound=Fields)


def by_type(
    kinds: Mapping[str, type[Fields]], *, default: str | None = None, otherwise: type[Fields] | None = None
) -> PlainValidator:
    """Reads an object as the class that its `type` names. A union's errors would list every class."""

    def read(data: Any) -> Fields:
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
    # Those in strings count too, since a call's arguments and a schema may be JSON text.
    if body.count(b",") > MAX_VALUES or body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        message = (
            f"The request body holds over {MAX_VALUES:,} values, or over {MAX_CONTAINERS:,} objects and "
            "lists, going by its commas and brackets. Send less at once."
        )
        raise ApiError(message, code="request_too_large", status=413)
    try:
        # Unlike the standard parser, this one limits nesting.
        return from_json(without_lone_surrogates(body.removeprefix(codecs.BOM_UTF8)), allow_inf_nan=False)
    except ValueError as error:
        hint = f" It may nest {MAX_NESTING} levels deep." if "recursion" in str(error) else ""
        raise ApiError(f"The request body is not valid JSON in UTF-8: {error}.{hint}") from None


def without_lone_surrogates(json_text: bytes) -> bytearray:
    """Return JSON text in which each escape for half of a surrogate pair stands for U+FFFD.

    JavaScript's `slice` leaves such a half when it cuts an emoji, and the client then sends it with
    every later turn. No tokenizer can take it.
    """
    mended = bytearray(json_text)
    for match in _SURROGATE_ESCAPE.finditer(json_text):
        if match["lone"]:
            mended[match.start() : match.end()] = rb"\ufffd"
    return mended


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
