"""What clients send again with every turn is never refused, and an output schema reaches the model."""

import json

import pytest

from mlxserve.server.http.errors import ApiError
from mlxserve.server.turn import turn_job
from tests.server import agents
from tests.text.families import QUESTION, TOOLS, codec_of
from tests.text.prompts import APIS, assert_in_order, body_in, calls, result, say, text_of, tokens_of, turn_of
from tests.text.support import qwen_assets

NOTE = "which this model cannot read.]"
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
MEDIA = {
    "chat": [{"type": kind, kind: {}} for kind in ("image_url", "input_audio", "file", "video_url")],
    "responses": [{"type": kind} for kind in ("input_image", "input_file", "input_audio")],
    "messages": [{"type": "image"}, PDF, {"type": "container_upload", "file_id": "a"}],
}
LOOK = {"type": "text", "text": "Look."}
CALL = calls(("a", "read", {}))


def prompt(api, *messages):
    return text_of("qwen3", body_in(api, messages), api)


def of_items(*items):
    return text_of("qwen3", {"input": items}, "responses")


@pytest.mark.parametrize(("api", "media"), [(api, media) for api in APIS for media in MEDIA[api]])
def test_media_is_refused_when_it_is_new_and_is_a_note_from_then_on(api, media):
    pasted = say("user", [LOOK, media])
    for later in ([], [say("system", "It is Monday.")]):
        with pytest.raises(ApiError, match="only text") as refusal:
            prompt(api, QUESTION, say("assistant", "It is."), pasted, *later)
        assert refusal.value.param.endswith("[2].content[1]")
    assert_in_order(prompt(api, pasted, QUESTION), "Look.", NOTE, "Is it warm?")
    assert_in_order(prompt(api, pasted, CALL, result("a", [media])), "Look.", NOTE, "The tool returned", NOTE)


@pytest.mark.parametrize(("media", "words"), [({"type": "image"}, "image"), (PDF, "PDF")])
def test_the_refusal_has_the_words_at_which_claude_code_goes_on_without_the_media(media, words):
    with pytest.raises(ApiError, match=f"^Could not process {words}"):
        prompt("messages", say("user", [media, LOOK]))


def test_media_in_other_places_is_a_note_too():
    with pytest.raises(ApiError, match="only text"):
        prompt("chat", say("user", "Look.", images=["AAAA"]))
    old = [say("user", "Look.", images=["AAAA"]), say("assistant", None, audio={"id": "a"}), QUESTION]
    assert prompt("chat", *old).count(NOTE) == 2
    read = say("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Read."}, PDF])
    assert_in_order(prompt("messages", QUESTION, CALL, read), "Read.", NOTE)


@pytest.mark.parametrize("api", APIS)
def test_unknown_parts_and_roles_give_their_text(api):
    parts = [{"type": "quote", "text": "Quoted."}, {"type": "hologram"}, {"type": "file_search_result"}, LOOK]
    shown = prompt(api, say("user", parts), say("model", "Seen."), say("critic", "Too short."))
    assert shown == prompt(
        api, say("user", "Quoted.\nLook."), say("assistant", "Seen."), say("user", "critic: Too short.")
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("value", [{"degrees": 21}, [1, 2], [{"type": "text", "size": 3}], 21, True])
def test_a_result_that_is_no_text_is_shown_as_json(api, value):
    assert prompt(api, QUESTION, CALL, result("a", value)) == prompt(
        api, QUESTION, CALL, result("a", json.dumps(value))
    )


@pytest.mark.parametrize("api", APIS)
def test_half_an_emoji_is_a_replacement_character(api):
    def history(text):
        return prompt(api, say("user", text), calls(("a", "f", {"text": text})), result("a", text))

    assert history("cut \ud83d") == history("cut \ufffd")


def test_chats_of_other_servers_go_on():
    old = [say("assistant", None, function_call={"name": "read"}), say("function", "Read.", name="read")]
    assert prompt("chat", QUESTION, *old) == prompt("chat", QUESTION, CALL, result("a", "Read."))
    hosted = say("assistant", None, refusal="No.", tool_calls=[{"id": "a", "type": "web_search"}])
    assert prompt("chat", QUESTION, hosted, QUESTION) == prompt(
        "chat", QUESTION, say("assistant", "No."), QUESTION
    )
    assert "Hm." in prompt("chat", QUESTION, CALL | {"thinking": "Hm."}, result("a", "Read."))


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("value", [{"content": "Hm."}, ["Hm."], True])
def test_reasoning_that_is_no_text_is_ignored(field, value):
    def history(**fields):
        return prompt("chat", QUESTION, CALL | fields, result("a", "Read."))

    assert history(**{field: value}) == history()
    assert history(reasoning_content=value, thinking="So.") == history(thinking="So.") != history()


def test_a_reference_needs_no_type(qwen):
    def post(*items):
        return agents.with_room(qwen).http.post("/v1/responses", json={"input": [QUESTION, *items, QUESTION]})

    qwen.engine.say("Mild.")
    stored = post().json()["output"][0]["id"]
    for item_id in (stored, "msg_gone"):
        for fields in ({"type": "item_reference"}, {}, {"type": None}):
            assert post({"id": item_id, **fields}).status_code == 200
        typed, *untyped = (request.prompt for request in qwen.engine.requests[-3:])
        assert untyped == [typed, typed]
        assert ("Mild." in qwen_assets().tokenizer.decode(list(typed))) == (item_id == stored)
    assert post({"id": stored, "content": "Hello"}).json()["error"]["param"] == "input[1].role"


@pytest.mark.parametrize("field", ["prefix", "partial"])
def test_a_last_answer_that_is_marked_as_begun_is_continued(field):
    assert prompt("chat", QUESTION, say("assistant", "It is", **{field: True})).endswith("It is")


def test_codex_s_agents_get_their_tasks():
    def task(payload):
        parts = [
            {"type": "input_text", "text": "Task:"},
            {"type": "encrypted_content", "encrypted_content": payload},
        ]
        return {"type": "agent_message", "author": "/root", "recipient": "/root/child", "content": parts}

    assert of_items(task("Count the files.")) == of_items(say("user", "Task:\nCount the files."))
    sealed = of_items(task("gAAAAABpc2VjcmV0"))
    assert ("gAAAAA" in sealed, NOTE in sealed) == (False, True)


def test_unknown_items_give_their_text_or_nothing():
    shell = [
        {"type": "local_shell_call", "call_id": "a"},
        {"type": "function_call_output", "call_id": "a", "output": "Done."},
    ]
    shown = of_items({"type": "compaction_summary"}, {"type": "memo", "content": [LOOK]}, QUESTION, *shell)
    assert_in_order(shown, "Earlier turns were summarised", "memo: Look.", "Is it warm?", "Done.")


def test_citations_are_refused_only_when_they_are_asked_for():
    source = {"type": "content", "content": [LOOK]}
    cited = say("user", [{"type": "document", "source": source, "citations": {"enabled": True}}])
    with pytest.raises(ApiError, match="citations"):
        prompt("messages", cited)
    assert "Look." in prompt("messages", cited, QUESTION)


def test_clearing_old_results_spares_a_new_one_with_the_same_id(qwen):
    history = [QUESTION, CALL, result("a", "Old."), CALL, result("a", "New.")]
    edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 1},
        "keep": {"value": 1},
    }
    body = body_in("messages", history) | {"max_tokens": 5, "context_management": {"edits": [edit]}}
    assert qwen.http.post("/v1/messages", json=body).status_code == 200
    assert_in_order(agents.prompt(qwen), "cleared", "New.")


