"""The request fields that hold a reply to a format, which every API takes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from mlxserve.server.body import Fields, without_lone_surrogates
from mlxserve.server.errors import ApiError
from mlxserve.text.grammar import ChoiceOutput, GrammarOutput, JsonOutput, OutputFormat, RegexOutput

_ANY_OBJECT = JsonOutput({"type": "object"})


def _parsed(value: Any) -> Any:
    """vLLM takes a schema as an object or as JSON text."""
    if not isinstance(value, str):
        return value
    return from_json(without_lone_surrogates(value.encode()), allow_inf_nan=False)


_Schema = Annotated[dict[str, Any], BeforeValidator(_parsed)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class SchemaFields(Fields):
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(SchemaFields):
    """A chat has the schema in `json_schema`. The other APIs, and llama.cpp, have it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFields | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.json_schema and self.definition not in (None, self.json_schema.definition):
            raise ValueError("Give the schema in only one of schema and json_schema.schema")
        has_schema = self.schema_fields.definition is not None
        if not has_schema and (self.type == "json_schema" or self.json_schema):
            raise ValueError('A JSON schema is missing. Put it in "schema", or in "json_schema.schema"')
        if has_schema and self.type == "text":
            raise ValueError('A schema needs the type "json_schema"')
        return self

    @property
    def schema_fields(self) -> SchemaFields:
        return self.json_schema or self

    def output(self) -> JsonOutput | None:
        fields = self.schema_fields
        if (schema := fields.definition) is None or (not schema and self.type == "json_object"):
            return _ANY_OBJECT if self.type == "json_object" else None
        # The description is meant for the model, which is shown the schema.
        described = {"description": fields.description} if fields.description else {}
        return JsonOutput(described | schema, fields.strict or self.strict)


class StructuredOutputs(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class FormatOptions(Fields):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def output(self) -> OutputFormat | None:
        """Return the one format that the fields ask for, however many of them name it."""
        nested = self.structured_outputs
        given = [
            self.response_format.output(),
            _ANY_OBJECT if nested.json_object else None,
            *(JsonOutput(schema) for schema in (self.guided_json, nested.json_schema) if schema is not None),
            *(RegexOutput(regex) for regex in (self.guided_regex, nested.regex) if regex is not None),
            *(ChoiceOutput(tuple(choices)) for choices in (self.guided_choice, nested.choice) if choices),
            *(GrammarOutput(text) for text in (self.guided_grammar, nested.grammar) if text is not None),
        ]
        # A schema says more than the wish for JSON that clients send beside it.
        formats = sorted(filter(None, given), key=lambda output: output == _ANY_OBJECT)
        if not all(_satisfies(formats[0], other) for other in formats[1:]):
            message = "The request asks for several output formats. Give only one format."
            raise ApiError(message, param="structured_outputs")
        return formats[0] if formats else None


def _satisfies(output: OutputFormat, other: OutputFormat) -> bool:
    if isinstance(output, JsonOutput) and isinstance(other, JsonOutput):
        return other == _ANY_OBJECT or output.schema == other.schema
    return output == other
