"""The `mlxserve` command."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from mlxserve import __version__
from mlxserve.cli.flags import ServerFlags
from mlxserve.core.errors import UserError

# Rich's help would cut long flag names short.
app = typer.Typer(
    rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

_MODEL_HELP = "A Hugging Face id (ID:Q4_K_M for GGUF), an alias, a folder, a GGUF file or a name from `list`."


def _with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads a command's `flags` parameter into one option for each field of ServerFlags."""
    fields = dataclasses.fields(ServerFlags)
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"]
    options = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields
    ]

    def spread(**values: Any) -> None:
        command(flags=ServerFlags(**{field.name: values.pop(field.name) for field in fields}), **values)

    spread.__name__, spread.__doc__ = command.__name__, command.__doc__
    spread.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
    return spread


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
    flags: ServerFlags,
    model: Annotated[str | None, typer.Argument(help=f"{_MODEL_HELP} Default: the best that fits.")] = None,
) -> None:
    """Start the endpoint and, on a terminal, chat with the model."""
    from mlxserve.cli.serve import serve_model

    # A stream that the shell closed is None.
    on_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
    raise typer.Exit(serve_model(model, flags, with_chat=on_terminal))


@app.command()
@_with_server_flags
def serve(flags: ServerFlags, model: Annotated[str, typer.Argument(help=_MODEL_HELP)]) -> None:
    """Start the endpoint only."""
    from mlxserve.cli.serve import serve_model

    raise typer.Exit(serve_model(model, flags, with_chat=False))


@app.command()
def chat(
    url: Annotated[str, typer.Option(help="A running endpoint.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the endpoint's first.")] = None,
) -> None:
    """Chat with a running endpoint. With piped input, answer once and exit."""
    from mlxserve.cli.chat.app import run_chat
    from mlxserve.cli.home import home_folder

    raise typer.Exit(run_chat(url, model, home_folder()))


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


def main() -> None:
    try:
        app(prog_name="mlxserve")
    except UserError as error:
        from mlxserve.cli.logs import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
