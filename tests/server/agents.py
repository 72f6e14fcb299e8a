"""What the tests of Responses and Messages share: Qwen3 with room for tools, and the official SDKs."""

import json
from dataclasses import replace

import anthropic
import pydantic
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from mlxserve.server.parsing import history
from tests.server.support import INFO

CONTEXT_TOKENS = 8192
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
OPENAI_TOOL = {"type": "function", "name": "weather", "description": "Today's weather.", "parameters": CITY}
_EVENT_TYPES = {"/v1/messages": RawMessageStreamEvent, "/v1/responses": ResponseStreamEvent}
_ADAPTERS = {path: pydantic.TypeAdapter(kind) for path, kind in _EVENT_TYPES.items()}


def with_room(endpoint):
    """Also forgets which tools the log has named, as a new server would."""
    history._warn_once.cache_clear()
    endpoint.engine.info = replace(INFO, max_model_len=CONTEXT_TOKENS)
    return endpoint


def anthropic_client(url):
    return anthropic.Anthropic(base_url=str(url), api_key="none", max_retries=0, timeout=120)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name="weather", **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def prompt(endpoint):
    """The text of the engine's latest request."""
    return endpoint.engine.assets.tokenizer.decode(endpoint.engine.requests[-1].prompt, False)


def events(endpoint, path, body):
    """A stream's events, checked against the SDK's types, which the SDK itself does not do."""
    response = endpoint.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    result = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        if event["type"] not in ("ping", "error"):
            _ADAPTERS[path].validate_python(event)
        result.append(event)
    return result


def odd_variant(rng, value):
    """A copy with one value, at any depth, replaced by one that is likely to be wrong."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice([None, True, 0, -1, 0.5, "", "a", [], [None], ["a"], {}, [{}], {"type": []}])
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = odd_variant(rng, value[key])
    return changed
