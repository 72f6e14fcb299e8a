"""Random requests that follow each route's schema, or nearly do.

python -m tests.server.fuzzing URL [--requests 5000] [--seed 0]

Generic tools seldom get past the field checks. Here names are few, so that a tool and its choice can agree.
"""

import argparse
import json
import math
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx

_NAMES = ["f", "f", "f", "g", "7"]
_TEXTS = [
    *("", " ", "Hello", "é🦩\u0301\u2028", "\0\x1b[0m", "a" * 300, "{{ 1 / 0 }}%s{0}", "../..", "\ue000"),
    *("<think>", "</think>", "<|im_end|>", "<tool_call>{", "resp_0", "mlxserve:/w==", "9" * 5000, "²"),
    *("[a-c]+", "(", "/\\", "(?=a)", "#", "#/$defs/f", "#/properties/f/0"),
    *('{"a": 1}', '{"a": "\\ud800"}', '{"a": NaN}', '{"a": 1e999}', '{"a": [', '{"a": ' * 150, "[]"),
]
_NUMBERS = [0, -1, 0.5, -0.0, 5e-324, 2**31, 2**63, -(2**64), 1e308, 10**400, math.inf]
_ODD = [*_NUMBERS, None, True, math.nan, "\ud800", "a\udc00", "a", [], [None], [[]], {}, [{}], {"type": []}]
_TYPES = ["object", "array", "string", "integer", "number", "null"]
# Of JSON schemas and of templates' variables.
_FREE_KEYS = [
    *(
        "type",
        "properties",
        "required",
        "items",
        "prefixItems",
        "additionalProperties",
        "$defs",
        "$ref",
        "$id",
    ),
    *(
        "anyOf",
        "allOf",
        "oneOf",
        "enum",
        "const",
        "default",
        "pattern",
        "format",
        "description",
        "x-guidance",
    ),
    *("minimum", "maximum", "multipleOf", "minItems", "maxLength", "enable_thinking", "bos_token", "f"),
]
_ODD_SHARE = 0.015
_FAILED_STREAM = re.compile(r'"(type|code)":"(server|api|overloaded)_error"')


def draw(rng, schema, name=""):
    if rng.random() < _ODD_SHARE:
        return rng.choice(_ODD)
    match schema:
        case {"const": value}:
            return value
        case {"enum": values}:
            return rng.choice(values)
        case {"anyOf": options}:
            return draw(rng, rng.choice([each for each in options if each != {"type": "null"}]), name)
        case {"properties": properties}:
            wanted = {*schema.get("required", ()), "input", "content", "function"}
            share = min(0.5, 4 / len(properties))
            chosen = [
                key for key in properties if key in wanted or rng.random() < share + 0.3 * ("tool" in key)
            ]
            return {key: draw(rng, properties[key], key) for key in chosen}
        case {"additionalProperties": dict(values)}:
            return {rng.choice(["1", "7", rng.choice(_TEXTS)]): draw(rng, values)}
        case {"type": "array"}:
            return [
                draw(rng, schema["items"])
                for _ in range(max(rng.choice([0, 1, 1, 2, 3]), schema.get("minItems", 0)))
            ]
        case {"type": "boolean"}:
            return rng.random() < 0.5
        case {"type": "integer" | "number"}:
            edges = [schema[key] for key in ("minimum", "maximum") if key in schema and name != "n"]
            within = [n for n in _NUMBERS if schema.get("minimum", n) <= n <= schema.get("maximum", n)]
            return rng.choice([1, 1, 1, 1, 2, *edges, rng.choice(within or [1])])
        case {"type": "string"} if name == "type":
            return rng.choice(["function", "function", "function", "other"])
        case {"type": "string"}:
            return rng.choice(_NAMES if name.endswith(("name", "id")) and rng.random() < 0.9 else _TEXTS)
    return _free_object(rng, depth=2)


def _free_object(rng, depth):
    def value(key):
        if rng.random() < 0.2 or not depth:
            return rng.choice([*_NUMBERS, *_TEXTS, None, True, [], {}, [1, "a"]])
        if key in ("properties", "$defs"):
            return {name: _free_object(rng, depth - 1) for name in rng.sample(_NAMES, 2)}
        if key.endswith(("Of", "Items", "enum")) and key != "minItems":
            return [_free_object(rng, depth - 1) for _ in range(rng.randrange(3))]
        if key in ("items", "additionalProperties"):
            return _free_object(rng, depth - 1)
        known = {"type": _TYPES, "required": [["f"]], "$ref": ["#", "#/$defs/f"], "pattern": _TEXTS}
        return rng.choice(known.get(key, [1, 3, False, *_NUMBERS]))

    keys = [key for key in ("type", "properties") if rng.random() < 0.5 and depth]
    return {key: value(key) for key in (*keys, *rng.sample(_FREE_KEYS, rng.randrange(3)))}


def operations(client):
    """Each method and route in the server's own schema, with the schema of any body."""
    for route, methods in client.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody")
            yield method.upper(), route, body and body["content"]["application/json"]["schema"]


def requests(routes, seed, count):
    """Each is a method, a route, a path and a body."""
    rng = random.Random(seed)
    weights = [5 + len(str(schema)) ** 0.5 / 5 if schema else 0.5 for _, _, schema in routes]
    for method, route, schema in rng.choices(routes, weights, k=count):
        path = re.sub(r"\{\w+\}", quote(rng.choice(_TEXTS), safe=""), route)
        # 1e999 is JSON, and parses to infinity.
        yield method, route, path, schema and json.dumps(draw(rng, schema)).replace("Infinity", "1e999")


def fuzz(client, seed, count):
    """How often each route gave each status, and the requests that the server failed on."""

    def send(request):
        method, route, path, body = request
        try:
            response = client.request(method, path, content=body)
        except httpx.TransportError as error:
            return route, 0, f"{method} {path} {body}\n{error!r}"
        has_failed = response.is_server_error or _FAILED_STREAM.search(response.text)
        return route, response.status_code, has_failed and f"{method} {path} {body}\n{response.text[-300:]}"

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(send, requests(list(operations(client)), seed, count)))
    return Counter((route, status) for route, status, _ in results), [text for *_, text in results if text]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="A server of your own, with a short --max-model-len.")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with httpx.Client(base_url=options.url, timeout=300, trust_env=False) as http:
        statuses, failures = fuzz(http, options.seed, options.requests)
    print(*failures, *(f"{count:6} {key[1]} {key[0]}" for key, count in sorted(statuses.items())), sep="\n")
    sys.exit(f"{len(failures)} failed" if failures else 0)
