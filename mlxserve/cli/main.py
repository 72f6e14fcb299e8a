"""Declares the `mlxserve` command and its subcommands."""

import dataclasses
import functools
import gc
import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.chat.options import ChatFlags
from mlxserve.cli.help import GroupedCommand
from mlxserve.cli.vllm_flags import from_vllm
from mlxserve.core.errors import GaveUpError, UserError
from mlxserve.core.version import __version__
from mlxserve.launcher.settings.flags import CHILD_FLAG, RULES, Scope, ServerFlags, flags_in, repeat_name_flag
from mlxserve.launcher.settings.keys import repeat_key_flag

# Typer would import pydantic to convert its own flags' None, which doubles the time of `COMMAND --help`.
_UNSET = {"default_map": dict.fromkeys(("help", "install_completion", "show_completion"), False)}
_CONTEXT = _UNSET | {"help_option_names": ["-h", "--help"]}
# Rich's help would cut long flag names short.
app = typer.Typer(
    rich_markup_mode=None, no_args_is_help=True, pretty_exceptions_enable=False, context_settings=_CONTEXT
)
service = typer.Typer(rich_markup_mode=None, no_args_is_help=True, context_settings=_CONTEXT)
app.add_typer(service, name="service", help="Run the server from login on, under launchd.")

_MODEL_HELP = "A Hugging Face id (ID:Q4_K_M for GGUF), an alias, a folder, a GGUF file or a name from `list`."
_JSON_HELP = "Print JSON in place of the text."
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")]
_Key = Annotated[str | None, typer.Option("--api-key", metavar="KEY", help="Default: $MLXSERVE_API_KEY.")]
_Prompt = Annotated[str | None, typer.Argument(help="Answer this, after any piped input, and exit.")]
_BENCH_FLAGS = flags_in(Scope.MODEL, Scope.SERVER) - {"idle_timeout"}
_WORKER_FLAGS = {name for name, rules in RULES.items() if rules.on_worker}
_Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="These settings as TOML, with a table for each model.")
]


def with_server_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """Spreads a command's `flags` parameter into an option for each field of ServerFlags, or `only` these."""
    fields = [field for field in dataclasses.fields(ServerFlags) if not only or field.name in only]
    return _spread(command, "flags", ServerFlags, fields)


def with_plan_flags(command: Callable[..., None]) -> Callable[..., None]:
    return _spread(command, "plan", BenchPlan, dataclasses.fields(BenchPlan))


def with_chat_flags(command: Callable[..., None]) -> Callable[..., None]:
    return _spread(command, "chat_flags", ChatFlags, dataclasses.fields(ChatFlags))


def _spread(
    command: Callable[..., None], into: str, kind: type, fields: Collection[dataclasses.Field[Any]]
) -> Callable[..., None]:
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != into]
    options = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields
    ]

    def spread(**values: Any) -> None:
        gathered = kind(**{field.name: values.pop(field.name) for field in fields})
        command(**{into: gathered}, **values)

    spread.__name__, spread.__doc__ = command.__name__, command.__doc__
    spread.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
    return spread


def typed_flags(context: typer.Context, flags: ServerFlags) -> dict[str, Any]:
    """Return the flags on the command line, even those that give a default value."""
    return {
        name: value
        for name, value in vars(flags).items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }


