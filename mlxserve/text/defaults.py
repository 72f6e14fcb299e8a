"""Holds the values that a model's requests get for the fields that they leave out."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlxserve.checkpoint.text.sampling import CUTOFF_RANGES, SAMPLING_RANGES
from mlxserve.core.request import Sampling

_ALWAYS_SHOWN = ("temperature", "top_p", "top_k")
_OWN_FIELDS = ("max_tokens", "max_new_tokens", "stop")


@dataclass(frozen=True)
class RequestDefaults:
    """One model's defaults, from its files and the server's flags."""

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    """A limit, as in vLLM: it also lowers a request's own `max_tokens`."""
    stop: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """Where the values above are from. A later source overrides an earlier one."""
    system_prompt: str = ""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    seeds: random.Random | None = field(default=None, compare=False)
    """Where requests without a seed draw theirs, under `--seed`."""

    def next_seed(self) -> int | None:
        """Return the seed for a request that brings none. None leaves it to chance."""
        if self.sampling.seed is None and self.seeds:
            return self.seeds.getrandbits(63)
        return self.sampling.seed

    def overridden(self, values: Mapping[str, Any], source: str) -> "RequestDefaults":
        """Return these defaults with checked `values`, named as the fields here or in Sampling, on top."""
        if not values:
            return self
        own = {name: value for name, value in values.items() if name in _OWN_FIELDS}
        sampling = replace(self.sampling, **{name: values[name] for name in values.keys() - own.keys()})
        return replace(self, sampling=sampling, sources=(*self.sources, source), **own)

    def shown(self) -> dict[str, Any]:
        """Return the values to report: temperature, top-p and top-k, and any other that has an effect."""
        neutral = Sampling()
        values = {
            name: value
            for name in (*SAMPLING_RANGES, *CUTOFF_RANGES, "repetition_window", "seed")
            if (value := getattr(self.sampling, name)) != getattr(neutral, name) or name in _ALWAYS_SHOWN
        }
        return values | {name: value for name in _OWN_FIELDS if (value := getattr(self, name))}
