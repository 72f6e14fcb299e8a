"""Turns each model of a server's config into its supervisor and the ServedModel that the routes use."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mlxserve import system
from mlxserve.catalog import ollama
from mlxserve.catalog.locate import locate, locate_with_head
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.files import read_text
from mlxserve.checkpoint.opening import (
    CompatCheckpoint,
    check_draft,
    needs_own_decoder,
    open_draft,
    open_model,
)
from mlxserve.checkpoint.stamp import Stamp, stamp_files
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import RunnerName
from mlxserve.core.wire import Progress
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.settings.request_defaults import request_defaults
from mlxserve.launcher.settings.server_config import ModelEntry
from mlxserve.server.model import ServedModel
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.supervisor.timeouts import Timeouts
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)

# The peak of reading Qwen3's tokenizer is 950 bytes a token on Linux, of which 380 stay.
_CODEC_BYTES_PER_TOKEN = 1120
_LARGE_VOCABULARY = 262_144
"""Assumed for a config that does not give its own."""


def prepare_models(
    entries: Sequence[ModelEntry], share: FrontShare, progress: Callable[[Progress], None]
) -> list[tuple[Supervisor, ServedModel]]:
    """Find or download every model and check its files. No engine starts yet.

    That includes the models that load on demand, so that no request can cause a download.
    """
    settings = {entry.name: _engine_settings(entry, progress) for entry in entries}
    return [_prepare(entry, entries, settings, share) for entry in entries]


def _engine_settings(entry: ModelEntry, progress: Callable[[Progress], None]) -> EngineSettings:
    flags = entry.flags
    flags.ranks()  # a faulty hostfile is refused before a download
    path, head = locate_with_head(entry.model, progress, wants_head=flags.wants_mtp)
    draft = locate(flags.draft_model, progress) if flags.draft_model else None
    return replace(flags.engine_settings(path, draft), mtp_head_path=head)


def _prepare(
    entry: ModelEntry,
    entries: Sequence[ModelEntry],
    settings_by_name: Mapping[str, EngineSettings],
    share: FrontShare,
) -> tuple[Supervisor, ServedModel]:
    settings = settings_by_name[entry.name]
    files = _ModelFiles(entry, settings)
    timeouts = Timeouts() if entry.idle_seconds is None else Timeouts(idle_seconds=entry.idle_seconds)
    sharing = replace(
        settings.sharing,
        name=entry.name,
        home=home_folder(),
        private_ledger=share.private_ledger,
        unloadable=entry.idle_seconds is not None,
    )
    prefix = f"{entry.name}: " if len(entries) > 1 else ""
    pinned = [other for other in entries if other is not entry and other.idle_seconds is None]
    siblings = tuple(settings_by_name[other.name] for other in pinned)
    settings = replace(settings, model_path=files.path, sharing=sharing, pinned_siblings=siblings)
    supervisor = Supervisor(settings, timeouts, prefix, files.first_stamp, files.stamp)
    model = ServedModel(
        entry.name,
        supervisor,
        files.codec,
        files.defaults,
        files.codec_bytes,
        entry.aliases,
        lambda: files.runner,
    )
    return supervisor, model


class _ModelFiles:
    """Checks a model's files at start-up, and reads its codec from them as they are at the time."""

    def __init__(self, entry: ModelEntry, settings: EngineSettings) -> None:
        self._entry, self._settings = entry, settings
        self._template = read_text(entry.flags.chat_template) if entry.flags.chat_template else None
        self.first_stamp = self.stamp()
        self.path, assets = self._open(checks_draft=True)
        if assets.builtin_template and self._template is None:
            logger.info(
                "%s has no chat template, so the built-in one for %s is used.",
                entry.model,
                assets.builtin_template,
            )
        self.defaults = self._defaults(assets)
        self._first_assets = assets if entry.idle_seconds is None else None
        if entry.idle_seconds is not None:
            # Only as a check: the tokenizer stays out of memory until it is asked for.
            self._codec(assets, self.defaults)
            del assets
            gc.collect()
            system.release_freed_memory()

    def stamp(self, before: Stamp = ()) -> Stamp:
        return stamp_files(filter(None, [self._settings.model_path, self._settings.draft_model_path]), before)

    def codec(self) -> TextCodec:
        assets, self._first_assets = self._first_assets, None
        if self.stamp(self.first_stamp) == self.first_stamp:
            return self._codec(assets or self._open(checks_draft=False)[1], self.defaults)
        assets = self._open(checks_draft=True)[1]
        return self._codec(assets, self._defaults(assets))

    def codec_bytes(self) -> int:
        """Return the most memory that reading the codec takes."""
        from mlxserve.sizing.preflight import read_headers  # it brings the gguf package

        settings = self._settings
        config, _ = read_headers(settings.model_path, settings.hf_overrides)
        tokens = (
            config.vocab_size if isinstance(config, ModelConfig) else config.text_values.get("vocab_size")
        )
        size_bytes = _CODEC_BYTES_PER_TOKEN * (tokens if isinstance(tokens, int) else _LARGE_VOCABULARY)
        checks_draft = settings.draft_model_path and self.stamp(self.first_stamp) != self.first_stamp
        return 2 * size_bytes if checks_draft else size_bytes

    def _open(self, checks_draft: bool) -> tuple[Path, TextAssets]:
        settings = self._settings
        checkpoint = open_model(settings.model_path, settings.hf_overrides)
        if settings.draft_model_path and checks_draft:
            if isinstance(checkpoint, CompatCheckpoint):
                raise needs_own_decoder("--draft-model", checkpoint.config)
            check_draft(checkpoint, open_draft(settings.draft_model_path, checkpoint))
        self.runner: RunnerName = "compat" if isinstance(checkpoint, CompatCheckpoint) else "paged"
        return checkpoint.path, checkpoint.text

    def _defaults(self, assets: TextAssets) -> RequestDefaults:
        modelfile = ollama.modelfile(self._entry.model, self._settings.model_path)
        return request_defaults(assets, modelfile, self._entry.flags)

    def _codec(self, assets: TextAssets, defaults: RequestDefaults) -> TextCodec:
        # Its cache of words takes megabytes in every thread, which stay when the tokenizer has gone.
        if resize_cache := getattr(assets.tokenizer.model, "_resize_cache", None):
            resize_cache(0)
        flags = self._entry.flags
        return TextCodec(assets, self._template, flags.reasoning_parser, flags.tool_call_parser, defaults)
