"""What the engines, the ledger and the clients' counts report, as Prometheus's gauges and counters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mlxserve.core.ledger import Snapshot
from mlxserve.server.activity import ClientCounts
from mlxserve.server.model import ServedModel
from mlxserve.server.request_metrics import label_values
from mlxserve.server.status import model_status, problems

# Keys of `_figures`, what they mean, and vLLM's names for them.
_MODEL_FIGURES = {
    "loaded": ("1 while the model is in memory.",),
    "running": ("Sequences in the batch.", "vllm:num_requests_running"),
    "waiting": ("Sequences in the queue.", "vllm:num_requests_waiting"),
    "weights_bytes": ("Size of the weights in memory.",),
    "kv_capacity_bytes": ("The most that the KV pool may grow to.",),
    "kv_allocated_bytes": ("Size of the KV pool now.",),
    "kv_used_bytes": ("KV memory that running sequences hold.",),
    "kv_used_ratio": ("Used KV memory over the pool's capacity, from 0 to 1.", "vllm:kv_cache_usage_perc"),
    "steps_total": ("Engine steps.",),
    "prompt_tokens_total": (
        "Prompt tokens admitted, cached ones included.",
        "vllm:prompt_tokens_total",
        "vllm:prefix_cache_queries_total",
    ),
    "cached_tokens_total": (
        "Prompt tokens that came from the prefix cache, in memory or on disk.",
        "vllm:prompt_tokens_cached_total",
    ),
    "memory_hit_tokens_total": ("Prompt tokens that were found in memory.", "vllm:prefix_cache_hits_total"),
    "memory_miss_tokens_total": (
        "Prompt tokens that were not found in memory.",
        "vllm:external_prefix_cache_queries_total",
    ),
    "disk_hit_tokens_total": ("Prompt tokens that came from disk.", "vllm:external_prefix_cache_hits_total"),
    "disk_read_bytes_total": ("Read from the disk cache.",),
    "disk_written_bytes_total": ("Written to the disk cache.",),
    "prefill_tokens_total": ("Prompt tokens computed, again after a preemption.",),
    "generated_tokens_total": ("Tokens sampled.", "vllm:generation_tokens_total"),
    "guessed_tokens_total": ("Guesses that speculation checked.", "vllm:spec_decode_num_draft_tokens_total"),
    "accepted_tokens_total": ("Guesses that were right.", "vllm:spec_decode_num_accepted_tokens_total"),
    "preemptions_total": ("Sequences that gave up their pages to others.", "vllm:num_preemptions_total"),
    "restarts_total": ("Engines that were replaced after a fault.",),
}
_CLIENT_FIGURES = {
    "open_requests": "HTTP requests that have not ended.",
    "requests_total": "HTTP requests that have ended, other than successful polls.",
    "refusals_total": "Those of them that got a 4xx or a 503.",
    "prompt_tokens_total": "Prompt tokens queued, cached ones included.",
    "cached_tokens_total": "Prompt tokens that came from the prefix cache.",
    "generated_tokens_total": "Tokens of replies.",
}


def _figures(model: ServedModel) -> dict[str, Any]:
    status, info = model_status(model), model.engine.info
    memory_hit_tokens = status["cached_tokens_total"] - status["disk_hit_tokens_total"]
    return status | {
        "loaded": status["state"] == "ready",
        "kv_used_ratio": status["kv_used_tokens"] / max(info.kv_capacity_tokens, 1) if info else 0,
        "memory_hit_tokens_total": memory_hit_tokens,
        "memory_miss_tokens_total": status["prompt_tokens_total"] - memory_hit_tokens,
    }


class EngineCollector(Collector):
    def __init__(
        self,
        models: Sequence[ServedModel],
        memory: Callable[[], Snapshot],
        memory_problem: Callable[[], str | None],
    ) -> None:
        self._models = models
        self._memory = memory
        self._memory_problem = memory_problem

    def collect(self) -> Iterator[Metric]:
        by_model, memory = {model.name: _figures(model) for model in self._models}, self._memory()
        for key, (meaning, *vllm_names) in _MODEL_FIGURES.items():
            kind = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            for name in (f"mlxserve_{key}", *vllm_names):
                family = kind(name, meaning)
                for model, figures in by_model.items():
                    family.add_sample(name, label_values(name, model), figures[key])
                yield family
        is_healthy = not problems(self._models, self._memory_problem())
        yield GaugeMetricFamily("mlxserve_healthy", "1 while /health is 200.", is_healthy)
        yield GaugeMetricFamily("mlxserve_memory_limit_bytes", "The memory budget.", memory.limit_bytes)
        yield GaugeMetricFamily("mlxserve_memory_used_bytes", "Use of the budget.", memory.used_bytes)


class ClientCollector(Collector):
    """Gives each key's counts. The names are fixed at the start, so no request can add a label."""

    def __init__(self, clients: Mapping[str, ClientCounts]) -> None:
        self._clients = clients

    def collect(self) -> Iterator[Metric]:
        for key, meaning in _CLIENT_FIGURES.items():
            kind = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            family = kind(f"mlxserve_client_{key}", meaning, labels=["client"])
            for name, counts in self._clients.items():
                family.add_metric([name], getattr(counts, key))
            yield family
