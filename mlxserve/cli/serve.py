"""`run` and `serve`: find the model, start the service, then chat or wait."""

import asyncio
import contextlib
import functools
import logging
import signal
from typing import NoReturn

from mlxserve.catalog.locate import locate
from mlxserve.checkpoint.files import read_text
from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.cli import logs
from mlxserve.cli.defaults import default_model
from mlxserve.cli.flags import ServerFlags
from mlxserve.cli.home import home_folder
from mlxserve.cli.listener import listen, local_url, raise_open_file_limit
from mlxserve.cli.progress import ProgressDisplay
from mlxserve.cli.service import Service
from mlxserve.cli.summary import startup_summary
from mlxserve.core.budget import memory_limit_bytes
from mlxserve.supervisor.process import describe_device
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.text.codec import TextCodec

logger = logging.getLogger(__name__)


def serve_model(model: str | None, flags: ServerFlags, with_chat: bool) -> int:
    """Returns the exit status."""
    logs.log_to_terminal()
    flags.check()
    template = read_text(flags.chat_template) if flags.chat_template else None
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, _terminate)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(flags.host, flags.port))
        url = local_url(listener)
        with ProgressDisplay() as progress:
            model = _choose_default(flags) if model is None else model
            name = flags.served_model_name or model
            checkpoint = open_checkpoint(locate(model, progress))
            make_codec = functools.partial(TextCodec, checkpoint.text, template, flags.reasoning_parser)
            service = Service(
                name, Supervisor(flags.engine_settings(checkpoint.path)), make_codec, listener, progress
            )
            cleanup.callback(service.stop)
            info = service.wait_until_ready()
        with contextlib.suppress(KeyboardInterrupt):
            print(logs.printable(startup_summary(name, info, url)), flush=True)
            if with_chat:
                return _chat(url, name)
            service.wait_for_failure()
    return 0


def _terminate(signal_number: int, frame: object) -> NoReturn:
    raise SystemExit(0)


def _choose_default(flags: ServerFlags) -> str:
    device = asyncio.run(describe_device())
    model = default_model(device.is_gpu, memory_limit_bytes(device.limit_bytes, flags.memory()))
    logger.info("No model named: taking %s, the best default for this %s.", model, device.name)
    return model


def _chat(url: str, name: str) -> int:
    from mlxserve.cli.chat.app import run_chat

    log_path = home_folder() / "server.log"
    where = log_path if logs.log_to_file(log_path) else f"off, because {log_path} cannot be written"
    print(logs.printable(f"{'Log':<10}{where}\n"))
    return run_chat(url, name, home_folder())
