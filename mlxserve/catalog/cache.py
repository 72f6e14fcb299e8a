"""Reads and writes the Hugging Face cache, in the layout that other tools share.

models--OWNER--NAME/
    blobs/DIGEST                a file's contents; DIGEST.incomplete while it downloads
    snapshots/COMMIT/PATH       a link to a blob
    refs/REVISION               the commit of main, of another branch or of a tag
    refs/COMMIT                 that commit itself, if it came as a revision other than main
    .no_exist/COMMIT/NAME       an empty file: the repository has no such file or quantisation
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from mlxserve.catalog.hub_name import MAIN
from mlxserve.catalog.local import LocalModel, entries, models_in
from mlxserve.core.files import atomic_write

_PREFIX = "models--"
_COMMIT = re.compile(r"[0-9a-f]{7,64}")


@dataclass(frozen=True)
class RepoCache:
    folder: Path

    @property
    def repo_id(self) -> str:
        return self.folder.name.removeprefix(_PREFIX).replace("--", "/")

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest

    def partial(self, digest: str) -> Path:
        return self.blob(f"{digest}.incomplete")

    def lock(self, digest: str) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{digest}.lock"

    def link(self, digest: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            target.symlink_to(os.path.relpath(self.blob(digest), target.parent))
        except OSError:  # exFAT and some network drives have no links
            self.blob(digest).replace(target)

    def begin(self, revision: str, commit: str) -> None:
        """Records whose snapshot is about to be filled. A revision keeps its old one until `set_ref`."""
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        refs, present = self._refs(), {folder.name for folder in entries(self.folder / "snapshots")}
        # Once main has a ref, a snapshot that no ref names passes for an earlier commit of main.
        if revision != MAIN:
            not_main = present & {commit, refs.get(revision)}
        else:
            not_main = set() if MAIN in refs else present - {commit, *refs.values()}
        for each in not_main:
            self.set_ref(each, each)
        if revision not in refs:
            self.set_ref(revision, commit)

    def set_ref(self, revision: str, commit: str) -> None:
        if self._refs().get(revision) != commit:
            ref = self.folder / "refs" / revision
            ref.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(ref, mode=0o666) as file:  # several users may share the hub's cache
                file.write(commit.encode())

    def record_absent(self, commit: str, tag: str) -> None:
        """Remembers that the hub lacks a quantisation, so that its stand-in starts without the network."""
        folder = self.folder / ".no_exist" / commit
        folder.mkdir(parents=True, exist_ok=True)
        (folder / tag.upper()).touch()

    def is_absent(self, model: LocalModel, tag: str) -> bool:
        """Tells whether the commit that `model` came from is known to lack this quantisation."""
        commit = model.path.relative_to(self.folder / "snapshots").parts[0]
        return (self.folder / ".no_exist" / commit / tag.upper()).exists()

    def revisions(self) -> list[str]:
        """Returns main, then one name for each other snapshot: a branch or a tag, or else its commit."""
        refs = self._refs()
        named = sorted(name for name, commit in refs.items() if name not in (MAIN, commit))
        of_main = {folder.name for folder in self._snapshots(MAIN)} - refs.keys()
        commits = {folder.name for folder in entries(self.folder / "snapshots")}
        return [MAIN, *named, *sorted(commits - of_main - {refs[name] for name in named})]

    def models(self, revision: str = MAIN) -> list[LocalModel]:
        """Returns the newest complete copy of each model of a revision, or else an incomplete one."""
        name = self.repo_id if revision == MAIN else f"{self.repo_id}@{revision}"
        found = [model for folder in self._snapshots(revision) for model in models_in(folder, name, "hf")]
        best: dict[str | None, LocalModel] = {}
        for model in sorted(found, key=lambda model: model.problem is not None):
            best.setdefault(model.stem, model)
        return sorted(best.values(), key=lambda model: model.name)

    def snapshots_with(self, model: LocalModel) -> list[Path]:
        """Returns the snapshots of the revision that a model is listed under."""
        return self._snapshots(
            next(each for each in self.revisions() if model.path in (m.path for m in self.models(each)))
        )

    def _snapshots(self, revision: str) -> list[Path]:
        refs, folders = self._refs(), entries(self.folder / "snapshots")
        commit = refs.get(revision)
        if commit is None:
            matches = [each for each in folders if each.name.startswith(revision)]
            return matches if _COMMIT.fullmatch(revision) and len(matches) == 1 else []
        current = [folder for folder in folders if folder.name == commit]
        if revision != MAIN:
            return current
        # Earlier commits of main count, since pulling one quantisation moves main away from the others.
        earlier = [folder for folder in folders if folder.name not in refs.values()]
        return current + sorted(earlier, key=lambda folder: folder.lstat().st_mtime, reverse=True)

    def _refs(self) -> dict[str, str]:
        refs = {}
        for path in (self.folder / "refs").rglob("[!.]*"):
            try:
                refs[path.relative_to(self.folder / "refs").as_posix()] = path.read_text().strip()
            except (OSError, ValueError):
                continue
        return refs


def cached_repos() -> list[RepoCache]:
    return [
        RepoCache(path) for path in entries(Path(constants.HF_HUB_CACHE)) if path.name.startswith(_PREFIX)
    ]


def repo_cache(repo_id: str) -> RepoCache:
    """Find a repository's folder, under any letter case, which the hub ignores in ids."""
    exact = RepoCache(Path(constants.HF_HUB_CACHE).absolute() / (_PREFIX + repo_id.replace("/", "--")))
    if os.path.isdir(exact.folder):
        return exact
    return next((repo for repo in cached_repos() if repo.repo_id.casefold() == repo_id.casefold()), exact)
