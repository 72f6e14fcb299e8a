"""Deletes a model from the Hugging Face cache through huggingface_hub, which knows what other files share."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import scan_cache_dir

from mlxserve.catalog.cache import RepoCache
from mlxserve.catalog.local import LocalModel, models_in
from mlxserve.core.errors import UserError


def repo_of(model: LocalModel) -> RepoCache:
    return RepoCache(next(each.parent for each in model.path.parents if each.name == "snapshots"))


def delete_model(model: LocalModel) -> None:
    """Delete every copy of a model in its revision. Other quantisations and other revisions stay."""
    cache = repo_of(model)
    info = scan_cache_dir(cache.folder.parent)
    repo = next((each for each in info.repos if each.repo_path.name == cache.folder.name), None)
    if repo is None:
        raise UserError(
            f"huggingface_hub cannot read {cache.folder}, so it is left alone. Delete it yourself."
        )
    emptied, names = [], set()
    for snapshot in cache.snapshots_with(model):
        models = models_in(snapshot, "", "hf")
        same = [each for each in models if each.stem == model.stem]
        if len(same) == len(models):
            emptied.append(snapshot.name)
        elif same:
            names |= {(snapshot.name, name) for name in _files_of(same[0], snapshot)}
    files = [
        file
        for revision in repo.revisions
        for file in revision.files
        if (revision.commit_hash, file.file_path.relative_to(revision.snapshot_path).as_posix()) in names
    ]
    # Only this repository is searched for the commits, since a duplicate of it has the same ones.
    plans = [info.delete_files(*files), replace(info, repos=frozenset([repo])).delete_revisions(*emptied)]
    folders = (cache.folder.parent.resolve(), cache.folder.resolve())
    for plan in plans:
        # A link that the user made may lead to a file of their own.
        blobs = frozenset(
            each for each in plan.blobs if any(map(each.parent.resolve().is_relative_to, folders))
        )
        try:
            replace(plan, blobs=blobs).execute()
        except OSError as error:
            raise UserError(f"Cannot delete from {cache.folder}: {error}. Check its permissions.") from None
    if any(cache.snapshot(commit).exists() for commit in emptied):
        raise UserError(
            f"{cache.folder} could not be deleted. Check its permissions, and that it is no link."
        )


def _files_of(model: LocalModel, snapshot: Path) -> list[str]:
    if model.variant:
        return list(model.variant.parts)
    return [path.name for path in snapshot.iterdir() if ".safetensors" in path.name]
