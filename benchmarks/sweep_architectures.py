"""Serves each of mlx-lm's architectures with tiny random weights, for the list in docs/models.md.

    python benchmarks/sweep_architectures.py [--options] [NAME ...]

Each model answers three requests at once and then a second turn, past its windows, on plain MLX and on the
CPU kernels. Every logprob must be within 0.02 of what mlx-lm gives for the whole sequence in one call.

With --options it takes the types that transformers has too, and changes each option of their configs in turn.
Every change that moves transformers' logprobs must be obeyed or refused.
"""

import argparse
import contextlib
import importlib
import json
import logging
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from compare_options import TOLERANCE, compare_options, has_reference
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_architectures import tiny_config, write_tokenizer

from mlxserve.checkpoint.compat.config import CompatConfig, architectures
from mlxserve.core.memory.elastic import ElasticEngine
from mlxserve.core.request import Output, Request, Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.compat.library import brief
from mlxserve.runtime.compat.patches import patch_model
from mlxserve.runtime.device import detect_device
from mlxserve.runtime.startup import start_engine

# Of the prompts, and of their answers.
LENGTHS = ((45, 6), (5, 20), (21, 12))


@dataclass(frozen=True, order=True)
class Verdict:
    runner: str
    batches: str = ""
    reuses: str = ""


def write_model(name: str, folder: Path) -> Any:
    """Returns it as mlx-lm itself loads it, with the corrections that --options checks."""
    (folder / "config.json").write_text(json.dumps(config := tiny_config(name)))
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{name}")
    model = module.Model(module.ModelArgs.from_dict(config))
    # Routers, biases and decays start out as constants, which would hide mistakes.
    weights = {
        key: array + 0.05 * mx.random.normal(array.shape) if array.dtype == mx.float32 else array
        for key, array in tree_flatten(model.parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_tokenizer(folder)
    model, _ = load_model(folder)
    if name in ("glm", "jamba"):
        patch_model(model, CompatConfig(name, config, name, ""))
    mx.eval(model(mx.array([[1, 2]]), cache=make_prompt_cache(model)))
    return model


def answer(engine: ElasticEngine, reference: Any, prompts: list[tuple[list[int], int]]) -> list[Output]:
    """The first output for each, once all are checked."""
    outputs, first_id = defaultdict(list), engine.stats().steps_total * len(LENGTHS)
    for index, (prompt, count) in enumerate(prompts):
        engine.add(first_id + index, Request(tuple(prompt), count, Sampling(seed=index), logprobs=0))
    while engine.busy:
        for request_id, output in engine.advance():
            outputs[request_id - first_id].append(output)
    for index, (prompt, count) in enumerate(prompts):
        tokens = [output.token for output in outputs[index]]
        logits = reference(mx.array([prompt + tokens[:-1]]), cache=make_prompt_cache(reference))[0, -count:]
        expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[range(count), tokens]
        error = np.abs(expected - [output.logprob.value for output in outputs[index]]).max()
        if not error < TOLERANCE:
            raise ValueError(f"a logprob is off by {error:.2f}")
    return [outputs[index][0] for index in range(len(prompts))]


def serve(folder: Path, reference: Any, attention: Any) -> Verdict:
    settings = EngineSettings(
        folder, dtype="float32", page_tokens=16, max_step_tokens=32, attention=attention, step_seconds=None
    )
    engine, info, _ = start_engine(settings, detect_device())
    rng = np.random.default_rng(0)
    prompts = [(rng.integers(0, 256, length).tolist(), count) for length, count in LENGTHS]
    answer(engine, reference, prompts)
    (second,) = answer(engine, reference, [(prompts[0][0] + prompts[1][0], 3)])
    return Verdict(
        info.runner[0].partition(",")[0],
        "no" if any("one request at a time" in line for line in info.runner) else "yes",
        "yes" if second.cached_tokens >= LENGTHS[0][0] - LENGTHS[0][0] % info.page_tokens else "no",
    )


def agrees_with_itself(model: Any) -> bool:
    """Whether a token that is decoded past the window has the logits that it has in one long call."""
    tokens, caches = mx.arange(LENGTHS[0][0])[None], make_prompt_cache(model)
    model(tokens[:, :-1], cache=caches)
    decoded, whole = model(tokens[:, -1:], cache=caches), model(tokens, cache=make_prompt_cache(model))
    return bool(mx.allclose(decoded[0, -1], whole[0, -1], atol=TOLERANCE).item())


def judge(name: str) -> Verdict:
    with tempfile.TemporaryDirectory() as temporary:
        try:
            reference = write_model(name, folder := Path(temporary))
        except (Exception, SystemExit) as error:
            print(f"{name}: {brief(error)}", file=sys.stderr)
            return Verdict("not tried")
        try:
            verdicts = [serve(folder, reference, attention) for attention in ("gather", "auto")]
        except Exception as error:
            print(f"{name}: {brief(error)}", file=sys.stderr)
            return Verdict("fails" if agrees_with_itself(reference) else "inexact in mlx-lm itself")
    return min(verdicts)


def sweep_options(names: list[str]) -> bool:
    """Prints a line for each type, and tells whether no logprob was wrong."""
    totals: Counter[str] = Counter()
    for name in names or sorted(filter(has_reference, architectures())):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                outcomes = compare_options(name)
        except (Exception, SystemExit) as error:
            print(f"{name}: not tried: {brief(error):.150}", flush=True)
            totals["types not tried"] += 1
            continue
        if (unchanged := outcomes.pop("")) != "obeyed":
            print(f"{name}: {unchanged} with transformers' defaults", flush=True)
            totals[f"types {unchanged}"] += 1
            continue
        totals.update(["types compared", *outcomes.values()])
        listed = {
            kind: [label for label in outcomes if outcomes[label] == kind] for kind in ("refused", "wrong")
        }
        obeyed = sum(outcome == "obeyed" for outcome in outcomes.values())
        print(
            f"{name}: {obeyed} obeyed",
            *(f"{k}: {' '.join(v)}" for k, v in listed.items() if v),
            sep="; ",
            flush=True,
        )
    print(", ".join(f"{count} {what}" for what, count in sorted(totals.items())))
    return not totals["wrong"] and not totals["types wrong"]


def sweep_classes(names: list[str]) -> bool:
    """Prints the table, and tells whether no class failed."""
    names_by_verdict = defaultdict(list)
    for name in names or sorted(set(architectures().values()), key=str.lower):
        with contextlib.redirect_stdout(sys.stderr):  # some classes print
            names_by_verdict[judge(name)].append(name)
    print("| Runner | Batches | Prefix cache | Count | Architectures |\n|---|---|---|---|---|")
    for verdict, names in sorted(names_by_verdict.items(), key=lambda item: -len(item[1])):
        listed = ", ".join(f"`{name}`" for name in names)
        print(f"| {verdict.runner} | {verdict.batches} | {verdict.reuses} | {len(names)} | {listed} |")
    aliases = (f"`{kind}` (`{name}`)" for kind, name in sorted(architectures().items()) if kind != name)
    print(f"\nThese run on the class in brackets, through the compat runner: {', '.join(aliases)}.")
    return Verdict("fails") not in names_by_verdict


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--options", action="store_true", help="compare each option with transformers")
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if not mx.metal.is_available():
        mx.disable_compile()
    sys.exit(not (sweep_options if arguments.options else sweep_classes)(arguments.names))


if __name__ == "__main__":
    main()
