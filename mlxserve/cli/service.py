"""The `service` commands manage a launchd agent, which runs the server from login and restarts it."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants

from mlxserve import system
from mlxserve.catalog.locate import locate, locate_with_head
from mlxserve.checkpoint.opening import open_model
from mlxserve.cli import launchd
from mlxserve.cli.service_start import LogTail, protected_paths, protection_advice, wait_until_healthy
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import FIRST_MACOS_WITH_LOCAL_NETWORK, LOCAL_NETWORK_REMEDY
from mlxserve.core.terminal import printable_line
from mlxserve.launcher import logs
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.settings.config_file import read_config
from mlxserve.launcher.settings.flags import as_words
from mlxserve.launcher.settings.keys import (
    API_KEY_VARIABLE,
    VLLM_KEY_VARIABLE,
    as_variables,
    joined_keys,
    keys_in_variable,
    refuse_empty_variable,
)
from mlxserve.launcher.settings.server_config import ServerConfig, read_server_config
from mlxserve.launcher.settings.values import Settings

_RETRY_SECONDS = 30
# launchd gives a user's agent no longer than this to end, whatever its file asks for.
_EXIT_SECONDS = 60
# Of that time, this is for the engines to write out their caches, and the server to close.
_CLOSING_SECONDS = 20
_NO_LAUNCHD = "This system has no launchd"
_PASSED_ON = re.compile(
    r"(MLXSERVE|MLX|HF|HUGGINGFACE|HUGGING_FACE)_.+|VLLM_API_KEY|OLLAMA_MODELS|SSL_CERT_(FILE|DIR)"
    r"|(?i:(http|https|all|no)_proxy)"
)


def install_service(models: Sequence[str], given: Settings, config: Path | None) -> None:
    """Installs and starts the agent. It finds every model first, so that a mistake shows here."""
    logs.log_to_terminal()
    server_config = read_server_config(models, given, config)
    refuse_empty_variable(server_config.flags.api_key)
    for warning in server_config.warnings:
        print(printable_line(f"Note: {warning}"))
    # vLLM's variable may have been exported for another program, so it replaces no key.
    is_from_vllm = server_config.flags.api_key == keys_in_variable(os.environ, VLLM_KEY_VARIABLE)
    has_own_key = server_config.flags.api_key and (given.get("api_key") or not is_from_vllm)
    kept_keys = [] if has_own_key else _installed_keys()
    every_flags = [choice.flags for choice in server_config.models] or [server_config.flags]
    groups = [ranks for flags in every_flags if (ranks := flags.ranks())]
    model_paths = _find_models(server_config)
    # An agent gets none of the shell's variables, and a command line is visible to every user.
    variables = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    folders = _resolved_folders()
    flags: Settings = given | {"config": config}
    variables |= as_variables(flags.pop("api_key", None) or kept_keys)
    program = [sys.executable, "-P", "-m", "mlxserve", server_config.command]
    if not launchd.is_available():
        assignments = [f"{name}={shlex.quote(path)}" for name, path in folders.items()]
        command = " ".join([*assignments, shlex.join([*program, *as_words(flags), "--", *models])])
        _print_for_another_manager(command, sorted(variables.keys() - folders))
        return

    log_path = flags["log_file"] = server_config.flags.log_file or _log_folder() / "server.log"
    command_words = [*program, *as_words(flags), "--", *models]
    agent = _agent(command_words, variables | folders)
    files = [
        path
        for each in every_flags
        for path in (config, each.hostfile, each.chat_template, each.adapter_path, each.mmproj)
        if path
    ]
    code = [Path(sys.prefix), Path(__file__).parents[1]]
    protected = protected_paths([*model_paths, *files, *code, home_folder(), log_path, Path.cwd()])
    if server_config.flags.shutdown_timeout > _EXIT_SECONDS - _CLOSING_SECONDS:
        print(
            f"Note: launchd kills a server {_EXIT_SECONDS} s after asking it to stop, so open requests may "
            f"not get all of --shutdown-timeout. Up to {_EXIT_SECONDS - _CLOSING_SECONDS} s fits."
        )
    if kept_keys:
        print("Note: The service keeps its API key. To serve without one, uninstall the service first.")
    if protected:
        print(printable_line(f"Note: {protection_advice(protected)}"))
    is_guarded = (system.macos_version() or 0) >= FIRST_MACOS_WITH_LOCAL_NETWORK
    if is_guarded and any(len(ranks.beside(0)) < ranks.size for ranks in groups):
        print(f"Note: {LOCAL_NETWORK_REMEDY}")
    _start(agent, log_path, protected)


def uninstall_service() -> None:
    if launchd.is_available():
        launchd.unload()
    if _remove_agent():
        print(printable_line(f"Stopped the service, and removed {launchd.agent_path()}"))
    else:
        print("No service is installed.")


def print_service_status() -> int:
    """Returns the exit status: 0 only if the server's process runs."""
    if not launchd.agent_path().exists():
        print("No service is installed. Install one with `mlxserve service install MODEL`.")
        return 1
    print(printable_line(f"Installed in {launchd.agent_path()}"))
    if not launchd.is_available():
        print(f"{_NO_LAUNCHD} to run it.")
    elif (job := launchd.find_job()) is None:
        print("Not loaded. Log in at the desktop, or run `mlxserve service install` again, as over ssh.")
    elif job.pid:
        print(f"Running as process {job.pid}. `mlxserve ps` shows its models and address.")
        return 0
    else:
        ending = f" ({job.last_end})" if job.last_end else ""
        print(printable_line(f"Not running{ending}. A failed start gives its reason in {_output_path()}"))
    return 1


