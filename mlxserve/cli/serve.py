"""`run` and `serve`: find the models, start the server, then chat or wait."""

import asyncio
import contextlib
import functools
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mlxserve.catalog import ollama
from mlxserve.catalog.locate import locate
from mlxserve.checkpoint.draft import check_draft
from mlxserve.checkpoint.files import read_text
from mlxserve.checkpoint.foreign.checkpoint import (
    ForeignCheckpoint,
    needs_own_decoder,
    open_draft,
    open_model,
)
from mlxserve.checkpoint.text_assets import TextAssets
from mlxserve.cli import logs
from mlxserve.cli.defaults import default_model
from mlxserve.cli.flags import ServerFlags
from mlxserve.cli.front_share import FrontShare
from mlxserve.cli.home import home_folder
from mlxserve.cli.keys import refuse_empty_variable
from mlxserve.cli.lineup import Lineup, ModelChoice, named_models
from mlxserve.cli.listener import access_to, listen, local_url, raise_open_file_limit
from mlxserve.cli.progress import ProgressDisplay
from mlxserve.cli.request_defaults import request_defaults
from mlxserve.cli.retention import sweeping
from mlxserve.cli.server_thread import ServerThread
from mlxserve.cli.summary import startup_summary
from mlxserve.core.budget import memory_limit_bytes
from mlxserve.core.errors import EngineUnavailableError, UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.wire import Progress
from mlxserve.supervisor.patience import Patience
from mlxserve.supervisor.process import describe_device
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)


def serve_lineup(lineup: Lineup, with_chat: bool) -> int:
    """Returns the exit status. A lineup without models gets the default one."""
    logs.log_to_terminal()
    flags = lineup.flags
    refuse_empty_variable(flags.api_key)
    if flags.log_file:
        logs.check_log_file(flags.log_file)
        if not logs.log_to_file(flags.log_file):
            raise UserError(f"Cannot write {flags.log_file}. Give --log-file another path.")
    all_flags = [flags, *(choice.flags for choice in lineup.models)]
    for notice in dict.fromkeys(notice for each in all_flags for notice in each.notices()):
        logger.info("%s", notice)
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, _terminate)
    # Where torch is installed, transformers' template code would import it, at a cost of hundreds of MiB.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(flags.host, flags.port))
        cleanup.enter_context(sweeping(home_folder()))
        url, access = local_url(listener), access_to(listener, flags)
        share = cleanup.enter_context(FrontShare(home_folder(), url, flags.memory().limit_bytes))
        with ProgressDisplay() as progress:
            choices = lineup.models or named_models([_choose_default(flags)], flags)
            # Even for a model that loads on demand: no request may cause a download.
            settings = {choice.name: _engine_settings(choice, progress) for choice in choices}
            prepared = {choice.name: _prepare(choice, choices, settings) for choice in choices}
            server = ServerThread(prepared, share.snapshot, listener, access, progress)
            cleanup.callback(server.stop)
            server.wait_until_ready()
        with contextlib.suppress(KeyboardInterrupt), _draining_at_sigterm(server, flags.shutdown_timeout):
            infos = {
                name: (supervisor.info, defaults) for name, (supervisor, _, defaults) in prepared.items()
            }
            print(logs.printable(startup_summary(infos, url)), flush=True)
            if with_chat:
                key = next(iter(access.api_keys), None)
                return _chat(url, choices[0].name, key, flags.log_file or home_folder() / "server.log")
            server.wait_for_failure()
    return 0


def _engine_settings(choice: ModelChoice, progress: Callable[[Progress], None]) -> EngineSettings:
    choice.flags.ranks()  # a faulty hostfile is refused before a download
    path, draft = locate(choice.model, progress), choice.flags.draft_model
    return choice.flags.engine_settings(path, locate(draft, progress) if draft else None)


def _prepare(
    choice: ModelChoice, choices: Sequence[ModelChoice], settings_by_name: Mapping[str, EngineSettings]
) -> tuple[Supervisor, Callable[[], TextCodec], RequestDefaults]:
    flags = choice.flags
    template = read_text(flags.chat_template) if flags.chat_template else None
    settings = settings_by_name[choice.name]
    checkpoint = open_model(settings.model_path)
    if settings.draft_model_path:
        if isinstance(checkpoint, ForeignCheckpoint):
            raise needs_own_decoder("--draft-model", checkpoint.config)
        check_draft(checkpoint, open_draft(settings.draft_model_path))
    defaults = request_defaults(checkpoint.text, ollama.modelfile(choice.model, settings.model_path), flags)

    def codec_for(assets: TextAssets) -> TextCodec:
        return TextCodec(assets, template, flags.reasoning_parser, flags.tool_call_parser, defaults)

    make_codec = functools.partial(codec_for, checkpoint.text)
    patience = Patience()
    if choice.idle_seconds is not None:
        make_codec()  # only as a check: the tokenizer stays out of memory until it is asked for
        make_codec = functools.partial(_reread_codec, choice.name, checkpoint.path, codec_for)
        patience = Patience(idle_seconds=choice.idle_seconds)
    sharing = replace(
        settings.sharing, name=choice.name, home=home_folder(), unloadable=choice.idle_seconds is not None
    )
    prefix = f"{choice.name}: " if len(choices) > 1 else ""
    pinned = [other for other in choices if other is not choice and other.idle_seconds is None]
    siblings = tuple(settings_by_name[other.name] for other in pinned)
    settings = replace(settings, model_path=checkpoint.path, sharing=sharing, pinned_siblings=siblings)
    return Supervisor(settings, patience, prefix), make_codec, defaults


def _reread_codec(name: str, path: Path, codec_for: Callable[[TextAssets], TextCodec]) -> TextCodec:
    try:
        return codec_for(open_model(path).text)
    except UserError as error:
        raise EngineUnavailableError(f"{name} could not be loaded. {error}") from None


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


def _chat(url: str, name: str, api_key: str | None, log_path: Path) -> int:
    from mlxserve.cli.chat.app import run_chat

    where = log_path if logs.log_to_file(log_path) else f"off, because {log_path} cannot be written"
    print(logs.printable(f"{'Log':<10}{where}\n"))
    return run_chat(url, name, home_folder(), api_key)
