"""`run` and `serve`: find the models, start the server, then chat or wait."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import NoReturn

from mlxserve import system
from mlxserve.catalog import ollama
from mlxserve.catalog.locate import locate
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
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import memory_limit_bytes
from mlxserve.core.settings import EngineSettings
from mlxserve.core.units import format_size, parse_size
from mlxserve.core.wire import Progress
from mlxserve.launcher import logs
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.http_server import access_to, listen, local_url, raise_open_file_limit
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.retention import sweeping
from mlxserve.launcher.server_thread import ServerThread
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.keys import refuse_empty_variable
from mlxserve.launcher.settings.request_defaults import request_defaults
from mlxserve.launcher.settings.server_config import ModelEntry, ServerConfig, named_models
from mlxserve.launcher.summary import startup_summary
from mlxserve.server.model import ServedModel
from mlxserve.supervisor.process import describe_device
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.supervisor.timeouts import Timeouts
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)

# The peak of reading Qwen3's tokenizer is 950 bytes a token on Linux, of which 380 stay.
_CODEC_BYTES_PER_TOKEN = 1120
_LARGE_VOCABULARY = 262_144
"""Assumed for a config that does not give its own."""


def default_model(is_gpu: bool, limit_bytes: int) -> str:
    table = tomllib.loads(resources.files("mlxserve.configs").joinpath("defaults.toml").read_text("utf-8"))
    candidates = table["gpu" if is_gpu else "cpu"]
    for candidate in candidates:
        if parse_size(candidate["needs"]) <= limit_bytes:
            return str(candidate["model"])
    raise UserError(
        f"No default model fits in {format_size(limit_bytes)}; the smallest needs {candidates[-1]['needs']}. "
        "Name a smaller one, as in `mlxserve run HuggingFaceTB/SmolLM2-135M-Instruct`."
    )


def run_server(lineup: ServerConfig, with_chat: bool) -> int:
    """Returns the exit status. A lineup without models gets the default one."""
    logs.log_to_terminal(in_background=True)
    try:
        return _serve(lineup, with_chat)
    finally:
        logs.flush()


def _serve(lineup: ServerConfig, with_chat: bool) -> int:
    flags = lineup.flags
    refuse_empty_variable(flags.api_key)
    if flags.log_file:
        logs.check_log_file(flags.log_file)
        if not logs.log_to_file(flags.log_file):
            raise UserError(f"Cannot write {flags.log_file}. Give --log-file another path.")
    all_flags = [flags, *(choice.flags for choice in lineup.models)]
    for notice in dict.fromkeys(notice for each in all_flags for notice in each.notices()):
        logger.info("%s", notice)
    for warning in dict.fromkeys([*lineup.warnings, *(w for each in all_flags for w in each.warnings())]):
        logger.warning("%s", warning)
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, _terminate)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(flags.host, flags.port))
        cleanup.enter_context(sweeping(home_folder()))
        url, access = local_url(listener), access_to(listener, flags)
        share = cleanup.enter_context(FrontShare(home_folder(), url, flags.memory()))
        with ProgressDisplay() as progress:
            choices = lineup.models or named_models([_choose_default(flags)], flags)
            # Even for a model that loads on demand: no request may cause a download.
            settings = {choice.name: _engine_settings(choice, progress) for choice in choices}
            prepared = [_prepare(choice, choices, settings, share) for choice in choices]
            server = ServerThread(prepared, share, listener, access, progress)
            cleanup.callback(server.stop)
            server.wait_until_ready()
        with contextlib.suppress(KeyboardInterrupt), _draining_at_sigterm(server, flags.shutdown_timeout):
            infos = {model.name: (model.engine.info, model.defaults) for _, model in prepared}
            summary = startup_summary(infos, url)
            logs.flush()
            if with_chat:
                key = next(iter(access.api_keys), None)
                log_path = flags.log_file or home_folder() / "server.log"
                return _chat(url, choices[0].name, key, log_path, summary)
            logs.write_line(logs.printable(summary), sys.stdout)
            server.wait_for_failure()
    return 0


def _engine_settings(choice: ModelEntry, progress: Callable[[Progress], None]) -> EngineSettings:
    choice.flags.ranks()  # a faulty hostfile is refused before a download
    path, draft = locate(choice.model, progress), choice.flags.draft_model
    return choice.flags.engine_settings(path, locate(draft, progress) if draft else None)


def _prepare(
    choice: ModelEntry,
    choices: Sequence[ModelEntry],
    settings_by_name: Mapping[str, EngineSettings],
    share: FrontShare,
) -> tuple[Supervisor, ServedModel]:
    settings = settings_by_name[choice.name]
    files = _ModelFiles(choice, settings)
    patience = Timeouts() if choice.idle_seconds is None else Timeouts(idle_seconds=choice.idle_seconds)
    sharing = replace(
        settings.sharing,
        name=choice.name,
        home=home_folder(),
        private_ledger=share.private_ledger,
        unloadable=choice.idle_seconds is not None,
    )
    prefix = f"{choice.name}: " if len(choices) > 1 else ""
    pinned = [other for other in choices if other is not choice and other.idle_seconds is None]
    siblings = tuple(settings_by_name[other.name] for other in pinned)
    settings = replace(settings, model_path=files.path, sharing=sharing, pinned_siblings=siblings)
    supervisor = Supervisor(settings, patience, prefix, files.first_stamp, files.stamp)
    model = ServedModel(
        choice.name, supervisor, files.codec, files.defaults, files.codec_bytes, choice.aliases
    )
    return supervisor, model


class _ModelFiles:
    """Checks a model's files at start-up, and reads its codec from them as they are at the time."""

    def __init__(self, choice: ModelEntry, settings: EngineSettings) -> None:
        self._choice, self._settings = choice, settings
        self._template = read_text(choice.flags.chat_template) if choice.flags.chat_template else None
        self.first_stamp = self.stamp()
        self.path, assets = self._open(checks_draft=True)
        self.defaults = self._defaults(assets)
        self._first_assets = assets if choice.idle_seconds is None else None
        if choice.idle_seconds is not None:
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
            check_draft(checkpoint, open_draft(settings.draft_model_path))
        return checkpoint.path, checkpoint.text

    def _defaults(self, assets: TextAssets) -> RequestDefaults:
        modelfile = ollama.modelfile(self._choice.model, self._settings.model_path)
        return request_defaults(assets, modelfile, self._choice.flags)

    def _codec(self, assets: TextAssets, defaults: RequestDefaults) -> TextCodec:
        # Its cache of words takes megabytes in every thread, which stay when the tokenizer has gone.
        if resize_cache := getattr(assets.tokenizer.model, "_resize_cache", None):
            resize_cache(0)
        flags = self._choice.flags
        return TextCodec(assets, self._template, flags.reasoning_parser, flags.tool_call_parser, defaults)


class _Terminated(SystemExit):
    pass


def _terminate(signal_number: int, frame: object) -> NoReturn:
    raise _Terminated(0)


@contextlib.contextmanager
def _draining_at_sigterm(server: ServerThread, seconds: float) -> Iterator[None]:
    """A second signal cuts the wait short."""
    try:
        yield
    except _Terminated:
        logger.info("Stopping. Open requests have %g s to finish (--shutdown-timeout).", seconds)
        server.drain(seconds)


def _choose_default(flags: ServerFlags) -> str:
    device = asyncio.run(describe_device())
    model = default_model(device.is_gpu, memory_limit_bytes(device.limit_bytes, flags.memory()))
    logger.info("No model named: taking %s, the best default for this %s.", model, device.name)
    return model


def _chat(url: str, name: str, api_key: str | None, log_path: Path, summary: str) -> int:
    from mlxserve.cli.chat.app import run_chat

    where = log_path if logs.log_to_file(log_path) else f"off, because {log_path} cannot be written"
    print(logs.printable(f"{summary}\n{'Log':<10}{where}\n"), flush=True)
    return run_chat(url, name, home_folder(), api_key)
