"""Turns each model of a server's config into its supervisor and the ServedModel that the routes use."""

import gc
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlxserve import system
from mlxserve.catalog import ollama
from mlxserve.catalog.locate import locate, locate_with_head
from mlxserve.checkpoint.adapter import read_adapter
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.files import read_text
from mlxserve.checkpoint.opening import (
    check_draft,
    needs_own_decoder,
    open_draft,
    open_model,
)
from mlxserve.checkpoint.stamp import Stamp, stamp_files
from mlxserve.checkpoint.text.assets import TextAssets, TextSummary
from mlxserve.checkpoint.vision.opening import find_tower
from mlxserve.core.settings import EngineSettings
from mlxserve.core.wire import Progress
from mlxserve.launcher.description import describe
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.request_defaults import request_defaults
from mlxserve.launcher.settings.server_config import ModelEntry
from mlxserve.server.model import ServedModel
from mlxserve.sizing.preflight import read_headers
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.supervisor.timeouts import Timeouts
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)

# The peak of reading Qwen3's tokenizer is 950 bytes a token on Linux, of which 380 stay.
_CODEC_BYTES_PER_TOKEN = 1120
_LARGE_VOCABULARY = 262_144
"""Assumed for a config that does not give its own."""


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """Holds all that the server has of one model. No engine runs until its supervisor does."""

    entry: ModelEntry
    settings: EngineSettings
    supervisor: Supervisor
    model: ServedModel
    template: str | None
    """The text of its --chat-template."""

    def is_made_from(self, entry: ModelEntry) -> bool:
        def facts(each: ModelEntry) -> tuple[object, ...]:
            return each.model, each.aliases, each.idle_seconds, each.flags.of_a_model()

        return facts(entry) == facts(self.entry) and _read_template(entry.flags) == self.template


def on_absent_disks(entries: Sequence[ModelEntry]) -> dict[str, str]:
    """Say, by name, which on-demand models lack even the folder above them. They must not stop the others."""
    return {
        name: f"{path.parent} is missing. Connect its disk, or mend the path."
        for entry in entries
        if entry.idle_seconds is not None and (len(entries) > 1 or entry.flags.library)
        if (path := Path(os.path.expanduser(entry.model))).is_absolute() and not os.path.isdir(path.parent)
        for name in (entry.name, *entry.aliases)
    }


def prepare_models(
    entries: Sequence[ModelEntry],
    share: FrontShare,
    progress: Callable[[Progress], None],
    running: Mapping[str, PreparedModel] | None = None,
) -> list[PreparedModel]:
    """Find or download every model and check its files, so that no request can cause a download.

    A server that is `running` these models, by name, keeps what has not changed of each.
    """
    is_alone = len(entries) == 1 and not entries[0].flags.library
    absent = on_absent_disks(entries)
    for name, problem in absent.items():
        logger.warning("%s is not offered for now: %s", name, problem)
    entries = [entry for entry in entries if entry.name not in absent]
    kept = {e.name: old for e in entries if running and (old := running.get(e.name)) and old.is_made_from(e)}
    settings = {entry.name: _engine_settings(entry, progress) for entry in entries if entry.name not in kept}
    prepared = []
    for entry in entries:
        if entry.name in kept:
            prepared.append(kept[entry.name])
            continue
        files = ModelFiles(entry, settings[entry.name])
        files.check()
        previous = running.get(entry.name) if running else None
        prepared.append(assemble(files, share, previous, is_alone=is_alone, joins_late=running is not None))
    return prepared


def _engine_settings(entry: ModelEntry, progress: Callable[[Progress], None]) -> EngineSettings:
    flags = entry.flags
    flags.ranks()  # a faulty hostfile is refused before a download
    path, head = locate_with_head(entry.model, progress, wants_head=flags.wants_mtp)
    draft = locate(flags.draft_model, progress) if flags.draft_model else None
    return replace(flags.engine_settings(path, draft), mtp_head_path=head)


