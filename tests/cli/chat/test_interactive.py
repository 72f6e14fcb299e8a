import signal
import stat
import threading

from tests.cli.chat.mock_endpoint import HANG, WAIT_SECONDS, delta, ending, error, says
from tests.cli.chat.terminal import CTRL_C, CTRL_D, UP


def test_a_conversation_from_banner_to_ctrl_d(endpoint, open_chat):
    thinking = [delta(reasoning_content="Let me "), delta(reasoning="ponder.")]
    endpoint.replies = [[*thinking, *says("Use **a** <div> and [bold]x[/bold].")], ending("length")]
    chat = open_chat()
    assert "/help" in chat.text()

    shown = chat.enter("hello")
    assert "Let me ponder.\n\nUse a <div> and [bold]x[/bold]." in shown
    assert "\x1b[2mLet me ponder." in chat.raw
    assert "tok/s" in shown
    assert "context 100/1,000 (10%)" in shown
    assert endpoint.next_request() == {
        "model": "first",
        "messages": [{"role": "user", "content": "hello"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    assert "/set max_tokens" in chat.enter("/usr/bin is what?")
    assert endpoint.next_messages() == [
        ("user", "hello"),
        ("assistant", "Use **a** <div> and [bold]x[/bold]."),
        ("user", "/usr/bin is what?"),
    ]
    chat.child.send(CTRL_D)
    assert chat.exit_status() == 0


def test_an_answer_taller_than_the_screen_shows_each_line_once(endpoint, open_chat):
    parts = [
        "".join(f"Paragraph {i}.\n\n" for i in range(20)),
        "```python\n" + "".join(f"x = {i}\n" for i in range(40)),
        "".join(f"y = {i}\n" for i in range(40)),
        "```\n" + "".join(f"{i}. item {i}\n" for i in range(10, 50)),
    ]
    gates = [threading.Event() for _ in parts]
    steps = [step for part, gate in zip(parts, gates, strict=True) for step in (delta(content=part), gate)]
    endpoint.replies = [steps + ending()]
    chat = open_chat()
    chat.child.send("go\r")
    for gate, last in zip(gates, ["Paragraph 19.", "x = 39", "y = 39", "item 49"], strict=True):
        chat.wait_for(last)
        gate.set()
    chat.wait_for_prompt()

    lines = [line for line in chat.lines() if line]
    source = "".join(parts).replace("```", "").splitlines()
    assert lines[lines.index(">>> go") + 1 : -2] == [line for line in source if line]
    assert chat.raw.count("Paragraph 3.") == 1


def test_ctrl_c_stops_prefill_and_answers_and_clears_the_line(endpoint, open_chat):
    endpoint.replies = [[HANG], [delta(content="Once upon"), HANG], [HANG]]
    chat = open_chat()
    chat.ask("slow\r", endpoint)
    endpoint.next_request()
    chat.wait_for(">>> slow")
    assert "Stopped" in chat.press(CTRL_C)
    assert endpoint.client_left.wait(WAIT_SECONDS)

    endpoint.client_left.clear()
    chat.child.send("story\r")
    chat.wait_for("Once upon")
    assert "Once upon\nStopped" in chat.press(CTRL_C)
    assert endpoint.client_left.wait(WAIT_SECONDS)
    assert endpoint.next_messages() == [("user", "story")]

    chat.ask(f"never mind{CTRL_C}more\r", endpoint)
    assert endpoint.next_messages() == [("user", "story"), ("assistant", "Once upon"), ("user", "more")]
    chat.child.kill(signal.SIGINT)
    chat.wait_until(lambda text: text.count("Stopped") == 3)
    chat.child.send("/exit\r")
    assert chat.exit_status() == 0


def test_pastes_newlines_and_keys_typed_during_an_answer(endpoint, open_chat):
    gate = threading.Event()
    endpoint.replies = [says("One."), [delta(content="Two"), gate, *ending()]]
    chat = open_chat()
    chat.enter("\x1b[200~def f():\r\n\treturn 1\r\r/exit\x1b[201~")
    assert endpoint.next_messages() == [("user", "def f():\n\treturn 1\n\n/exit")]

    chat.ask("a\x1b\rb\r", endpoint)
    assert endpoint.next_messages()[-1] == ("user", "a\nb")
    chat.wait_for("Two")
    chat.child.send("early")
    gate.set()
    chat.wait_for_prompt("early")
    assert chat.text().count("early") == 1


def test_a_failed_turn_loses_nothing(endpoint, open_chat):
    endpoint.replies = [
        says("Hi."),
        (400, error("9000 tokens exceed 1000", "context_length_exceeded")),
        (503, error("The engine is restarting")),
        [delta(content="Half"), error("The engine died")],
    ]
    chat = open_chat()
    chat.enter("hello")
    assert "/clear" in chat.enter("question")
    chat.child.send(UP)
    chat.wait_for_prompt("question")
    assert "restarting. Try again" in chat.enter("")
    assert "Half\nThe engine died" in chat.enter("question")
    chat.enter("go on")
    *_, last = [endpoint.next_messages() for _ in range(5)]
    assert [content for _, content in last] == ["hello", "Hi.", "question", "Half", "go on"]


def test_escape_sequences_stay_inert(endpoint, open_chat, tmp_path):
    title = "\x1b]0;owned\x07"
    endpoint.models = {"data": [{"id": f"[red]m{title}"}]}
    split = [delta(reasoning_content=title), delta(content="a\x1b"), delta(content="]0;owned\x07\x9b2J")]
    endpoint.replies = [split + says(" <http://a/%1B]0;owned%07> &#27;"), (500, error(title))]
    chat = open_chat()
    assert "[red]m␛]0;owned" in chat.text()
    assert "a␛]0;owned" in chat.enter("one")
    assert "␛]0;owned" in chat.enter("two")
    chat.enter("/save chat.json")
    assert "a␛]0;owned" in chat.enter("/load chat.json")
    assert "\x1b]" not in chat.raw
    assert "\x9b" not in chat.raw


def test_history_and_saved_chats_outlive_the_process(endpoint, open_chat, tmp_path):
    chat = open_chat()
    chat.child.send("/sy\t")
    chat.wait_for_prompt("/system")
    for line in [" Be brief.", "/set top_k 5", "/think off", "hello", "/save ~/my chat.json"]:
        chat.enter(line)
    endpoint.next_request()
    assert stat.S_IMODE((tmp_path / "state/mlxserve/chat_history").stat().st_mode) == 0o600

    chat = open_chat()
    chat.child.send(UP)
    chat.wait_for_prompt("/save ~/my chat.json")
    assert "You: hello\nFine." in chat.enter(f"{CTRL_C}/load 'my chat.json'")
    chat.enter("again")
    request = endpoint.next_request()
    assert [message["content"] for message in request["messages"]] == ["Be brief.", "hello", "Fine.", "again"]
    assert (request["top_k"], request["chat_template_kwargs"]) == (5, {"enable_thinking": False})


def test_a_home_that_cannot_be_written_keeps_history_in_memory(open_chat, tmp_path):
    (tmp_path / "file").touch()
    chat = open_chat(home=tmp_path / "file" / "home")
    assert "Fine." in chat.enter("hello")
    chat.child.send(UP)
    chat.wait_for_prompt("hello")


def test_retry_model_show_and_triple_quotes(endpoint, open_chat):
    endpoint.replies = [says("One."), says("Two.")]
    chat = open_chat()
    assert "no message to answer again" in chat.enter("/retry")
    chat.child.send('"""/a\r')
    chat.wait_for("...")
    chat.enter('b"""')
    first = endpoint.next_messages()
    assert [(role, text.strip()) for role, text in first] == [("user", "/a\nb")]
    assert "Two." in chat.enter("/retry")
    assert endpoint.next_messages() == first

    assert "1,000 tokens" in chat.enter("/show")
    assert "second" in chat.enter("/model")
    assert "Going on" not in chat.enter("/model third")
    chat.enter("/model second")
    chat.enter("c")
    request = endpoint.next_request()
    assert (request["model"], [each["content"] for each in request["messages"][1:]]) == (
        "second",
        ["Two.", "c"],
    )


def test_an_image_comes_by_command_or_dragged_in_if_the_model_reads_it(endpoint, open_chat, tmp_path):
    (tmp_path / "my shot.png").write_bytes(b"png")
    dragged = f"{tmp_path}/my\\ shot.png"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
    chat = open_chat()
    chat.enter(f"Rename {dragged}")
    assert endpoint.next_messages()[-1][1] == f"Rename {dragged}"

    endpoint.models["data"][0]["capabilities"] = ["completion", "vision"]
    chat.enter(f"{dragged} What is it?")
    assert endpoint.next_messages()[-1][1] == [image, {"type": "text", "text": "What is it?"}]
    assert "is not a file" in chat.enter("/image absent.png")
    chat.enter("/image my shot.png")
    chat.enter("And this?")
    assert endpoint.next_messages()[-1][1] == [image, {"type": "text", "text": "And this?"}]
    chat.enter("Thanks.")
    assert endpoint.next_messages()[-1][1] == "Thanks."
