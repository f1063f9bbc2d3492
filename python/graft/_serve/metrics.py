"""What /metrics reports."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .runner import Runner

# The engine's statistics, by their fields.
GAUGES = {
    "running": ("requests_running", "Answers that the engine is running"),
    "waiting": ("requests_waiting", "Answers in the engine's queue"),
    "pages": ("cache_pages", "Pages of the cache"),
    "used_pages": ("cache_used_pages", "Pages that answers hold"),
    "cache_tokens": ("cache_tokens", "Tokens that the pages can hold"),
    "cache_bytes": ("cache_bytes", "Memory of the cache"),
}
COUNTERS = {
    "steps": "Steps of the engine",
    "computed_tokens": "Tokens that the model has run on",
    "cached_tokens": "Tokens that came from the prefix cache",
    "generated_tokens": "Tokens that were generated",
    "drafted_tokens": "Tokens that were guessed ahead",
    "accepted_tokens": "Guesses that were right",
    "preemptions": "Times that an answer gave up its pages",
    "step_seconds": "Time in steps",
    "wait_seconds": "Time in steps that was spent waiting for the device",
}
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class EngineCollector(Collector):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def collect(self) -> Iterator[Metric]:
        stats = self._runner.stats._asdict()
        for field, (name, meaning) in GAUGES.items():
            yield GaugeMetricFamily(f"graft_{name}", meaning, stats[field])
        for field, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"graft_{field}", meaning, stats[field])


class Metrics:
    def __init__(self, runner: Runner) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(EngineCollector(runner))
        prometheus.ProcessCollector(registry=self._registry)
        self.responses = self._counter("responses", "By HTTP status", "status")
        self.finished = self._counter("finished", "Answers that have ended", "reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts")
        self.first_token = self._times(
            "time_to_first_token", "From a request's arrival"
        )
        self.token = self._times("time_per_token", "An answer's mean, after its first")
        self.answer = self._times(
            "answer", "From a request's arrival to its last token"
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        name = f"graft_{name}"
        return prometheus.Counter(name, meaning, labels, registry=self._registry)

    def _times(self, name: str, meaning: str) -> prometheus.Histogram:
        name, registry = f"graft_{name}_seconds", self._registry
        return prometheus.Histogram(name, meaning, buckets=SECONDS, registry=registry)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
