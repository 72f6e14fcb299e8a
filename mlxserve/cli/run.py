"""The `run` command starts a server or attaches to one, and then chats or answers once."""

import functools
import logging
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from mlxserve.catalog.listing import local_models
from mlxserve.catalog.locate import locate_with_head
from mlxserve.cli.chat.conversation import ChatState, first_state
from mlxserve.cli.chat.options import ChatFlags
from mlxserve.cli.chat.piped import PipedInput, is_piped
from mlxserve.cli.servers import OwnServer, ask, own_servers
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable
from mlxserve.launcher import logs, serve
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.settings.flags import flag_name
from mlxserve.launcher.settings.server_config import ServerConfig, read_server_config
from mlxserve.launcher.settings.values import Settings, from_environment

logger = logging.getLogger(__name__)

# A file or a quick program has ended by then.
_INPUT_SECONDS = 0.2
# These say where the server is, or go with each request, so they hold for one that is already running.
_ATTACHED_FLAGS = {"host", "port", "api_key", "system_prompt", "seed", "revision"}


@dataclass(frozen=True)
class _Conversation:
    """Holds what the user has asked, whichever server answers it."""

    state: ChatState
    prompt: str | None
    piped: PipedInput | None

    def has_question(self, wait_seconds: float | None = 0) -> bool:
        return self.prompt is not None or bool(self.piped and self.piped.has_question(wait_seconds))

    @property
    def is_on_terminal(self) -> bool:
        return self.piped is None and bool(sys.stdout and sys.stdout.isatty())

    def hold(self, url: str, model: str | None, api_key: str | None) -> int:
        from mlxserve.cli.chat.app import run_chat  # only now, so that it does not delay the engine's start

        return run_chat(url, model, home_folder(), api_key, self.state, self.prompt, self.piped)


def run_model(
    model: str | None, prompt: str | None, given: Settings, chat: ChatFlags, config_path: Path | None
) -> int:
    if prompt is not None and not prompt.strip():
        raise UserError("The PROMPT is empty. Ask something, or leave it out.")
    config = read_server_config([] if model is None else [model], given, config_path)
    conversation = _Conversation(first_state(chat, None, None), prompt, PipedInput() if is_piped() else None)
    answers_once = conversation.has_question(_INPUT_SECONDS)
    may_ask = conversation.is_on_terminal or (conversation.piped and not conversation.piped.data.done())
    server = next((each for each in own_servers() if each.port == config.flags.port), None)
    # Any other flag asks for a server that is set up in its own way, and so does a variable for the model.
    own_flags = [*map(flag_name, sorted(given.keys() - _ATTACHED_FLAGS)), *["--config"] * bool(config_path)]
    exported = from_environment(os.environ).keys() & config.flags.of_a_model().keys()
    own_flags += [f"MLXSERVE_{name.upper()}" for name in sorted(exported - _ATTACHED_FLAGS)]
    if server and (answers_once or may_ask):
        key = next(iter(config.flags.api_key or ()), None)
        if not own_flags and (name := _offered_name(server, key, config)):
            state = first_state(chat, config.flags.system_prompt, config.flags.seed)
            return replace(conversation, state=state).hold(server.url, name, key)
        # With the port taken there is nothing else to do, so a slow pipe is waited for.
        answers_once = conversation.has_question(None)
        if own_flags and not answers_once:
            raise UserError(
                f"Port {server.port} is in use by your server at {server.url}, to which {own_flags[0]} "
                "cannot apply. Leave it out to use that server, or choose another port with --port."
            )
    if answers_once and (server or "port" not in given):  # nobody else needs to find this server
        config = replace(config, flags=replace(config.flags, port=0))
    return serve.run_server(config, functools.partial(_use_own_server, conversation))


def _offered_name(server: OwnServer, key: str | None, config: ServerConfig) -> str | None:
    """Return the name under which a server offers the model. For a library, download it if need be."""
    if not config.models:
        return ask(server.url, key, lambda endpoint: endpoint.find_model(None)).name
    model = config.models[0].model
    is_library = ask(server.url, key, lambda endpoint: endpoint.call("/status")).get("library")
    try:
        return ask(server.url, key, lambda endpoint: endpoint.card(model)).id
    except UserError:
        if not is_library:
            return None
    logs.log_to_terminal()
    with ProgressDisplay() as progress:
        path, _ = locate_with_head(model, progress)
    return next((name for name, each in local_models().items() if each.path == path), None)


def _use_own_server(conversation: _Conversation, server: serve.ReadyServer) -> int | None:
    if conversation.is_on_terminal and conversation.prompt is None:
        # The log goes to a file, so that it does not break into the chat.
        path = server.log_path
        where = path if logs.log_to_file(path) else f"off, because {path} cannot be written"
        print(printable(f"{server.summary}\n{'Log':<10}{where}\n"), flush=True)
        return conversation.hold(server.url, server.model, server.api_key)
    if not conversation.has_question():
        piped = conversation.piped
        # While a question may still come, standard output is kept for its answer.
        logs.write_line(
            printable(server.summary), sys.stderr if piped and not piped.data.done() else sys.stdout
        )
        if piped:
            server.wait_unless(piped.data)
    if not conversation.has_question():
        if (
            conversation.state != ChatState()
            or conversation.state.response_format
            or conversation.state.next_images
        ):
            logger.warning("The flags for the chat change nothing, since no question was asked.")
        return None
    logs.log_to_file(server.log_path)
    return conversation.hold(server.url, server.model, server.api_key)
