"""What start-up needs of a model, whichever runner serves it."""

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
    """A model that is loaded, warm and measured."""

    new_runner: Callable[[Callable[[], None]], tuple[Runner, Grammars]]
    """Takes what to call whenever the runner's long-lived memory has changed."""
    footprint: Footprint
    weights_bytes: int
    model_tokens: int
    """The context that the model was made for."""
    embedding_size: int
    """0 if it gives no embeddings."""
    backend: str
    runner: tuple[str, ...]
    notes: tuple[str, ...]
    conversions: tuple[str, ...]
    layout: tuple[object, ...]
    """Whatever shapes the bytes of a page, beyond the files and the settings."""


class RunnerFactory(Protocol):
    """A model whose headers have been read, and none of its weights."""

    @property
    def footprint(self) -> Footprint:
        """As `plan` shows it."""

    @property
    def files(self) -> list[object]:
        """Their identity, from before they were loaded."""

    def load(self, report: Report) -> LoadedModel: ...
