"""The Hugging Face cache, in the layout that other tools share.

models--OWNER--NAME/
    blobs/DIGEST                a file's contents; DIGEST.incomplete while it downloads
    snapshots/COMMIT/PATH       a link to a blob
    refs/main                   a commit
"""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from mlxserve.catalog.local import LocalModel, entries, models_in

_PREFIX = "models--"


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

    def set_main(self, commit: str) -> None:
        if self._refs().get("main") != commit:
            draft = self.folder / "refs" / f".main.{os.getpid()}"
            draft.parent.mkdir(exist_ok=True)
            draft.write_text(commit)
            draft.replace(draft.with_name("main"))

    def models(self) -> list[LocalModel]:
        """The newest complete copy of each, or else the newest incomplete one."""
        found = [model for folder in self._snapshots() for model in models_in(folder, self.repo_id, "hf")]
        best: dict[str | None, LocalModel] = {}
        for model in sorted(found, key=lambda model: model.problem is not None):
            best.setdefault(model.variant.stem if model.variant else None, model)
        return sorted(best.values(), key=lambda model: model.name)

    def _snapshots(self) -> list[Path]:
        # Earlier commits count, since pulling one quantisation moves main away from the others. Other
        # branches do not: they are other models.
        refs = self._refs()
        main = refs.get("main")
        folders = [
            folder
            for folder in entries(self.folder / "snapshots")
            if folder.name == main or folder.name not in refs.values()
        ]
        return sorted(folders, key=lambda folder: (folder.name == main, folder.lstat().st_mtime))[::-1]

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
    """The hub ignores letter case in ids, so a copy under another spelling is the same model."""
    exact = RepoCache(Path(constants.HF_HUB_CACHE).absolute() / (_PREFIX + repo_id.replace("/", "--")))
    if os.path.isdir(exact.folder):
        return exact
    return next((repo for repo in cached_repos() if repo.repo_id.casefold() == repo_id.casefold()), exact)
