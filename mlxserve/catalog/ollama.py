"""Finds the models in Ollama's store, and never writes there.

manifests/HOST/NAMESPACE/MODEL/TAG      JSON that names layers by digest
blobs/sha256-HEX                        a layer; the model's is a GGUF file
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.catalog.local import LocalModel, entries, file_bytes
from mlxserve.checkpoint.files import read_json, read_text
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

HUB_HOSTS = ("hf.co", "huggingface.co")
# In the order that Ollama consults them.
_MANIFEST_TREES = ("manifests-v2", "manifests")
_LINUX_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_IMPLIED_PREFIX = re.compile(r"^(registry\.ollama\.ai/|ollama\.com/)?(library/)?", re.I)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_MAX_MANIFEST_BYTES = 16 * MIB
_UNUSED_LAYERS = {
    "template": "its template (the GGUF file's own is used, or a built-in one)",
    "messages": "its messages",
}


class _OtherFormatError(UserError):
    """The model is intact, but Ollama does not hold it as one GGUF file."""


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside a model's weights. Models that share their weights may differ in it."""

    name: str
    parameters: Mapping[str, Any]
    """Under Ollama's names, and unchecked."""
    system_prompt: str
    unused_parts: tuple[str, ...]


def models() -> list[LocalModel]:
    return [_read_model(store, manifest, name) for store, manifest, name in _manifests()]


def modelfile(model: str, weights: Path) -> Modelfile | None:
    """Read the Modelfile of MODEL as the user typed it. None unless its `weights` are Ollama's."""
    found = find(re.sub(r"(?i)^ollama:", "", model))
    if found is None or found.path != weights:
        return None
    store, manifest = next((store, path) for store, path, name in _manifests() if name == found.name)
    layers = {str(layer["mediaType"]).removeprefix(_LAYER): layer for layer in _layers(store, manifest)}
    try:
        parameters = read_json(_blob(store, layers["params"])) if "params" in layers else {}
        system_prompt = read_text(_blob(store, layers["system"])) if "system" in layers else ""
    except (UserError, KeyError, TypeError, ValueError):
        raise UserError(
            f"The parameters or the system prompt of Ollama's {found.name} are missing or damaged. "
            "Pull or create the model again with Ollama."
        ) from None
    unused_parts = tuple(words for kind, words in _UNUSED_LAYERS.items() if kind in layers)
    return Modelfile(found.name, parameters, system_prompt, unused_parts)


def projector_of(weights: Path) -> Path | None:
    """Return the blob of the vision projector that a manifest lists beside these weights."""
    for store, manifest, _ in _manifests():
        with contextlib.suppress(UserError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
            layers = {layer["mediaType"]: layer for layer in _layers(store, manifest)}
            if f"{_LAYER}projector" in layers and _blob(store, layers[f"{_LAYER}model"]) == weights:
                return _blob(store, layers[f"{_LAYER}projector"])
    return None


def find(name: str) -> LocalModel | None:
    wanted = _shortest(name).casefold()
    matches = [_read_model(*each) for each in _manifests() if wanted in short_names(each[2].casefold())]
    return min(matches, key=lambda model: len(model.name), default=None)


def short_names(name: str) -> list[str]:
    """Return all that a model answers to. One that came from Hugging Face answers to its id there."""
    host, _, rest = name.partition("/")
    names = [name, rest] if host in HUB_HOSTS else [name]
    return [*names, *(each.removesuffix(":latest") for each in names)]


def _manifests() -> Iterator[tuple[Path, Path, str]]:
    """Yield each model's store, manifest and name. Of two with one name, Ollama takes the first."""
    seen = set()
    for store in _stores():
        paths = [store / tree for tree in _MANIFEST_TREES]
        for _ in ("host", "namespace", "model", "tag"):
            paths = [entry for path in paths for entry in entries(path)]
        for path in paths:
            name = _shortest("/".join(path.parts[-4:-1]) + f":{path.name}")
            if name.casefold() not in seen:
                seen.add(name.casefold())
                yield store, path, name


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen)).absolute()]
    return [Path.home() / ".ollama" / "models", _LINUX_SERVICE_STORE]


def _shortest(name: str) -> str:
    return _IMPLIED_PREFIX.sub("", name)


def _read_model(store: Path, manifest: Path, name: str) -> LocalModel:
    try:
        blob = _model_blob(store, manifest)
    except UserError as error:
        is_other_format = isinstance(error, _OtherFormatError)
        return LocalModel(name, "ollama", "gguf", manifest, 0, str(error), is_other_format=is_other_format)
    problem = None if os.path.isfile(blob) else f"{blob} is missing. Pull the model again with Ollama."
    return LocalModel(name, "ollama", "gguf", blob, file_bytes(blob), problem, manifest=manifest)


def _model_blob(store: Path, manifest: Path) -> Path:
    try:
        layers = _layers(store, manifest)
        weights = [_blob(store, layer) for layer in layers if layer["mediaType"] == f"{_LAYER}model"]
        has_adapter = any(layer["mediaType"] == f"{_LAYER}adapter" for layer in layers)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise UserError(f"{manifest} is not a valid manifest. Pull the model again with Ollama.") from None
    if has_adapter:
        raise UserError("It has a LoRA adapter, which mlxserve does not apply. Use a merged model.")
    if not weights:
        raise _OtherFormatError("Ollama holds no GGUF file for it. Use the model's Hugging Face repository.")
    if len(weights) > 1:
        raise _OtherFormatError("Ollama holds it as several blobs. Use the model's Hugging Face repository.")
    return weights[0]


def _layers(store: Path, manifest: Path) -> list[Any]:
    """Return a manifest's layers. If it lists one for each of Ollama's runners, take the one with a GGUF."""
    content = _read_manifest(manifest)
    if "manifests" not in content:
        return list(content["layers"] or [])
    for child in content["manifests"]:
        if "digest" in child and os.path.isfile(blob := _blob(store, child)):
            child = _read_manifest(blob)
        layers = list(child.get("layers") or [])
        if any(layer["mediaType"] == f"{_LAYER}model" for layer in layers):
            return layers
    return []


def _read_manifest(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path) or file_bytes(path) > _MAX_MANIFEST_BYTES:
        raise ValueError(path)
    return read_json(path)


def _blob(store: Path, layer: Any) -> Path:
    if (match := _DIGEST.fullmatch(layer["digest"])) is None:
        raise ValueError(layer)
    return store / "blobs" / f"sha256-{match[1]}"
