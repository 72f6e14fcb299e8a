"""Says what start-up needs of a model, whichever runner serves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mlxserve.core.step import Runner
from mlxserve.core.wire import Progress
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.sizing.footprint import Footprint

Report = Callable[[Progress], None]


@dataclass(frozen=True)
class LoadedModel:
    """Describes a model that is loaded, warm and measured."""

    new_runner: Callable[[Callable[[], None]], tuple[Runner, Grammars | None]]
    """This takes what to call whenever the runner's long-lived memory has changed.

    A model that does not generate has no grammars.
    """
    footprint: Footprint
    weights_bytes: int
    model_tokens: int
    """The model was made for a context of this length."""
    embedding_size: int
    """This is 0 if it gives no embeddings."""
    backend: str
    runner: tuple[str, ...]
    notes: tuple[str, ...]
    conversions: tuple[str, ...]
    layout: tuple[object, ...]
    """This holds whatever shapes the bytes of a page, beyond the files and the settings."""
    images: str = ""
    """This describes the vision tower, if one is loaded."""


class RunnerFactory(Protocol):
    """Stands for a model whose headers have been read, and none of its weights."""

    @property
    def footprint(self) -> Footprint:
        """This is the estimate that `plan` shows."""

    @property
    def files(self) -> list[object]:
        """This identifies the files as they were before they were loaded."""

    def load(self, report: Report) -> LoadedModel: ...
