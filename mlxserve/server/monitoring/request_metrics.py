"""Keeps Prometheus's histograms and counters of sequences. vLLM's have vLLM's labels and buckets."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from mlxserve.server.monitoring.record import Trace

_OWN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.4,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
)
_PHASE_SECONDS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
# vLLM's stop at the context limit, which is not known here until a model has loaded.
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_CHOICES = (1, 2, 5, 10, 20)

_HISTOGRAMS = {
    "mlxserve_first_token_seconds": ("Arrival to a first token.", _OWN_SECONDS),
    "mlxserve_latency_seconds": ("Arrival to a choice's last token.", _OWN_SECONDS),
    "vllm:time_to_first_token_seconds": ("Arrival to a first token.", _FIRST_TOKEN_SECONDS),
    "vllm:inter_token_latency_seconds": ("One token to the next.", _TOKEN_SECONDS),
    "vllm:request_time_per_output_token_seconds": ("A sequence's mean time between tokens.", _TOKEN_SECONDS),
    "vllm:e2e_request_latency_seconds": ("Arrival to the last token.", _PHASE_SECONDS),
    "vllm:request_queue_time_seconds": ("Joining the queue to joining the batch.", _PHASE_SECONDS),
    "vllm:request_prefill_time_seconds": ("Joining the batch to the first token.", _PHASE_SECONDS),
    "vllm:request_decode_time_seconds": ("The first token to the last.", _PHASE_SECONDS),
    "vllm:request_inference_time_seconds": ("Joining the batch to the last token.", _PHASE_SECONDS),
    "vllm:request_prompt_tokens": ("Length of a prompt.", _TOKENS),
    "vllm:request_prefill_kv_computed_tokens": ("Length of a prompt, less what was cached.", _TOKENS),
    "vllm:request_generation_tokens": ("Length of a reply.", _TOKENS),
    "vllm:request_max_num_generation_tokens": ("Length of the longest reply to a prompt.", _TOKENS),
    "vllm:request_params_max_tokens": ("The most tokens that a reply was allowed.", _TOKENS),
    "vllm:request_params_n": ("Choices for a prompt.", _CHOICES),
}
_VLLM_REASONS = {
    "stop": "stop",
    "tool_calls": "stop",
    "length": "length",
    "cancelled": "abort",
    "error": "error",
}


def label_values(metric: str, model: str) -> dict[str, str]:
    """Return a metric's labels. vLLM numbers the replicas of a model, and here there is one."""
    return {"model_name": model, "engine": "0"} if metric.startswith("vllm:") else {"model": model}


@dataclass(frozen=True)
class RequestMetrics:
    """The histograms and counters of one model."""

    _histograms: Mapping[str, Histogram]
    _by_reason: Mapping[str, Counter]
    _choices: Counter

    def note_first_token(self, seconds: float) -> None:
        self._observe({"mlxserve_first_token_seconds": seconds, "vllm:time_to_first_token_seconds": seconds})

    def note_later_token(self, seconds: float) -> None:
        self._histograms["vllm:inter_token_latency_seconds"].observe(seconds)

    def note_end(self, trace: Trace) -> None:
        self._choices.labels(trace.outcome).inc()
        self._by_reason[_VLLM_REASONS[trace.outcome]].inc()
        if trace.outcome in ("cancelled", "error"):
            return
        latency_seconds = trace.last_token_at - trace.arrived_at
        decode_seconds = trace.last_token_at - trace.first_token_at
        self._observe(
            {
                "mlxserve_latency_seconds": latency_seconds,
                "vllm:e2e_request_latency_seconds": latency_seconds,
                "vllm:request_queue_time_seconds": trace.admitted_at - trace.queued_at,
                "vllm:request_prefill_time_seconds": trace.first_token_at - trace.admitted_at,
                "vllm:request_decode_time_seconds": decode_seconds,
                "vllm:request_inference_time_seconds": trace.last_token_at - trace.admitted_at,
                "vllm:request_time_per_output_token_seconds": decode_seconds
                / max(trace.generated_tokens - 1, 1),
                "vllm:request_prompt_tokens": trace.prompt_tokens,
                "vllm:request_prefill_kv_computed_tokens": trace.prompt_tokens - trace.cached_tokens,
                "vllm:request_generation_tokens": trace.generated_tokens,
                "vllm:request_params_max_tokens": trace.max_tokens,
            }
        )

    def note_choices(self, lengths: Sequence[int]) -> None:
        """Note the lengths of the replies to one prompt."""
        self._observe(
            {"vllm:request_params_n": len(lengths), "vllm:request_max_num_generation_tokens": max(lengths)}
        )

    def _observe(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


def request_metrics(registry: CollectorRegistry) -> Callable[[str], RequestMetrics]:
    """Return a function that gives a model's metrics. Its first call starts each of their series at 0."""
    histograms = {
        name: Histogram(name, meaning, label_values(name, ""), buckets=buckets, registry=registry)
        for name, (meaning, buckets) in _HISTOGRAMS.items()
    }
    choices = Counter("mlxserve_choices", "Choices, by how they ended.", ["outcome"], registry=registry)
    ended = "vllm:request_success"
    labels = [*label_values(ended, ""), "finished_reason"]
    by_reason = Counter(ended, "Sequences, by how they ended.", labels, registry=registry)

    @functools.cache
    def of_model(model: str) -> RequestMetrics:
        return RequestMetrics(
            {name: family.labels(**label_values(name, model)) for name, family in histograms.items()},
            {
                reason: by_reason.labels(**label_values(ended, model), finished_reason=reason)
                for reason in _VLLM_REASONS.values()
            },
            choices,
        )

    return of_model