def _installed_keys() -> list[str]:
    """Returns the keys of the installed agent, so that a shell that lacks them does not open the server."""
    if not launchd.agent_path().exists():
        return []
    try:
        if (agent := launchd.read_agent()) is None:
            raise UserError(f"{launchd.agent_path()} cannot be read.")
        variables = agent.get("EnvironmentVariables", {})
        keys = keys_in_variable(variables, API_KEY_VARIABLE)
        for word in agent.get("ProgramArguments", ()):
            if word.startswith("--config="):
                path = Path(agent.get("WorkingDirectory", "/"), word.removeprefix("--config="))
                try:
                    config = read_config(path)
                except UserError:
                    if not keys:
                        raise
                else:
                    keys = joined_keys(keys or config.settings.get("api_key", ()), config.keys)
        return keys or keys_in_variable(variables, VLLM_KEY_VARIABLE)
    except UserError as error:
        raise UserError(
            "The installed service may have an API key, and this one would have none. Give a key, or run "
            f"`mlxserve service uninstall` first. Its key was sought in vain: {error}"
        ) from None


def _log_folder() -> Path:
    return Path.home() / "Library" / "Logs" / "mlxserve"


def _output_path() -> Path:
    return _log_folder() / "launchd.log"


def _find_models(server_config: ServerConfig) -> list[Path]:
    paths: list[Path] = []
    with ProgressDisplay() as progress:
        for choice in server_config.models:
            path, head = locate_with_head(choice.model, progress, wants_head=choice.flags.wants_mtp)
            paths += filter(None, [open_model(path, choice.flags.hf_overrides).path, head])
            if draft := choice.flags.draft_model:
                paths.append(locate(draft, progress))
    return paths


def _resolved_folders() -> dict[str, str]:
    """Returns the folders as this shell finds them, since their defaults depend on XDG_CACHE_HOME too."""
    folders = {
        "MLXSERVE_HOME": str(home_folder()),
        "HF_HOME": constants.HF_HOME,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
    }
    return {name: os.path.abspath(path) for name, path in folders.items()}


def _print_for_another_manager(command: str, unshown_variables: Sequence[str]) -> None:
    print(
        printable_line(
            f"{_NO_LAUNCHD}, so nothing was installed. Have its service manager run, in {os.getcwd()}:"
        )
    )
    print(printable_line(f"  {command}"))
    if unshown_variables:
        print(
            printable_line(
                f"It must also set {', '.join(unshown_variables)}, which the command does not hold."
            )
        )


def _agent(command: list[str], variables: dict[str, str]) -> launchd.Agent:
    return {
        "Label": launchd.LABEL,
        "ProgramArguments": command,
        "EnvironmentVariables": variables | {launchd.AGENT_VARIABLE: "1"},
        "WorkingDirectory": os.getcwd(),
        "RunAtLoad": True,
        # A server that was stopped, or has given up because a restart would do harm, exits with 0.
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": _RETRY_SECONDS,
        "ExitTimeOut": _EXIT_SECONDS,
        # Otherwise launchd throttles a job's CPU and disk.
        "ProcessType": "Interactive",
        "StandardOutPath": str(_output_path()),
        "StandardErrorPath": str(_output_path()),
    }


def _start(agent: launchd.Agent, log_path: Path, protected: Sequence[Path]) -> None:
    """Puts the agent in place of any earlier one, which comes back if this one fails."""
    launchd.check_agent(agent)
    try:
        _log_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {_log_folder()}: {error.strerror}. Check its permissions.") from None
    earlier = launchd.read_agent()
    launchd.unload()
    output, log = LogTail(_output_path()), LogTail(log_path)
    try:
        has_desktop = launchd.load(agent)
        print(printable_line(f"Wrote {launchd.agent_path()}. Waiting for the server to answer."), flush=True)
        url = wait_until_healthy(output, log, protected)
    except UserError as error:
        raise UserError(f"{error} {_roll_back(earlier)}") from None
    if url is None:
        question = " macOS may be asking for permission on the Mac's screen." if protected else ""
        raise UserError(
            f"The service is installed, but its server does not answer yet.{question} Read {log_path}, or "
            "remove it with `mlxserve service uninstall`."
        )
    print(printable_line(f"The server answers at {url}/v1, and starts at each login. Its log is {log_path}"))
    if not has_desktop:
        print("Nobody is logged in at the desktop, so it runs in the background session.")
        print("After the Mac restarts, log in once, and check with `mlxserve service status`.")


def _roll_back(earlier: launchd.Agent | None) -> str:
    """Removes the agent, which launchd would start again and again. Returns a sentence on what is left."""
    launchd.unload()
    _remove_agent()
    if earlier is None:
        return "Nothing was installed."
    with contextlib.suppress(UserError):
        launchd.load(earlier)
        return "The earlier service was put back."
    return "The earlier service did not start again either."


def _remove_agent() -> bool:
    """Returns whether there was one."""
    try:
        launchd.agent_path().unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise UserError(
            f"Cannot remove {launchd.agent_path()}: {error.strerror}. Remove it by hand."
        ) from None
    return True
