"""Samples replies under varied JSON schemas from a running server, and validates them with jsonschema.

mlxserve serve HuggingFaceTB/SmolLM2-135M-Instruct &
python benchmarks/check_schemas.py --samples 200
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
from jsonschema import Draft202012Validator

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def list_of(items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


WORD: Schema = {"type": "string", "maxLength": 12}
DIGIT: Schema = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS: dict[str, Schema] = {
    "a person": record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a verdict": record(verdict={"enum": ["yes", "no", "vielleicht 🤔", None, 3]}, sure={"type": "boolean"}),
    "a price": {"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.75},
    "a product code": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2,4}$"}),
    "a shape": {"anyOf": [record(radius=DIGIT), record(width=DIGIT, height=DIGIT)]},
    "some colours": list_of({"enum": ["red", "green", "blue"]}, 2, 4),
    "a date and an address": record(
        day={"type": "string", "format": "date"}, ip={"type": "string", "format": "ipv4"}
    ),
    "a linked list": {
        "$ref": "#/$defs/node",
        "$defs": {"node": record(n=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})},
    },
    "a pair": {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    "a round number": record(n={"type": "integer", "multipleOf": 25, "minimum": -100, "maximum": 1000}),
    "a nickname, if any": record(nickname={"type": ["string", "null"], "minLength": 3, "maxLength": 8}),
    "an order": record(lines=list_of(record(item=WORD, count=DIGIT), 1, 2)),
    "scores by name": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    "a pet": {
        "oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, trick=WORD)]
    },
    "a small even number": {"allOf": [{"type": "integer", "minimum": 2}, {"maximum": 20, "multipleOf": 2}]},
    "settings": record(debug={"type": "boolean"}, level=DIGIT, label=WORD) | {"required": ["level"]},
    "a grid": list_of(list_of(DIGIT, 2, 2), 2, 2),
    "a quotation": record(**{'say "hi"': {"const": "a\\b\n"}, "größe": WORD}),
    "a place": record(city=WORD, at=record(lat={"type": "number", "minimum": -90, "maximum": 90})),
    "any small object": {"type": "object"},
}


def sample(client: httpx2.Client, seed: int, max_tokens: int) -> str:
    """The outcome: "valid", "cut off", or what is wrong."""
    subject, schema = list(SCHEMAS.items())[seed % len(SCHEMAS)]
    body = {
        "messages": [{"role": "user", "content": f"Give me {subject} as JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "sample", "schema": schema}},
        "temperature": 1,
        "seed": seed,
        "max_tokens": max_tokens,
    }
    (choice,) = client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    if choice["finish_reason"] == "length":
        return "cut off"
    text = choice["message"]["content"]
    try:
        value = json.loads(text)
    except ValueError:
        return f"not JSON: {text!r}"
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return next((f"invalid: {text!r}: {error.message}" for error in validator.iter_errors(value)), "valid")


def check(url: str, samples: int, max_tokens: int) -> Counter[str]:
    with httpx2.Client(base_url=url, timeout=900, trust_env=False) as client, ThreadPoolExecutor(16) as pool:
        return Counter(pool.map(lambda seed: sample(client, seed, max_tokens), range(samples)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=150)
    options = parser.parse_args()
    outcomes = check(options.url, options.samples, options.max_tokens)
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    return 0 if outcomes["valid"] and outcomes.keys() <= {"valid", "cut off"} else 1


if __name__ == "__main__":
    sys.exit(main())
