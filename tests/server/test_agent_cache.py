"""Tool loops as agents run them, whose prompts must only ever grow at the end."""

import functools
import itertools
import shutil

import pytest

from tests.product.support import running
from tests.server import agents
from tests.server.agents import ANTHROPIC_TOOL, OPENAI_TOOL, call, thought
from tests.support import third_party_data
from tests.text.support import template
from tests.tiny import write_model

TURNS = 10
REMINDER_TURN = 4
PAGE_TOKENS = 16
SYSTEM = "Be an agent."
TASK = {"role": "user", "content": "Check ten cities."}
REMINDER = "Six cities are left."


def reminders(turn, role="system"):
    return [{"role": role, "content": REMINDER}] if turn == REMINDER_TURN else []


def chat_loop(server):
    messages = [{"role": "system", "content": SYSTEM}, TASK]
    tools = [{"type": "function", "function": OPENAI_TOOL}]
    for turn in itertools.count():
        *_, chunk = chunks = server.chat(messages, stream=True, tools=tools)
        assert chunk.choices[0].finish_reason == "tool_calls"
        deltas = [chunk.choices[0].delta for chunk in chunks]
        pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
        arguments = "".join(piece.function.arguments or "" for piece in pieces)
        used = {"id": pieces[0].id, "function": {"name": pieces[0].function.name, "arguments": arguments}}
        reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        messages += [
            {"role": "assistant", "content": None, "reasoning_content": reasoning, "tool_calls": [used]},
            {"role": "tool", "tool_call_id": used["id"], "content": f"Rain {turn}"},
            *reminders(turn),
        ]
        yield


def responses_loop(server, stored):
    items, chain = [TASK], {}
    for turn in itertools.count():
        fields = {"instructions": SYSTEM, "tools": [OPENAI_TOOL], "store": stored, **chain}
        with server.sdk.responses.stream(model="any", input=items, **fields) as stream:
            response = stream.get_final_response()
        result = {
            "type": "function_call_output",
            "call_id": response.output[-1].call_id,
            "output": f"Rain {turn}",
        }
        items = [*([] if stored else [*items, *response.output]), result, *reminders(turn, "developer")]
        chain = {"previous_response_id": response.id} if stored else {}
        yield


def messages_loop(url, max_tokens=999, content=lambda reply, turn: reply.content):
    messages = [TASK]
    with agents.anthropic_client(url) as client:
        for turn in itertools.count():
            system = [
                {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)
            ]
            thinking = {"type": "adaptive", "display": "omitted"}
            fields = {
                "system": system,
                "tools": [ANTHROPIC_TOOL],
                "thinking": thinking,
                "max_tokens": max_tokens,
            }
            with client.messages.stream(model="any", messages=messages, **fields) as stream:
                reply = stream.get_final_message()
            blocks = content(reply, turn)
            result = {"type": "tool_result", "tool_use_id": dict(blocks[-1])["id"], "content": f"Rain {turn}"}
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
            messages += reminders(turn)
            yield reply


LOOPS = {
    "chat": chat_loop,
    "responses": functools.partial(responses_loop, stored=False),
    "stored responses": functools.partial(responses_loop, stored=True),
    "messages": lambda server: messages_loop(server.http.base_url),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_each_prompt_begins_with_the_previous_prompt_and_its_reply(qwen, loop):
    turns, known = LOOPS[loop](agents.with_room(qwen)), ()
    for turn in range(TURNS):
        reply = qwen.engine.say(thought(f"City {turn} is next.") + call(city=f"Ås {turn}"))
        next(turns)
        prompt = qwen.engine.requests[-1].prompt
        assert tuple(prompt[: len(known)]) == known
        known = (*prompt, *reply[:-1])
    text = agents.prompt(qwen)
    assert (
        text.index(f"Rain {REMINDER_TURN}") < text.index(REMINDER) < text.index(f"City {REMINDER_TURN + 1}")
    )


def test_the_real_engine_reuses_each_previous_prompt(tmp_path):
    def scripted(reply, turn):
        """Random weights call no tools, so the calls are made up."""
        use = {"type": "tool_use", "id": f"toolu_{turn}", "name": "weather", "input": {"city": f"Ås {turn}"}}
        return [{"type": "thinking", "thinking": f"City {turn} is next.", "signature": ""}, use]

    folder = tmp_path / "model"
    write_model(folder, template=template("qwen3"), vocab_size=4224, max_position_embeddings=2048)
    shutil.copyfile(third_party_data("tokenizers/qwen3-4k/tokenizer.json"), folder / "tokenizer.json")
    with running(tmp_path, "serve", folder, "--block-size", PAGE_TOKENS) as server:
        usages = [reply.usage for reply in itertools.islice(messages_loop(server.url, 2, scripted), TURNS)]
    assert usages[0].cache_read_input_tokens == 0
    for earlier, later in itertools.pairwise(usages):
        earlier_tokens = earlier.input_tokens + earlier.cache_read_input_tokens
        assert abs(earlier_tokens - later.cache_read_input_tokens) < PAGE_TOKENS
