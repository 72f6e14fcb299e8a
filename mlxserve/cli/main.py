"""The `mlxserve` command."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlxserve import __version__
from mlxserve.cli.bench.plan import Plan
from mlxserve.cli.flags import ServerFlags, repeat_name_flag
from mlxserve.core.errors import UserError

# Rich's help would cut long flag names short.
app = typer.Typer(
    rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

_MODEL_HELP = "A Hugging Face id (ID:Q4_K_M for GGUF), an alias, a folder, a GGUF file or a name from `list`."
_JSON_HELP = "Print JSON in place of the text."
_MEMORY_FLAGS = (
    *("dtype", "quantize", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"),
    *("kv_cache_dtype", "draft_model"),
    *("memory_limit", "gpu_memory_utilization", "kv_cache_memory", "pa_gpu_mem", "attention", "threads"),
)
# bench chooses the address and the name of its own server, and its --api-key is a client's.
_BENCH_FLAGS = {field.name for field in dataclasses.fields(ServerFlags)} - {
    *("host", "port", "served_model_name", "api_key", "allowed_origins")
}
_Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="These settings as TOML, with a table for each model.")
]


def _with_server_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """Spreads a command's `flags` parameter into an option for each field of ServerFlags, or `only` these."""
    fields = [field for field in dataclasses.fields(ServerFlags) if not only or field.name in only]
    return _spread(command, "flags", ServerFlags, fields)


def _with_plan_flags(command: Callable[..., None]) -> Callable[..., None]:
    return _spread(command, "plan", Plan, dataclasses.fields(Plan))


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


def _typed(context: typer.Context, flags: ServerFlags) -> dict[str, Any]:
    """The flags on the command line, even those that give a default value."""
    return {
        name: value
        for name, value in vars(flags).items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }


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


@app.command()
@_with_server_flags
def run(
    context: typer.Context,
    flags: ServerFlags,
    model: Annotated[str | None, typer.Argument(help=f"{_MODEL_HELP} Default: the best that fits.")] = None,
    config: _Config = None,
) -> None:
    """Start the endpoint and, on a terminal, chat with the model."""
    from mlxserve.cli.lineup import read_lineup
    from mlxserve.cli.serve import serve_lineup

    lineup = read_lineup([] if model is None else [model], _typed(context, flags), config)
    # A stream that the shell closed is None.
    on_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
    raise typer.Exit(serve_lineup(lineup, with_chat=on_terminal))


@app.command()
@_with_server_flags
def serve(
    context: typer.Context,
    flags: ServerFlags,
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=_MODEL_HELP)] = None,
    config: _Config = None,
) -> None:
    """Start the endpoint only, with one model or several."""
    from mlxserve.cli.lineup import read_lineup
    from mlxserve.cli.serve import serve_lineup

    lineup = read_lineup(models or [], _typed(context, flags), config)
    if not lineup.models:
        raise UserError(
            "There is no model to serve. Name a MODEL, or give a --config with a [models.NAME] table."
        )
    raise typer.Exit(serve_lineup(lineup, with_chat=False))


@app.command()
def chat(
    url: Annotated[str, typer.Option(help="A running endpoint.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the endpoint's first.")] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Default: $MLXSERVE_API_KEY.")] = None,
) -> None:
    """Chat with a running endpoint. With piped input, answer once and exit."""
    from mlxserve.cli.chat.app import run_chat
    from mlxserve.cli.home import home_folder

    raise typer.Exit(run_chat(url, model, home_folder(), api_key))


@app.command()
def pull(model: Annotated[str, typer.Argument(help=_MODEL_HELP)]) -> None:
    """Download a model, resume its download, or check and update the cached copy."""
    from mlxserve.cli.models import pull_model

    pull_model(model)


@app.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """List the models on this disk, with those of Ollama and LM Studio."""
    from mlxserve.cli.models import print_models

    print_models(as_json)


@app.command()
@functools.partial(_with_server_flags, only=_MEMORY_FLAGS)
def plan(
    context: typer.Context,
    flags: ServerFlags,
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)],
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Mac such as m4-max-128. Default: this machine.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Show what fits, without loading or downloading weights. Exit 1 if it does not."""
    from mlxserve.cli.inspection.plan import print_plan
    from mlxserve.cli.lineup import read_lineup

    flags = read_lineup([], _typed(context, flags), None).flags
    raise typer.Exit(print_plan(models, machine, flags, as_json))


@app.command()
@functools.partial(_with_server_flags, only=_BENCH_FLAGS)
@_with_plan_flags
def bench(
    context: typer.Context,
    flags: ServerFlags,
    plan: Plan,
    model: Annotated[str | None, typer.Argument(help=_MODEL_HELP)] = None,
    url: Annotated[str | None, typer.Option(help="A running endpoint, in place of MODEL.")] = None,
    name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="At --url. Default: its only one.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--api-key", metavar="KEY", help="For --url. Default: $MLXSERVE_API_KEY.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a PNG or SVG.")] = None,
    config: _Config = None,
) -> None:
    """Measure the speed of a model, or of any OpenAI-compatible endpoint."""
    from mlxserve.cli.bench.command import run_bench

    given = _typed(context, flags) | ({"config": config} if config else {})
    raise typer.Exit(
        run_bench(
            plan, model=model, server_flags=given, url=url, name=name, api_key=key, as_json=as_json, plot=plot
        )
    )


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False) -> None:
    """Check this machine, and say what to do about each problem. Exit 1 if a check fails."""
    from mlxserve.cli.inspection.doctor import print_checks

    raise typer.Exit(print_checks(as_json))


@app.command()
def ps(as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False) -> None:
    """List the running instances and their memory."""
    from mlxserve.cli.inspection.ps import print_instances

    print_instances(as_json)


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


def main() -> None:
    try:
        app(repeat_name_flag(sys.argv[1:]), prog_name="mlxserve")
    except UserError as error:
        from mlxserve.cli.logs import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