def _model_argument(more_help: str = "", metavar: str | None = None) -> object:
    """Declare a MODEL argument, for which the shell completes aliases, and files where none matches."""

    def complete(incomplete: str) -> list[str]:
        from mlxserve.catalog.aliases import aliases

        return [name for name in aliases() if name.startswith(incomplete)]

    return typer.Argument(help=_MODEL_HELP + more_help, metavar=metavar, autocompletion=complete)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mlxserve {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A local inference server on MLX, with a chat and an OpenAI-compatible endpoint."""


@app.command(cls=GroupedCommand)
@with_server_flags
@with_chat_flags
def run(
    context: typer.Context,
    flags: ServerFlags,
    chat_flags: ChatFlags,
    model: Annotated[str | None, _model_argument(" Default: the best that fits.")] = None,
    prompt: _Prompt = None,
    config: _Config = None,
) -> None:
    """Chat with a model, or answer once. It uses your running server, or else starts one."""
    from mlxserve.cli.run import run_model

    raise typer.Exit(run_model(model, prompt, typed_flags(context, flags), chat_flags, config))


@app.command(cls=GroupedCommand)
@with_server_flags
def serve(
    context: typer.Context,
    flags: ServerFlags,
    models: Annotated[list[str] | None, _model_argument(metavar="[MODEL]...")] = None,
    config: _Config = None,
) -> None:
    """Start the endpoint only: with these models, or else with every model of `list` on demand."""
    from mlxserve.launcher.serve import run_server
    from mlxserve.launcher.settings.server_config import read_server_config

    server_config = read_server_config(
        models or [], typed_flags(context, flags), config, library_if_empty=True
    )
    raise typer.Exit(run_server(server_config))


@app.command()
@functools.partial(with_server_flags, only=_WORKER_FLAGS)
def worker(
    context: typer.Context,
    flags: ServerFlags,
    address: Annotated[str, typer.Argument(help="HOST[:PORT], where a server waits for workers.")],
    rank: Annotated[int, typer.Option(min=1, help="This machine's place in the hostfile, from 0.")] = 1,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="This machine's copy. Default: the server's path."),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for the server.")] = 600,
) -> None:
    """Join a server as one of the ranks that share its model."""
    from mlxserve.cli.worker import run_worker
    from mlxserve.launcher.settings.server_config import read_server_config

    flags = read_server_config([], typed_flags(context, flags), None).flags
    raise typer.Exit(run_worker(address, rank, model, flags, timeout))


@app.command()
@with_chat_flags
def chat(
    chat_flags: ChatFlags,
    prompt: _Prompt = None,
    url: Annotated[str, typer.Option(help="A running endpoint.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the endpoint's first.")] = None,
    api_key: _Key = None,
    system_prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes an answer repeatable.")] = None,
) -> None:
    """Chat with a running endpoint. With a PROMPT or piped input, answer once and exit."""
    from mlxserve.cli.chat.app import run_chat
    from mlxserve.cli.chat.conversation import first_state
    from mlxserve.launcher.home import home_folder

    state = first_state(chat_flags, system_prompt, seed)
    raise typer.Exit(run_chat(url, model, home_folder(), api_key, state, prompt))


@app.command()
def pull(
    model: Annotated[str, _model_argument()],
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the hub. Default: main.")
    ] = None,
) -> None:
    """Download a model, resume its download, or check and update the cached copy."""
    from mlxserve.catalog.locate import with_revision
    from mlxserve.cli.models import pull_model

    pull_model(with_revision(model, revision))


@app.command("ls", hidden=True)
@app.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """List the models on this disk, with those of Ollama and LM Studio. `ls` does the same."""
    from mlxserve.cli.models import print_models

    print_models(as_json)


@app.command()
def show(
    model: Annotated[str, _model_argument()],
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Describe a model on this disk: its architecture, context, capabilities, sampling and files."""
    from mlxserve.cli.inspection.show import show_model

    show_model(model, as_json)


@app.command()
def rm(
    model: Annotated[str, typer.Argument(help="A name from `list`, or an alias.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a downloaded model and its cached prompts."""
    from mlxserve.cli.models import remove_model

    remove_model(model, yes)


@app.command()
def stop(
    model: Annotated[
        str | None, typer.Argument(help="Unload only this model, until its next request.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="The server. Default: your only one.")] = None,
    api_key: _Key = None,
) -> None:
    """Unload a model, or stop your server."""
    from mlxserve.cli.control import stop_model, stop_server

    if model is not None:
        stop_model(model, url, api_key)
    elif api_key is not None:
        raise UserError("--api-key is for unloading a MODEL. Stopping your own server needs none.")
    else:
        stop_server(url)


@app.command()
def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing what is added.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many of the last lines.")] = 100,
) -> None:
    """Show the log of the server that started last."""
    from mlxserve.cli.control import print_log

    print_log(lines, follow)


@app.command(cls=GroupedCommand)
@with_server_flags
def plan(
    context: typer.Context,
    flags: ServerFlags,
    models: Annotated[list[str] | None, _model_argument(metavar="[MODEL]...")] = None,
    config: _Config = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Mac such as m4-max-128. Default: this machine.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Show whether a `serve` line fits, without loading or downloading weights. Exit 1 if it does not."""
    from mlxserve.catalog.locate import with_revision
    from mlxserve.cli.inspection.plan import print_plan
    from mlxserve.launcher.settings.server_config import ModelEntry, read_server_config

    # Names take no memory, and one MODEL may be planned twice.
    server_config = read_server_config([], typed_flags(context, flags) | {"served_model_name": None}, config)
    flags = server_config.flags
    named = (ModelEntry(model, with_revision(model, flags.revision), flags) for model in models or ())
    if not (choices := [*named, *server_config.models]):
        raise UserError(
            "There is no model to plan. Name a MODEL, or give a --config with a [models.NAME] table."
        )
    raise typer.Exit(print_plan(choices, machine, flags, as_json))


@app.command(cls=GroupedCommand)
@functools.partial(with_server_flags, only=_BENCH_FLAGS)
@with_plan_flags
def bench(
    context: typer.Context,
    flags: ServerFlags,
    plan: BenchPlan,
    model: Annotated[str | None, _model_argument()] = None,
    url: Annotated[str | None, typer.Option(help="A running endpoint, in place of MODEL.")] = None,
    name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="At --url. Default: its only one.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--api-key", metavar="KEY", help="For --url. Default: $MLXSERVE_API_KEY.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a PNG or SVG.")] = None,
    overwrite: _Overwrite = False,
    config: _Config = None,
) -> None:
    """Measure the speed of a model, or of any OpenAI-compatible endpoint."""
    from mlxserve.cli.bench.command import run_bench

    if overwrite and plot is None:
        raise UserError("--overwrite is for the file of --plot. Add --plot FILE, or leave it out.")
    given = typed_flags(context, flags) | ({"config": config} if config else {})
    raise typer.Exit(
        run_bench(
            plan,
            model=model,
            server_flags=given,
            url=url,
            name=name,
            api_key=key,
            as_json=as_json,
            plot=plot,
            overwrite=overwrite,
        )
    )


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also run a short benchmark, and write a report to send to us."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="For the report's benchmark. Default: the default model if it is here, else random weights.",
        ),
    ] = None,
    overwrite: _Overwrite = False,
) -> None:
    """Check this machine, and say what to do about each problem. Exit 1 if a check fails."""
    if report is not None:
        from mlxserve.cli.inspection.report import make_report

        raise typer.Exit(make_report(report, model, as_json, overwrite))
    if overwrite:
        raise UserError("--overwrite is for the file of --report. Add --report FILE, or leave it out.")
    if model is not None:
        raise UserError(
            "--model names the model of a report's benchmark. Add --report FILE, or leave it out."
        )
    from mlxserve.cli.inspection.doctor import print_checks, run_checks

    raise typer.Exit(print_checks(run_checks(), as_json))


@app.command()
def ps(
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False, api_key: _Key = None
) -> None:
    """List the running servers, their models and their memory."""
    from mlxserve.cli.inspection.ps import print_instances

    print_instances(as_json, api_key)


@app.command()
def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(metavar="[show|clear]")] = "show",
    model: Annotated[str | None, typer.Argument(help="Clear only this name or id from the list.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Show or clear the disk cache, from which prompts can be recovered."""
    from mlxserve.cli.cache import clear_cache, print_cache

    if action == "clear" and not as_json:
        clear_cache(model)
    elif action == "show" and model is None:
        print_cache(as_json)
    else:
        raise UserError("Use `mlxserve cache [--json]` or `mlxserve cache clear [MODEL]`.")


@service.command(cls=GroupedCommand)
@with_server_flags
def install(
    context: typer.Context,
    flags: ServerFlags,
    models: Annotated[
        list[str] | None, _model_argument(" Default: the best that fits.", "[MODEL]...")
    ] = None,
    config: _Config = None,
) -> None:
    """Start a launchd agent that serves with these flags, in place of an earlier one, and wait for it."""
    from mlxserve.cli.service import install_service

    install_service(models or [], typed_flags(context, flags), config)


@service.command()
def uninstall() -> None:
    """Stop the agent and remove it."""
    from mlxserve.cli.service import uninstall_service

    uninstall_service()


@service.command()
def status() -> None:
    """Say whether the agent runs. Exit 1 if it does not."""
    from mlxserve.cli.service import print_service_status

    raise typer.Exit(print_service_status())


def own_words(words: list[str]) -> list[str]:
    """Return a command line as the commands take it, and act on what only vLLM's would have had."""
    names = (
        field.name.replace("_", "-")
        for kind in (ServerFlags, ChatFlags)
        for field in dataclasses.fields(kind)
    )
    line = from_vllm(words, {f"--{name}" for name in names})
    os.environ.update(line.variables)
    if line.notices:
        from mlxserve.launcher.logs import log_to_terminal

        log_to_terminal()
        for notice in dict.fromkeys(line.notices):
            logging.getLogger(__name__).info("%s", notice)
    return repeat_name_flag(repeat_key_flag(line.words))


def main() -> None:
    gc.freeze()  # or the collections at exit walk all that was imported, a tenth of the time of --help
    words = sys.argv[1:]
    if words[:1] == [CHILD_FLAG]:
        from mlxserve.launcher.child import end_with_input

        end_with_input()
        del words[0]
    try:
        app(own_words(words), prog_name="mlxserve")
    except UserError as error:
        from mlxserve.cli.launchd import AGENT_VARIABLE
        from mlxserve.core.terminal import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        # launchd starts the server again after any other status than 0.
        sys.exit(0 if isinstance(error, GaveUpError) and os.environ.get(AGENT_VARIABLE) else 1)