def assemble(
    files: "ModelFiles",
    share: FrontShare,
    previous: PreparedModel | None,
    *,
    is_alone: bool,
    joins_late: bool,
) -> PreparedModel:
    """The `previous` model of this name hands on its engine, if only what the front does has changed."""
    entry = files.entry
    sharing = replace(
        files.settings.sharing,
        name=entry.name,
        home=home_folder(),
        private_ledger=share.private_ledger,
        unloadable=entry.idle_seconds is not None,
    )
    settings = replace(files.settings, sharing=sharing)
    if previous and (previous.settings, previous.entry.idle_seconds) == (settings, entry.idle_seconds):
        supervisor = previous.supervisor
    else:
        timeouts = Timeouts() if entry.idle_seconds is None else Timeouts(idle_seconds=entry.idle_seconds)
        prefix = "" if is_alone else f"{entry.name}: "
        supervisor = Supervisor(settings, timeouts, prefix, files.checked_stamp, files.stamp, joins_late)
    model = ServedModel(
        entry.name,
        supervisor,
        files.codec,
        files.defaults,
        files.codec_bytes,
        entry.aliases,
        lambda: files.description,
    )
    return PreparedModel(entry, settings, supervisor, model, files.template)


def _read_template(flags: ServerFlags) -> str | None:
    return read_text(flags.chat_template) if flags.chat_template else None


class ModelFiles:
    """Describes a model by its headers, and reads its codec from its files as they are at the time."""

    def __init__(self, entry: ModelEntry, settings: EngineSettings) -> None:
        self.entry, self.settings = entry, settings
        self.template = _read_template(entry.flags)
        self.description, text = describe(settings, entry.flags)
        self.defaults = self._defaults(text)
        self.checked_stamp: Stamp = ()
        """The version of the files that `check` has read, if it was called."""
        self._first_assets: TextAssets | None = None

    def check(self) -> None:
        """Read all but the weights, so that a fault shows before the server starts."""
        self.checked_stamp = self.stamp()
        path, assets = self._open(checks_all=True)
        self.settings = replace(self.settings, model_path=path)
        if assets.builtin_template and self.template is None:
            logger.info(
                "%s has no chat template, so the built-in one for %s is used.",
                self.entry.model,
                assets.builtin_template,
            )
        if self.entry.idle_seconds is None:
            self._first_assets = assets
            return
        # The tokenizer stays out of memory until it is asked for.
        self._codec(assets)
        del assets
        gc.collect()
        system.release_freed_memory()

    def stamp(self, before: Stamp = ()) -> Stamp:
        settings = self.settings
        paths = (settings.model_path, settings.draft_model_path, settings.adapter_path, settings.mmproj_path)
        return stamp_files(filter(None, paths), before)

    def codec(self) -> TextCodec:
        assets, self._first_assets = self._first_assets, None
        if self._is_as_checked():
            return self._codec(assets or self._open(checks_all=False)[1])
        assets = self._open(checks_all=True)[1]
        self.description, _ = describe(self.settings, self.entry.flags)
        return self._codec(assets, self._defaults(assets))

    def _is_as_checked(self) -> bool:
        return bool(self.checked_stamp) and self.stamp(self.checked_stamp) == self.checked_stamp

    def codec_bytes(self) -> int:
        """Return the most memory that reading the codec takes."""
        config, _ = read_headers(self.settings.model_path, self.settings.hf_overrides)
        tokens = (
            config.text_values.get("vocab_size") if isinstance(config, CompatConfig) else config.vocab_size
        )
        size_bytes = _CODEC_BYTES_PER_TOKEN * (tokens if isinstance(tokens, int) else _LARGE_VOCABULARY)
        return 2 * size_bytes if self.settings.draft_model_path and not self._is_as_checked() else size_bytes

    def _open(self, checks_all: bool) -> tuple[Path, TextAssets]:
        settings = self.settings
        checkpoint = open_model(settings.model_path, settings.hf_overrides)
        if settings.adapter_path and checks_all:
            read_adapter(settings.adapter_path)
        if settings.draft_model_path and checks_all:
            if not isinstance(checkpoint, Checkpoint):
                raise needs_own_decoder("--draft-model", checkpoint.config)
            check_draft(checkpoint, open_draft(settings.draft_model_path, checkpoint))
        tower = find_tower(settings, checkpoint.config)
        return checkpoint.path, replace(
            checkpoint.text, images=tower.config.images
        ) if tower else checkpoint.text

    def _defaults(self, text: TextAssets | TextSummary) -> RequestDefaults:
        return request_defaults(
            text, ollama.modelfile(self.entry.model, self.settings.model_path), self.entry.flags
        )

    def _codec(self, assets: TextAssets, defaults: RequestDefaults | None = None) -> TextCodec:
        # Its cache of words takes megabytes in every thread, which stay when the tokenizer has gone.
        if resize_cache := getattr(assets.tokenizer.model, "_resize_cache", None):
            resize_cache(0)
        flags, defaults = self.entry.flags, defaults or self.defaults
        return TextCodec(assets, self.template, flags.reasoning_parser, flags.tool_call_parser, defaults)
