"""Lists every model on this disk, each under a name that `locate` resolves to it."""

import contextlib
import os
from dataclasses import dataclass

from mlxserve.catalog import ollama
from mlxserve.catalog.aliases import aliases
from mlxserve.catalog.cache import cached_repos
from mlxserve.catalog.examine import examine
from mlxserve.catalog.local import LocalModel, lm_studio_models
from mlxserve.catalog.variants import quantization_in


@dataclass(frozen=True)
class ListedModel:
    name: str
    aliases: tuple[str, ...]
    source: str
    format: str
    quantization: str | None
    size_bytes: int
    path: str
    runnable: bool
    problem: str | None


def list_models() -> list[ListedModel]:
    return [_describe(name, model) for name, model in local_models().items()]


def local_models() -> dict[str, LocalModel]:
    """Return each model under its name in the list. It opens no weights, so it is quick enough to repeat."""
    cached: list[LocalModel] = []
    for repo in cached_repos():
        with contextlib.suppress(OSError):  # its disk has gone
            cached += [model for each in repo.revisions() for model in repo.models(each)]
    # In `locate`'s order: a name that an earlier source answers to needs its prefix.
    taken: set[str] = set()
    named = {}
    for models in (cached, ollama.models(), lm_studio_models()):
        for model in models:
            is_hidden = model.name.casefold() in taken or os.path.exists(model.name)
            named[f"{model.source}:{model.name}" if is_hidden else model.name] = model
        taken |= {name.casefold() for model in models for name in answers_to(model)}
    return named


def aliases_of(model: LocalModel) -> tuple[str, ...]:
    if model.source != "hf" or model.problem:
        return ()
    return tuple(alias for alias, target in aliases().items() if target.casefold() == model.name.casefold())


def answers_to(model: LocalModel) -> list[str]:
    if model.source == "ollama":
        return ollama.short_names(model.name)
    names = [model.name, model.name.partition(":")[0]]
    return [*names, *(f"{host}/{name}" for host in ollama.HUB_HOSTS for name in names), *aliases_of(model)]


def named_quantization(model: LocalModel) -> str | None:
    """A file's name can say more than its header: UD-Q4_K_XL files call themselves Q4_K_M."""
    return quantization_in(model.variant.stem) if model.variant else None


def _describe(name: str, model: LocalModel) -> ListedModel:
    findings = examine(model)
    return ListedModel(
        name=name,
        aliases=aliases_of(model),
        source=model.source,
        format=model.format,
        quantization=named_quantization(model) or findings.quantization,
        size_bytes=model.size_bytes,
        path=str(model.path),
        runnable=findings.problem is None,
        problem=findings.problem,
    )
