"""Lists every model on this disk, each under a name that `locate` resolves to it."""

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
    cached = [model for repo in cached_repos() for each in repo.revisions() for model in repo.models(each)]
    # In `locate`'s order: a name that an earlier source answers to needs its prefix.
    taken: set[str] = set()
    listed = []
    for models in (cached, ollama.models(), lm_studio_models()):
        listed += [_describe(model, taken) for model in models]
        taken |= {name.casefold() for model in models for name in _answers_to(model)}
    return listed


def _aliases_of(model: LocalModel) -> tuple[str, ...]:
    if model.source != "hf" or model.problem:
        return ()
    return tuple(alias for alias, target in aliases().items() if target.casefold() == model.name.casefold())


def _answers_to(model: LocalModel) -> list[str]:
    if model.source == "ollama":
        return ollama.short_names(model.name)
    names = [model.name, model.name.partition(":")[0]]
    return [*names, *(f"{host}/{name}" for host in ollama.HUB_HOSTS for name in names), *_aliases_of(model)]


def _describe(model: LocalModel, taken: set[str]) -> ListedModel:
    findings = examine(model)
    is_hidden = model.name.casefold() in taken or os.path.exists(model.name)
    # A file's name can say more than its header: UD-Q4_K_XL files call themselves Q4_K_M.
    named = quantization_in(model.variant.stem) if model.variant else None
    return ListedModel(
        name=f"{model.source}:{model.name}" if is_hidden else model.name,
        aliases=_aliases_of(model),
        source=model.source,
        format=model.format,
        quantization=named or findings.quantization,
        size_bytes=model.size_bytes,
        path=str(model.path),
        runnable=findings.problem is None,
        problem=findings.problem,
    )
