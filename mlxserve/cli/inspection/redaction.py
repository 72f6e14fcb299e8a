"""Takes out of a report whatever says whose machine it is: paths, keys, and the names of user and host."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxserve.cli.home import home_folder

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|(?<!NO)_PROXY|^HF_ENDPOINT)$", re.IGNORECASE)
_LEAST_SECRET_CHARS = 3
_ROOT = r"(?:~|\.{1,2})?/"
_REST_OF_PATH = r"""(?:[^\s"',;]*[^\s"',;.:)])?"""
_PATH = re.compile(
    rf"""(?<=")(?:{_ROOT})[^"\n]+(?=")|(?<=')(?:{_ROOT})[^'\n]+(?=')|(?<![\w:/.~]){_ROOT}(?=[\w.]){_REST_OF_PATH}"""
)
_FILE_URL = re.compile(r"\bfile://[^/\s]*", re.IGNORECASE)
_CLAUSE = re.compile(r"""[^\n"]*?(?=[,;:.)']*(?:$|[\n"])|[,;:.][)']* )""")
# The name of such a file says where a fault lies, and nothing of the user.
_PROGRAM_SUFFIXES = (".py", ".so", ".dylib", ".metal", ".h", ".cpp")


class Redactor:
    """Redacts the strings of a JSON document. `private` gives further words, each with its replacement."""

    def __init__(self, private: Mapping[str, str] | None = None) -> None:
        secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        self._private = {secret: "HIDDEN" for secret in secrets if len(secret) >= _LEAST_SECRET_CHARS}
        self._private |= private or {}
        # These may hold punctuation beside their spaces, which would end any other path.
        folders = [Path.home(), home_folder(), sys.prefix, Path(__file__).parents[2], tempfile.gettempdir()]
        folders += [value for value in os.environ.values() if os.path.isabs(value) and " " in value]
        names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
        with contextlib.suppress(OSError, KeyError):  # a deleted folder, or a user without a name
            names.append(getpass.getuser())
            folders.append(os.getcwd())
        self._folders = sorted({str(each) for each in folders if " " in str(each)}, key=len, reverse=True)
        self._names = dict.fromkeys(names, "NAME")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        text = _replace_words(value, self._private)
        for folder in self._folders:
            text = text.replace(folder, "/folder")
        return _replace_words(_cut_paths(_FILE_URL.sub("", text)), self._names)


def _cut_paths(text: str) -> str:
    pieces, done = [], 0
    while path := _PATH.search(text, done):
        end = _end_of_path(text, path.start(), path.end())
        name = text[path.start() : end].rpartition("/")[2]
        is_program = name.partition(":")[0].endswith(_PROGRAM_SUFFIXES)
        pieces += [text[done : path.start()], name if is_program else "PATH"]
        done = end
    return "".join(pieces) + text[done:]


def _end_of_path(text: str, start: int, least_end: int) -> int:
    """A path may hold spaces. It runs to its clause's last word that has a slash, or with which it exists."""
    if text[start - 1 : start] == text[least_end : least_end + 1] in ("'", '"'):
        return least_end
    clause, end = _CLAUSE.match(text, least_end), least_end
    for word in re.compile(r"\S+").finditer(text, least_end, clause.end() if clause else least_end):
        if "/" in word[0] or os.path.lexists(os.path.expanduser(text[start : word.end()])):
            end = word.end()
    return end


def _replace_words(text: str, replacements: Mapping[str, str]) -> str:
    """Replaces whole words in the same case, so that a user named max leaves "M4 Max" and --max-seqs be."""
    words = sorted(filter(None, replacements), key=len, reverse=True)
    if not words:
        return text
    pattern = rf"(?<![\w.-])(?:{'|'.join(map(re.escape, words))})(?![\w-])"
    return re.sub(pattern, lambda word: replacements[word[0]], text)
