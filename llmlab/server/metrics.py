"""Counting the work done, for Prometheus."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

RECENT = 64  # passes, over which a speed is taken
MEANINGS = {
    "prompt_tokens_total": "Prompt tokens evaluated.",
    "prompt_seconds_total": "Seconds that requests spent on their prompts.",
    "tokens_predicted_total": "Tokens generated.",
    "tokens_predicted_seconds_total": "Seconds that requests spent on generating.",
    "n_decode_total": "Forward passes.",
    "n_tokens_max": "The most tokens that a slot has held.",
    "prompt_tokens_seconds": "One request's recent speed on its prompt, in tokens a second.",
    "predicted_tokens_seconds": "One request's recent speed of generating, in tokens a second.",
    "n_busy_slots_per_decode": "The mean number of requests in a pass.",
    "requests_processing": "Requests that have a slot.",
    "requests_deferred": "Requests that wait for one.",
    "kv_cache_tokens": "Tokens in all slots.",
    "kv_cache_usage_ratio": "The same, as a share of what the slots can hold.",
}


class Work(NamedTuple):
    prompt_tokens: int = 0
    prompt_seconds: float = 0
    tokens: int = 0
    seconds: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*map(add, self, other))


class Meter:
    """One thread adds to it, and any may read it."""

    def __init__(self) -> None:
        self._total, self._passes, self._busy, self._longest = Work(), 0, 0, 0
        self._reading: deque[tuple[int, float]] = deque(maxlen=RECENT)
        self._writing: deque[tuple[int, float]] = deque(maxlen=RECENT)

    def add(self, step: Sequence[Work], longest: int) -> None:
        """What one step of the scheduler did for each request."""
        if not (busy := [work for work in step if any(work)]):
            return
        whole = Work(*map(sum, zip(*busy, strict=True)))
        self._total, self._longest = self._total.plus(whole), max(self._longest, longest)
        self._passes, self._busy = self._passes + 1, self._busy + len(busy)
        if whole.prompt_seconds:
            self._reading.append((whole.prompt_tokens, whole.prompt_seconds))
        if whole.seconds:  # a first token comes with its prompt, and takes no time of its own
            self._writing.append((sum(work.tokens for work in busy if work.seconds), whole.seconds))

    def readings(self) -> dict[str, float]:
        return {
            "prompt_tokens_total": self._total.prompt_tokens,
            "prompt_seconds_total": self._total.prompt_seconds,
            "tokens_predicted_total": self._total.tokens,
            "tokens_predicted_seconds_total": self._total.seconds,
            "n_decode_total": self._passes,
            "n_tokens_max": self._longest,
            "prompt_tokens_seconds": _speed(self._reading.copy()),
            "predicted_tokens_seconds": _speed(self._writing.copy()),
            "n_busy_slots_per_decode": self._busy / max(self._passes, 1),
        }


def as_prometheus(readings: Mapping[str, float]) -> bytes:
    return generate_latest(_Collector(readings))


@dataclass
class _Collector:
    readings: Mapping[str, float]

    def collect(self) -> Iterator[Metric]:
        for name, value in self.readings.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"llamacpp:{name}", MEANINGS[name], value)


def _speed(passes: Sequence[tuple[int, float]]) -> float:
    return sum(tokens for tokens, _ in passes) / (sum(seconds for _, seconds in passes) or 1)
