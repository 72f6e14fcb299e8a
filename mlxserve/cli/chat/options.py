"""Declares the flags with which `run` and `chat` shape their requests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer


@dataclass(frozen=True)
class ChatFlags:
    """The values of the flags that `run` and `chat` share. `/set` and `/think` change them in the chat."""

    temperature: Annotated[float | None, typer.Option(metavar="F", help="0 is greedy.")] = None
    top_p: Annotated[float | None, typer.Option(metavar="F", help="The share of the likeliest tokens.")] = (
        None
    )
    top_k: Annotated[int | None, typer.Option(metavar="N", help="The number of the likeliest tokens.")] = None
    min_p: Annotated[float | None, typer.Option(metavar="F", help="The least share of the likeliest's.")] = (
        None
    )
    max_tokens: Annotated[str | None, typer.Option(metavar="N", help="The longest answer, such as 4k.")] = (
        None
    )
    think: Annotated[bool | None, typer.Option("--think/--no-think", help="Default: the model's habit.")] = (
        None
    )
    format: Annotated[
        str | None,
        typer.Option("--format", metavar="FORMAT", help="json, a JSON schema, or a file with one."),
    ] = None
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image for the first message. May be repeated."),
    ] = None