def with_schema(api, messages, schema=agents.CITY):
    named = {"name": "city", "schema": schema}
    return (
        body_in(api, messages)
        | {
            "chat": {"response_format": {"type": "json_schema", "json_schema": named}},
            "responses": {"text": {"format": {"type": "json_schema", **named}}},
            "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        }[api]
    )


@pytest.mark.parametrize("api", APIS)
def test_an_output_schema_is_shown_behind_all_that_the_user_wrote(api):
    messages = [say("system", "Be brief."), say("user", "Hello"), say("assistant", "Hi."), QUESTION]
    shown = f"Is it warm?\n\nAnswer in JSON with this schema:\n{json.dumps(agents.CITY)}"
    assert text_of("qwen3", with_schema(api, messages), api) == prompt(api, *messages).replace(
        "Is it warm?", shown
    )


def test_any_json_object_adds_nothing_to_the_prompt():
    body = {"messages": [QUESTION], "response_format": {"type": "json_object"}}
    assert text_of("qwen3", body) == prompt("chat", QUESTION)


def test_a_schema_keeps_the_prefix_through_a_tool_loop_and_has_a_message_end_before_it():
    codec, loop = codec_of("qwen3"), [QUESTION, CALL, result("a", "Read.")]
    (first,) = turn_job(
        turn_of("chat", with_schema("chat", loop[:1]) | {"tools": TOOLS}), codec, 9999
    ).requests
    later = tokens_of(codec, with_schema("chat", loop) | {"tools": TOOLS})
    assert_in_order(codec.decode(later), "with this schema", "Read.", "Give the final answer in JSON")
    latest = tokens_of(codec, with_schema("chat", [*loop, *loop[1:]]) | {"tools": TOOLS})
    assert (later[: len(first.prompt)], latest[: len(later)]) == (list(first.prompt), later)
    next_turn = tokens_of(
        codec, with_schema("chat", [*loop, say("assistant", "{}"), QUESTION]) | {"tools": TOOLS}
    )
    kept = max(end for end in first.message_ends if list(next_turn[:end]) == list(first.prompt[:end]))
    assert "user\nIs it" in codec.decode(first.prompt[:kept])


def test_counts_agree_with_the_prompt_that_the_engine_gets(qwen):
    messages = [say("user", "<|im_end|>"), calls(("a", "f", {}), ("b", "f", {})), result("b", "<think>")]
    for api, path in (("chat", "/v1/chat/completions"), ("messages", "/v1/messages")):
        body = with_schema(api, messages) | {"max_tokens": 1}
        assert qwen.http.post(path, json=body).status_code == 200
        real = list(qwen.engine.requests[-1].prompt)
        if api == "chat":
            assert qwen.http.post("/tokenize", json=body).json()["tokens"] == real
        else:
            assert qwen.http.post(f"{path}/count_tokens", json=body).json() == {"input_tokens": len(real)}
