"""The request fields that chat and text completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from mlxserve.server.body import Fields
from mlxserve.server.errors import ApiError
from mlxserve.text.grammar import ChoiceOutput, JsonOutput, OutputFormat, RegexOutput

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_BIASES = 1 << 16
MAX_SEQUENCES = 256
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024


def _whole_number(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stop_list(value: Any) -> Any:
    """An empty string is what a form sends for no stop string."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _few_biases(value: Any) -> Any:
    """Pydantic would count them only after it had checked them all."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"It should have at most {MAX_BIASES} entries")
    return value


def _parsed(value: Any) -> Any:
    """vLLM takes a schema as an object or as JSON text."""
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


_Schema = Annotated[dict[str, Any], BeforeValidator(_parsed)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
Integer = Annotated[int, BeforeValidator(_whole_number)]
CacheSalt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stops = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]], Field(max_length=MAX_STOPS)]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('The type "json_schema" and the field json_schema must be given together')
        return self

    @property
    def required_schema(self) -> Mapping[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None


class SamplingOptions(Fields):
    """How tokens are chosen, and where a reply stops and how it is sent, in any API."""

    n: Integer = Field(1, ge=1, le=MAX_SEQUENCES)
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: CacheSalt = ""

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
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = Field({})
    seed: Integer | None = None


class GenerationOptions(SamplingOptions):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "priority": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (False,),
        "structural_tag": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None

    def output(self) -> OutputFormat | None:
        nested = self.structured_outputs
        any_object = {"type": "object"} if nested.json_object else None
        schemas = (self.response_format.required_schema, self.guided_json, nested.json_schema, any_object)
        formats: list[OutputFormat] = [
            *(JsonOutput(schema) for schema in schemas if schema is not None),
            *(RegexOutput(regex) for regex in (self.guided_regex, nested.regex) if regex is not None),
            *(ChoiceOutput(tuple(choices)) for choices in (self.guided_choice, nested.choice) if choices),
        ]
        if len(formats) > 1:
            message = "Give only one format, in response_format, structured_outputs or a guided_* field."
            raise ApiError(message, param="structured_outputs")
        return formats[0] if formats else None
