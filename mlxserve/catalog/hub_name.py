"""Reads the ways in which MODEL can name something on Hugging Face: an id, an alias or an address."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from mlxserve.catalog.aliases import alias_target
from mlxserve.core.errors import UserError

MAIN = "main"

_ID = r"(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_HOST = r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)"
# A pull request is the one revision whose slashes an address does not escape.
_REVISION_IN_ADDRESS = r"(?P<revision>refs/pr/\d+|[^/:?#]+)"
_FORMS = tuple(
    re.compile(form, re.A)
    for form in (
        rf"{_HOST}{_ID}(?:/(?P<view>tree|commit|blob|resolve)/{_REVISION_IN_ADDRESS}(?:/(?P<path>[^:?#]*))?)?"
        r"/?(?::(?P<tag>[^@]+)|[?#].*)?",
        rf"(?i:hf)://(?:models/)?{_ID}(?:@{_REVISION_IN_ADDRESS})?(?:/(?P<path>[^:@]*))?(?::(?P<tag>[^@]+))?",
        rf"{_HOST}?{_ID}@(?P<revision>[^:]*):(?P<tag>.+)",
        rf"(?:{_HOST}|(?i:hf)://)?{_ID}(?::(?P<tag>[^@]+))?(?:@(?P<revision>[^:]*))?",
    )
)
_INVALID_ID = re.compile(r"\.\.|--|(\.gguf|\.git|[.-])$|[.-]/")
# A revision becomes a file's path in the cache.
_REVISION = re.compile(r"\w[\w.+=,-]{0,127}(?:/\w[\w.+=,-]{0,127}){0,4}", re.A)


@dataclass(frozen=True)
class HubName:
    repo_id: str
    tag: str | None = None
    """A GGUF quantisation, or a GGUF file's path."""
    revision: str | None = None
    """A branch, a Git tag or a commit. None means the main branch."""

    def __post_init__(self) -> None:
        if self.revision is not None and not _REVISION.fullmatch(self.revision):
            raise UserError(
                f"{self.revision!r} is not a revision. Name a branch, a tag or a commit, as in "
                f"{self.repo_id}@{MAIN}."
            )

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo_id + revision + (f":{self.tag}" if self.tag else "")


def parse_hub_name(name: str) -> HubName | None:
    """Returns None if `name` cannot be on the hub. The network is not asked whether it is there."""
    alias, at, rest = name.partition("@")
    name = (alias_target(alias) or alias) + at + rest
    match = next(filter(None, (form.fullmatch(name) for form in _FORMS)), None)
    if match is None or _INVALID_ID.search(match["id"]):
        return None
    parts = match.groupdict()
    path = unquote(parts.get("path") or "").strip("/")
    if parts.get("view") in ("blob", "resolve") and not path.lower().endswith(".gguf"):
        path = path.rpartition("/")[0]
    revision = parts["revision"] and unquote(parts["revision"])
    return HubName(parts["id"], parts["tag"] or path or None, revision)
