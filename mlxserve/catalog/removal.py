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
    """Delete every copy of a model in its revision. Other quantisations and other commits stay."""
    cache = repo_of(model)
    for snapshot in cache.snapshots_with(model):
        models = models_in(snapshot, "", "hf")
        if same := [each for each in models if each.stem == model.stem]:
            _delete(cache, snapshot, _files_of(same[0], snapshot), is_last=len(same) == len(models))


def _delete(cache: RepoCache, snapshot: Path, names: list[str], is_last: bool) -> None:
    """Delete these files, and with a snapshot's last model all else that was downloaded into it."""
    # Scanned for each snapshot, since a blob goes only with its last link.
    info = scan_cache_dir(cache.folder.parent)
    repo = next((each for each in info.repos if each.repo_path.name == cache.folder.name), None)
    if repo is None:
        raise UserError(
            f"huggingface_hub cannot read {cache.folder}, so it is left alone. Delete it yourself."
        )
    files = {
        file.file_path.relative_to(each.snapshot_path).as_posix(): file
        for each in repo.revisions
        if each.commit_hash == snapshot.name
        for file in each.files
    }
    # Where downloads are links, any other file is the user's own.
    has_links = any(file.file_path.is_symlink() for file in files.values())
    unwanted = [
        file
        for name, file in files.items()
        if name in names
        or (is_last and (file.file_path.is_symlink() or not has_links or file.file_name == "config.json"))
    ]
    if is_whole := len(unwanted) == len(files):
        # Only this repository is searched for the commit, since a duplicate of it has the same one.
        plan = replace(info, repos=frozenset([repo])).delete_revisions(snapshot.name)
    else:
        plan = info.delete_files(*unwanted)
    # A link that the user made may lead to a file of their own.
    folders = (cache.folder.parent.resolve(), cache.folder.resolve())
    blobs = frozenset(each for each in plan.blobs if any(map(each.parent.resolve().is_relative_to, folders)))
    try:
        replace(plan, blobs=blobs).execute()
    except OSError as error:
        raise UserError(f"Cannot delete from {cache.folder}: {error}. Check its permissions.") from None
    if is_whole and snapshot.exists():
        raise UserError(
            f"{cache.folder} could not be deleted. Check its permissions, and that it is no link."
        )


def _files_of(model: LocalModel, snapshot: Path) -> list[str]:
    if model.variant:
        return list(model.variant.parts)
    return [path.name for path in snapshot.iterdir() if ".safetensors" in path.name]
