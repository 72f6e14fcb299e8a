"""Holds the models that the server offers at present, and finds the one that a request means."""

import contextlib
import difflib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Protocol

from starlette.requests import Request

from mlxserve.core.wire import Progress
from mlxserve.server.http.body_limits import Body, read_body
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import until_disconnect
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ModelVersion, ServedModel
from mlxserve.server.monitoring.record import record_of

LATEST = ":latest"
_QUOTED_NAME_CHARS = 200
_QUOTED_MODELS = 8


class Library(Protocol):
    """Stands for the models on this disk, which come and go while the server runs."""

    @property
    def allows_pull(self) -> bool: ...

    async def rescan(self, max_age_seconds: float) -> None:
        """Brings the registry up to date with the disk, unless it was so this recently."""

    def pull(self, name: str) -> AsyncGenerator[Progress, None]:
        """Downloads a model. Closing the generator stops that. Raises UserError if it is refused."""


def plain_name(name: str) -> str:
    """Return what all spellings of a name share. As in Ollama, neither case nor `:latest` counts."""
    return name.casefold().removesuffix(LATEST)


class ModelRegistry:
    """Lists the models and finds them by name. It is used from the event loop only."""

    def __init__(self, models: Sequence[ServedModel] = ()) -> None:
        self.library: Library | None = None
        self.replace(models, {})

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def has_problems(self) -> bool:
        return bool(self._problems)

    def replace(self, models: Sequence[ServedModel], problems: Mapping[str, str]) -> None:
        """`problems` says, by name, why models on this disk are not among them."""
        self._models = tuple(models)
        self._problems = {plain_name(name): problem for name, problem in problems.items()}
        self._by_name = {name: model for model in reversed(models) for name in model.names}
        self._by_plain_name = {plain_name(name): m for m in reversed(models) for name in m.short_names}
        self._by_plain_name |= {plain_name(name): m for m in reversed(models) for name in m.names}

    async def refresh(self, max_age_seconds: float = 0) -> None:
        if self.library:
            await self.library.rescan(max_age_seconds)

    def get(self, name: str) -> ServedModel | None:
        return self._by_name.get(name) or self._by_plain_name.get(plain_name(name))

    async def find(self, name: str | None) -> ServedModel:
        """Return the model of this name, or with None the only one. Raises a 404 that says what there is."""
        model = self.get(name) if name else None
        if model is None or model.engine.state != "ready":  # it may have come, gone or been pulled again
            await self.refresh()
            model = self.get(name) if name else self._models[0] if len(self._models) == 1 else None
        if model is None:
            raise ApiError(self._explain_missing(name), param="model", code="model_not_found", status=404)
        return model

    def _explain_missing(self, name: str | None) -> str:
        quoted, names = repr((name or "")[:_QUOTED_NAME_CHARS]), [model.name for model in self._models]
        if name and (problem := self._problems.get(plain_name(name))):
            return f"The model {quoted} cannot run. {problem}"
        message = f"There is no model {quoted} here." if name else "The request names no model."
        if len(names) > _QUOTED_MODELS:
            nearest = difflib.get_close_matches(quoted, names, _QUOTED_MODELS, cutoff=0)
            message += f" This server has {len(names)}, such as {', '.join(map(repr, nearest))}."
        else:
            message += f" This server has {', '.join(map(repr, names)) or 'none'}."
        return f"{message} `mlxserve pull` adds one." if self.library else message


def registry_of(request: Request) -> ModelRegistry:
    registry: ModelRegistry = request.app.state.models
    return registry


@contextlib.asynccontextmanager
async def addressed(request: Request, *, exact_name: bool = False) -> AsyncIterator[tuple[ServedModel, Body]]:
    """Yield the model that a request means, and its body.

    A lone model answers to any name, unless `exact_name` is set or it is a library's. A vector does not show
    which model made it, so one from another model than was named would spoil an index unnoticed.
    """
    registry = registry_of(request)
    async with read_body(request) as body:
        needs_name = exact_name or len(registry) != 1 or registry.library or registry.has_problems
        yield claim(request, await registry.find(await body.model_name() if needs_name else None)), body


def claim(request: Request, model: ServedModel) -> ServedModel:
    """Note that a request is for this model, which then stays until the request has ended."""
    record, loading_before = record_of(request), model.engine.loading_seconds
    record.model = model.name
    record.read_load_seconds = lambda: model.engine.loading_seconds - loading_before

    def release() -> None:
        model.open_requests -= 1

    model.open_requests += 1
    reservation_of(request).on_release(release)
    return model


async def present_version(request: Request, model: ServedModel) -> ModelVersion:
    """Return the model with its codec in memory, which stays there until the request has ended."""
    using = request.app.state.tokenizers.use(model, reservation_of(request))
    is_at_hand = model.version and model.version.files == model.engine.files
    version: ModelVersion = await (using if is_at_hand else until_disconnect(request.receive, using))
    return version


@contextlib.asynccontextmanager
async def received(request: Request, *, exact_name: bool = False) -> AsyncIterator[tuple[ModelVersion, Body]]:
    """Like `addressed`, for a request that needs the model's codec."""
    async with addressed(request, exact_name=exact_name) as (model, body):
        yield await present_version(request, model), body
