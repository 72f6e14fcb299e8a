import json
import os
import stat
from pathlib import Path

import pytest

from mlxserve.cli.chat import saved
from mlxserve.cli.chat.conversation import ChatEntry, ChatSettings, ChatState
from mlxserve.core.errors import UserError

# This file stands for the chats that users have saved. It must never be edited.
VERSION_1 = Path(__file__).with_name("saved_v1.json")
CONVERSATION = ChatState(
    "Be brief.",
    ChatSettings(temperature=0.5, max_tokens=200),
    True,
    [
        ChatEntry("user", "Où est le café?\nOne line, please."),
        ChatEntry("assistant", "**Là-bas** ☕", "They ask in French."),
    ],
)


def edited(**fields):
    return json.dumps(json.loads(VERSION_1.read_bytes()) | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_opens_however_an_editor_saved_it(tmp_path, encoding, newline):
    path = tmp_path / "chat.json"
    path.write_text(VERSION_1.read_text("utf-8"), encoding, newline=newline)
    assert saved.load(path) == CONVERSATION


def test_save_writes_version_1_privately_and_through_a_link(tmp_path):
    path, link = tmp_path / "chat.json", tmp_path / "link.json"
    saved.save(path, ChatState(), "other")
    link.symlink_to(path)
    saved.save(link, CONVERSATION, "HuggingFaceTB/SmolLM2-360M-Instruct")
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my notes", "not valid JSON"),
        ("[]", "not a saved chat"),
        ('{"version": 1, "messages": []}', "not a saved chat"),
        (edited(version=3, messages="another shape"), "version 3 chat.*Upgrade"),
        (edited(version=None), 'no valid "version"'),
        (edited(messages=[{"role": "robot", "content": ""}]), "damaged at messages.0.role"),
        (edited(settings={"top_p": 7}), "damaged at settings.top_p"),
    ],
)
def test_other_files_are_neither_loaded_nor_replaced(tmp_path, text, message):
    path = tmp_path / "other.json"
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        saved.load(path)
    with pytest.raises(UserError, match="left alone"):
        saved.save(path, CONVERSATION, "m")
    assert path.read_text() == text


def test_only_a_chat_with_images_is_version_2(tmp_path):
    asked = ChatEntry("user", "What is this?", images=("data:image/png;base64,AAAA",))
    saved.save(tmp_path / "chat.json", chat := ChatState(messages=[asked]), "m")
    assert json.loads((tmp_path / "chat.json").read_bytes())["version"] == 2
    assert saved.load(tmp_path / "chat.json") == chat


def test_a_full_disk_leaves_the_earlier_save(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "chat.json"
    saved.save(path, CONVERSATION, "m")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match="No space left"):
        saved.save(path, ChatState(), "m")
    assert saved.load(path) == CONVERSATION
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["pipe", ".", "missing/chat.json", "x" * 5000], ids=lambda name: name[:7])
def test_places_that_hold_no_file_are_refused(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="Check the path"):
        saved.load(tmp_path / name)
    with pytest.raises(UserError, match="Choose another"):
        saved.save(tmp_path / name, CONVERSATION, "m")
