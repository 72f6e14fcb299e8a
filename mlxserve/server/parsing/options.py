"""Declares the request fields that the APIs share, under our names. known_fields.py has their others."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields, without_lone_surrogates
from mlxserve.server.parsing.known_fields import GENERATION_FIELDS, FieldTable
from mlxserve.text.grammar.reply_grammar import (
    ChoiceOutput,
    GrammarOutput,
    JsonOutput,
    OutputFormat,
    RegexOutput,
)
from mlxserve.text.reasoning import Effort, Reasoning

_ANY_OBJECT = JsonOutput({"type": "object"})

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_BIASES = 1 << 16
MAX_SEQUENCES = 256
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
RANDOM_SEED = -1
UNLIMITED_TOKENS = 1 << 30
"""What a limit of -1 is read as. Unlike an absent limit, it does not take the server's default."""
_LOWEST_BIAS = -100


def _parsed(value: Any) -> Any:
    """Parse a schema that was sent as JSON text, as vLLM allows."""
    if not isinstance(value, str):
        return value
    return from_json(without_lone_surrogates(value.encode()), allow_inf_nan=False)


_SchemaField = Annotated[dict[str, Any], BeforeValidator(_parsed)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class SchemaFields(RequestFields):
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(SchemaFields):
    """A request for JSON. Chat has the schema in `json_schema`, and the other APIs beside `type`."""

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


class StructuredOutputs(RequestFields):
    """vLLM's `structured_outputs`."""

    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: _SchemaField | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class FormatOptions(RequestFields):
    """All the fields with which a request can hold its reply to a format."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: _SchemaField | None = None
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
        # A schema says more than the request for any JSON that clients send beside it.
        formats = sorted(filter(None, given), key=lambda output: output == _ANY_OBJECT)
        if not all(_satisfies(formats[0], other) for other in formats[1:]):
            message = "The request asks for several output formats. Give only one format."
            raise ApiError(message, param="structured_outputs")
        return formats[0] if formats else None


def _satisfies(output: OutputFormat, other: OutputFormat) -> bool:
    if isinstance(output, JsonOutput) and isinstance(other, JsonOutput):
        return other == _ANY_OBJECT or output.schema == other.schema
    return output == other


def _whole_number(value: Any) -> Any:
    """Read 40.0 as 40. JSON has one kind of number, and some clients write integers so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stop_list(value: Any) -> Any:
    """Return the stop strings as a list, without the empty one that a form sends for none."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _token_limit(value: Any) -> Any:
    return UNLIMITED_TOKENS if value == -1 else _whole_number(value)


def _biases(value: Any) -> Any:
    """Return `logit_bias` as an object. llama.cpp also takes a list of pairs, and false to ban a token."""
    # Pydantic would count them only after it had checked them all.
    if isinstance(value, dict | list) and len(value) > MAX_BIASES:
        raise ValueError(f"It should have at most {MAX_BIASES} entries")
    if isinstance(value, list):
        if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in value):
            raise ValueError("Input should be an object, or a list of pairs of a token id and a bias")
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: _LOWEST_BIAS if bias is False else bias for token, bias in value.items()}


Integer = Annotated[int, BeforeValidator(_whole_number)]
TokenLimit = Annotated[int, BeforeValidator(_token_limit)]
CacheSalt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
Priority = Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 63)]
"""Among the requests of one API key, the lowest goes first."""
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stops = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]], Field(max_length=MAX_STOPS)]


class StreamOptions(RequestFields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingOptions(RequestFields):
    """How tokens are chosen, and where a reply stops and how it is sent, in any API."""

    known: ClassVar[FieldTable] = GENERATION_FIELDS

    n: Integer = Field(1, ge=1, le=MAX_SEQUENCES)
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    stop: Annotated[_Stops, BeforeValidator(_stop_list)] = Field([])
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Integer = Field(0, ge=0)

    # None leaves the choice to the model's defaults.
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: Integer | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: Integer | None = Field(None, ge=-1, le=UNLIMITED_TOKENS)
    """How many of the latest tokens the repetition penalty counts. -1 is all of them."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=_LOWEST_BIAS, le=100)]], BeforeValidator(_biases)
    ] = Field({})
    seed: Integer | None = None


class ThinkingOptions(RequestFields):
    """What a conversation asks of its template and of the model's thinking, in any API."""

    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Integer | None = Field(None, ge=-1)
    """-1 is no budget."""
    chat_template_kwargs: dict[str, Any] = Field({})

    @property
    def budget_tokens(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    def requested_reasoning(self) -> Reasoning:
        """Return what the fields ask for, and refuse them if one turns thinking on and another off."""
        enabled, effort = self.enable_thinking, self.reasoning_effort
        for other, wanted in (
            ("chat_template_kwargs.enable_thinking", self.chat_template_kwargs.get("enable_thinking")),
            ("chat_template_kwargs.thinking", self.chat_template_kwargs.get("thinking")),
            (f"the effort {effort!r}", effort and effort != "none"),
        ):
            if enabled is not None and wanted is (not enabled):
                message = (
                    f"The request turns thinking {'on' if enabled else 'off'}, but {other} disagrees. "
                    "Send one of them."
                )
                raise ApiError(message, param="enable_thinking")
        return Reasoning(enabled, effort, self.budget_tokens)


class GenerationOptions(SamplingOptions, FormatOptions):
    """The fields of OpenAI's two completion APIs."""

    stream_options: StreamOptions = StreamOptions()


class SingleChoiceOptions(SamplingOptions, FormatOptions):
    """The fields of the APIs that have one reply to a request."""

    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"n": (1,)}


class SingleReplyOptions(SingleChoiceOptions, ThinkingOptions):
    """Those fields, for a reply in a conversation."""
