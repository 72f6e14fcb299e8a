"""Repositories, and the stores of other programs, laid out as they lay them out."""

import hashlib
import json
import random

from mlxserve.catalog.listing import list_models
from mlxserve.catalog.locate import locate

MODEL_LAYER = "application/vnd.ollama.image.model"
WEIGHTS = random.Random(0).randbytes(200_000)


def find(model, **options):
    return locate(model, lambda progress: None, **options)


def listed():
    """Returns what `list` shows, having checked that each name leads to its own model."""
    models = list_models()
    for model in models:
        if model.runnable:
            assert {str(find(name)) for name in (model.name, *model.aliases)} == {model.path}
    return {model.name: model for model in models}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def add_repo(hub, folder, files, repo_id="maker/m"):
    for name, data in files.items():
        write(folder / "repos" / repo_id / name, data)
    hub.repos[repo_id] = folder / "repos" / repo_id


def ollama_layer(store, data, media_type=MODEL_LAYER):
    digest = hashlib.sha256(data).hexdigest()
    write(store / "blobs" / f"sha256-{digest}", data)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}


def add_to_ollama(store, place, data, more_layers=(), tree="manifests"):
    """`place` is HOST/NAMESPACE/MODEL/TAG. Returns the path of the weights."""
    template = ollama_layer(store, b"{{ .Prompt }}", "application/vnd.ollama.image.template")
    layer = ollama_layer(store, data)
    manifest = {"schemaVersion": 2, "layers": [template, layer, *more_layers]}
    write(store / tree / place, json.dumps(manifest).encode())
    return store / "blobs" / layer["digest"].replace(":", "-")
