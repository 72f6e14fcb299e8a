"""From the body of a request in any API to its prompt, without a server."""

import json

from mlxserve.server.anthropic.request import CountRequest
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.responses.request import ResponseRequest
from mlxserve.server.responses.tools import offers
from mlxserve.server.turn import turn_tokens
from tests.support import third_party_data
from tests.text.families import codec_of

APIS = ("chat", "responses", "messages")


def every_template():
    return sorted(path.stem for path in third_party_data("templates").glob("*.jinja"))


def turn_of(api, body):
    data = json.dumps(body).encode()
    if api == "responses":
        request = parse_body(data, ResponseRequest)
        return request.turn(request.input, offers(request.tools), "")
    return parse_body(data, ChatOptions if api == "chat" else CountRequest).turn()


def tokens_of(codec, body, api="chat"):
    return turn_tokens(turn_of(api, body), codec).tolist()


def text_of(family, body, api="chat"):
    codec = codec_of(family)
    return codec.decode(tokens_of(codec, body, api))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*entries, content=None):
    """Each entry is a call's id, its name and its arguments."""
    listed = [{"id": i, "function": {"name": name, "arguments": json.dumps(a)}} for i, name, a in entries]
    return say("assistant", content, tool_calls=listed)


def result(call_id, text):
    return say("tool", text, tool_call_id=call_id)


def body_in(api, messages):
    """Return the body with which a client of this API sends a chat's messages."""
    if api == "chat":
        return {"messages": messages}
    entries = []
    for message in messages:
        call_id, content = message.get("tool_call_id"), message["content"]
        if message["role"] != "tool":
            entries += [say(message["role"], content)] if content else []
        elif api == "responses":
            entries.append({"type": "function_call_output", "call_id": call_id, "output": content})
        else:
            entries.append(say("user", [{"type": "tool_result", "tool_use_id": call_id, "content": content}]))
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            item = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}
            block = {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)}
            entries.append(item if api == "responses" else say("assistant", [block]))
    return {"input" if api == "responses" else "messages": entries}


def assert_in_order(prompt, *texts):
    rest = prompt
    for text in texts:
        assert text in rest, (text, prompt)
        rest = rest[rest.index(text) + len(text) :]
