import io
from pathlib import Path

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console

from mlxserve.cli.chat import saved
from mlxserve.cli.chat.commands import COMMANDS, CommandCompleter, Session, run_command, typed_path
from mlxserve.cli.chat.conversation import ChatEntry, ChatState
from mlxserve.cli.chat.images import dropped_images
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import RemoteModel

QUESTION = ChatEntry("user", "q")
ASKED = {"messages": [{"role": "user", "content": "q"}]}


@pytest.fixture
def session():
    return Session(Console(file=io.StringIO()), RemoteModel("m", None))


def run(session, *lines):
    """What the last command prints."""
    for line in lines:
        with session.console.capture() as capture:
            assert run_command(session, line)
    return capture.get()


def test_help_names_every_command(session):
    shown = run(session, "/help")
    assert [name for name in COMMANDS if f"/{name} " not in shown] == []


def test_settings_are_set_shown_and_reset(session):
    assert "0.5" in run(session, "/set temperature 0.5", "/set Top-K=4", "/set seed 0", "/set")
    assert session.conversation.request(QUESTION) == ASKED | {"temperature": 0.5, "top_k": 4, "seed": 0}
    assert run(session, "/set top_k reset", "/set top_k") == "top_k = default\n"
    assert session.conversation.request(QUESTION) == ASKED | {"temperature": 0.5, "seed": 0}
    run(session, "/set reset")
    assert session.conversation.request(QUESTION) == ASKED


def test_think_toggles_and_resets(session):
    for line, enabled in [("/think", False), ("/think", True), ("/think on", True), ("/think off", False)]:
        run(session, line)
        assert session.conversation.request(QUESTION)["chat_template_kwargs"] == {"enable_thinking": enabled}
    run(session, "/think reset")
    assert session.conversation.request(QUESTION) == ASKED


def test_clear_keeps_the_system_prompt_and_spares_the_saved_file(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session.conversation.messages.append(ChatEntry("user", "old"))
    run(session, "/save old.json", "/system Be\nbrief.", "/save", "/clear", "/save")
    assert session.conversation == ChatState("Be\nbrief.") == saved.load(session.path)
    assert saved.load(Path("old.json")) == ChatState("Be\nbrief.", messages=[ChatEntry("user", "old")])
    run(session, "/system reset")
    assert session.conversation.request(QUESTION) == ASKED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set temperature hot", "a number from 0"),
        ("/set repetition_penalty inf", "a number above 0"),
        ("/set top_p 0", "above 0"),
        ("/set max_tokens 1.5", "whole number"),
        ("/set warmth 1", "Choose from temperature"),
        ("/set top_k 1 2", "one name and one value"),
        ("/think hard", "on, off"),
        ("/exit codes, what are they?", "takes nothing"),
        ("/load", "Give the path"),
        ("/load no such file", "does not exist"),
        ("/claer", "Did you mean /clear"),
    ],
)
def test_a_bad_command_says_why_and_changes_nothing(session, line, message):
    with pytest.raises(UserError, match=message):
        run_command(session, line)
    assert session.conversation == ChatState()


@pytest.mark.parametrize("line", ["/usr/bin is big", "/usr is big", "/set/x", "/* c */", "/ 2 is?", " /exit"])
def test_paths_and_code_are_messages(session, line):
    assert not run_command(session, line)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a  b.json", "a  b.json"),
        ('"~/a b.json"', "~/a b.json"),
        (r"a\ b.json", "a b.json"),
        ("Ann's and Bo's.json", "Ann's and Bo's.json"),
        ("Ann's.json", "Ann's.json"),
    ],
)
def test_paths_as_people_type_them(typed, meant):
    assert typed_path(typed) == Path(meant).expanduser()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("/s", ["show", "system", "set", "save"]),
        ("/set top", ["top_p", "top_k"]),
        ("/load my", [" chat"]),
        ("s", []),
    ],
)
def test_completion(typed, offered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my chat").touch()
    assert [c.text for c in CommandCompleter().get_completions(Document(typed), CompleteEvent())] == offered


def test_save_replaces_only_this_conversation_unless_told_to(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other, notes = ChatState(messages=[ChatEntry("user", "theirs")]), Path("notes.json")
    saved.save(notes, other, "m")
    Path("link.json").symlink_to(notes)
    for name in ("notes.json", "link.json"):
        with pytest.raises(UserError, match=f"another chat.*/save --overwrite {name}"):
            run(session, f"/save {name}")
    assert (saved.load(notes), session.path) == (other, None)

    for line in ("/save a.json", "/save b.json", "/save ./a.json", "/save", "/save --overwrite notes.json"):
        session.conversation.messages.append(ChatEntry("user", f"{line} \ud83d"))
        run(session, line)
    assert [len(saved.load(Path(name)).messages) for name in ("a.json", "b.json", notes)] == [4, 2, 5]
    run(session, "/load a.json", "/system Be brief.", "/save", "/clear")
    with pytest.raises(UserError, match="another chat"):
        run(session, "/save a.json")
    assert saved.load(Path("a.json")).system == "Be brief."


def test_save_spares_what_another_window_has_saved_since(session, tmp_path):
    path, other = tmp_path / "chat.json", ChatState(messages=[ChatEntry("user", "theirs")])
    run(session, f"/save {path}")
    saved.save(path, other, "m")
    with pytest.raises(UserError, match="another chat"):
        run(session, "/save")
    assert saved.load(path) == other


@pytest.mark.parametrize("text", ['x = "/tmp/a\\"', "'/tmp/it", "/tmp/a\\", "see /no/such.png", "~"])
def test_text_that_only_looks_like_a_dropped_file_stays(text):
    assert dropped_images(text) == (text, [])
