"""Prepares each model that `list` shows for a server that offers them all on demand."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlxserve import system
from mlxserve.catalog.listing import aliases_of, answers_to, local_models, named_quantization
from mlxserve.catalog.local import LocalModel
from mlxserve.catalog.locate import cached_head
from mlxserve.core.errors import UserError
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.models import ModelFiles, PreparedModel, assemble
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.server_config import ModelEntry
from mlxserve.server.registry import plain_name


class LibraryScan(NamedTuple):
    """Holds what one look at the disk found."""

    models: list[PreparedModel]
    problems: dict[str, str]
    """Why each of the others cannot run."""


class ModelLibrary:
    """Looks at the disk, and reads the headers only of what is new. One thread at a time may use it."""

    def __init__(self, share: FrontShare) -> None:
        self._share = share
        self._seen: dict[str, tuple[object, PreparedModel | str]] = {}

    def scan(self, flags: ServerFlags, taken: Collection[str]) -> LibraryScan:
        """The `taken` names belong to models that the user has set up, which hide the library's."""
        flags, hidden = flags.for_library(), set(map(plain_name, taken))
        found = {name: model for name, model in local_models().items() if plain_name(name) not in hidden}
        seen: dict[str, tuple[object, PreparedModel | str]] = {}
        has_read = False
        for name, model in found.items():
            head = next(filter(None, map(cached_head, aliases_of(model))), None) if flags.wants_mtp else None
            version = (model, head, _modified_ns(model), flags.of_a_model())
            old_version, outcome = self._seen.get(name, (None, ""))
            if version != old_version:
                previous = outcome if isinstance(outcome, PreparedModel) else None
                outcome, has_read = self._prepare(name, model, head, flags, previous), True
            seen[name] = version, outcome
        self._seen = seen
        if has_read:
            system.release_freed_memory()
        models = {name: each for name, (_, each) in seen.items() if isinstance(each, PreparedModel)}
        # A repository's name stands for its GGUF file only while it has one.
        counts = Counter(short for name in models for short in set(answers_to(found[name])))
        for name, prepared in models.items():
            prepared.model.short_names = [each for each in answers_to(found[name]) if counts[each] == 1]
        problems = {name: each for name, (_, each) in seen.items() if isinstance(each, str)}
        return LibraryScan(list(models.values()), problems)

    def _prepare(
        self,
        name: str,
        model: LocalModel,
        head: Path | None,
        flags: ServerFlags,
        previous: PreparedModel | None,
    ) -> PreparedModel | str:
        if model.problem:
            return model.problem
        try:
            settings = replace(flags.engine_settings(model.path), mtp_head_path=head)
            files = ModelFiles(ModelEntry(name, name, flags, flags.idle_seconds), settings)
        except UserError as error:
            return str(error)
        if settings.max_model_len:  # one value stands for all, and some have less
            files.settings = replace(settings, max_model_len=files.description.context_tokens)
        if quantization := named_quantization(model):
            files.description = replace(files.description, quantization=quantization)
        return assemble(files, self._share, previous, is_alone=False, joins_late=True)


def _modified_ns(model: LocalModel) -> int:
    """A file may be written to for long after it has its size, and a folder's config may be mended."""
    try:
        paths = [model.path, *model.path.iterdir()] if model.path.is_dir() else [model.path]
        paths += [model.path.parent] if model.variant else []  # an mmproj file may come later
        paths += [model.manifest] if model.manifest else []
        return max(path.lstat().st_mtime_ns for path in paths)
    except OSError:
        return 0
