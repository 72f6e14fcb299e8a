"""Changes each option of a tiny model's config in turn, and compares mlxserve's logprobs with transformers'.

sweep_architectures.py runs this. An option that moves transformers' output must be obeyed or refused.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import numpy as np
import torch
import transformers
from tiny_architectures import shrunk_config, write_tokenizer

from mlxserve.checkpoint.compat.config import architectures
from mlxserve.checkpoint.opening import CompatCheckpoint, open_model
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.compat.building import build
from mlxserve.runtime.compat.model import CompatModel
from mlxserve.runtime.compat.options import refuse_ignored_options
from mlxserve.runtime.device import detect_device
from mlxserve.runtime.startup import start_engine
from mlxserve.sizing.compat_probe import Recipe

Outcome = Literal["obeyed", "refused", "wrong"]

TOLERANCE = 0.02
# Shorter than any window, past which a class without one is not served.
_PROMPT = tuple(np.random.default_rng(0).integers(3, 256, 14).tolist())
_TRAINED = {"original_max_position_embeddings": 64}
_SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 8.0, **_TRAINED},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **_TRAINED,
    },
}
_UNSET_NUMBERS = ("softcap", "soft_cap", "clip", "limit")


def has_reference(model_type: str) -> bool:
    return model_type in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def compare_options(model_type: str) -> dict[str, Outcome]:
    """Returns the outcome for the unchanged config, under "", and for each change that matters."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = _reference(shrunk_config(model_type, architectures()[model_type]))
        _randomize(model)
        model.save_pretrained(folder)
        write_tokenizer(folder)
        values = json.loads((folder / "config.json").read_text())
        usual = _logprobs(model)
        outcomes = {"": _outcome(folder, values, usual)}
        for label, change in _changes(values) if outcomes[""] == "obeyed" else ():
            try:
                other = _reference(values | change)
                other.load_state_dict(model.state_dict())
                expected = _logprobs(other)
            except Exception:  # transformers objects, or needs other tensors, which a loader checks
                continue
            if np.abs(expected - usual).max() > 2 * TOLERANCE:
                outcomes[label] = _outcome(folder, values | change, expected)
    return outcomes


def _changes(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in values.items():
        others: list[Any] = []
        if isinstance(value, bool) and key != "tie_word_embeddings":
            others = [not value]
        elif isinstance(value, float) and "dropout" not in key and "initializer" not in key:
            others = [0.3 if "eps" in key else value * 0.5 or 0.5]
        elif value is None and any(word in key for word in _UNSET_NUMBERS):
            others = [0.7]
        elif isinstance(value, str) and "act" in key:
            others = [name for name in ("silu", "gelu", "relu", "tanh") if not value.startswith(name)]
        for other in others:
            yield f"{key}={other}", {key: other}
    yield "is_causal=False", {"is_causal": False}
    rope = values.get("rope_parameters") or {}
    if "rope_theta" in rope:
        plain = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        yield "rope_theta=50", {"rope_parameters": rope | {"rope_theta": 50.0}}
        share = {"partial_rotary_factor": rope.get("partial_rotary_factor", 1.0) / 2}
        yield "partial_rotary_factor", {"rope_parameters": rope | share, **share}
        for name, scaling in _SCALINGS.items():
            yield f"rope_type={name}", {"rope_parameters": plain | scaling}


def _reference(values: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()


def _randomize(model: Any) -> None:
    """Weights are large enough that a wrong option moves the logits well past the tolerance."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.15)
        else:
            parameter.data += 0.1 * torch.randn_like(parameter)


def _of_prompt(logits: Any) -> Any:
    logits = np.array(logits, np.float64)[:-1]
    return (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[range(len(logits)), _PROMPT[1:]]


def _logprobs(model: Any) -> Any:
    with torch.no_grad():
        return _of_prompt(model(input_ids=torch.tensor([_PROMPT]), use_cache=False).logits[0].numpy())


def _outcome(folder: Path, values: dict[str, Any], expected: Any) -> Outcome:
    (folder / "config.json").write_text(json.dumps(values))
    try:
        found = _served_logprobs(folder)
    except UserError as error:
        print(f"{values['model_type']}: {error}", file=sys.stderr)
        return "refused"
    return "obeyed" if np.abs(found - expected).max() < TOLERANCE else "wrong"


def _served_logprobs(folder: Path) -> Any:
    settings = EngineSettings(folder, dtype="float32", attention="gather", max_step_tokens=16, max_num_seqs=1)
    checkpoint, device = open_model(folder), detect_device()
    if isinstance(checkpoint, CompatCheckpoint):  # without the engine, whose start is most of the time
        recipe = Recipe.of(checkpoint.config, checkpoint.tensors, settings, device.info)
        module, dtype = build(recipe)
        refuse_ignored_options(recipe.config)
        model = CompatModel(module, [], dtype)
        return _of_prompt(model.raw_logits(mx.array([_PROMPT]), model.new_caches(), len(_PROMPT))[0])
    engine, _, _ = start_engine(settings, device)
    engine.add(0, Request(_PROMPT, 1, prompt_logprobs=0))
    events = []
    while engine.busy:
        events += engine.advance()
    return np.array([logprob.value for logprob in events[0][1].prompt_logprobs])
