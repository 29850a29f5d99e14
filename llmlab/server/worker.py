"""The thread that runs the generation loop and passes each step to its request, and the server's metrics."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llmlab.context import Context
from llmlab.engine.sequence import Sequence
from llmlab.errors import InputError, ServerError
from llmlab.records.step import Step

RECENT = 64  # forward passes, over which a speed is averaged
MEANINGS = {  # the help text of each Prometheus metric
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
    """Tokens and seconds of prefill, and then of decode."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0
    tokens: int = 0
    seconds: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*map(add, self, other))


@dataclass(eq=False)
class Task:
    """One reply that a client is waiting for. Its seconds include the passes that it shared."""

    sequence: Sequence
    index: int  # among its request's replies
    notify: Callable[["Task", Step | None], None]  # called for each step, then with None
    work: Work = Work()  # noqa: RUF009 (it is a tuple)

    def catch_up(self, seconds: float) -> Work:
        """Pass on the steps that the last pass added, and give the work that it did."""
        sequence, done = self.sequence, self.work
        steps, read = sequence.steps[done.tokens :], sequence.evaluated
        new = Work(read - done.prompt_tokens, 0, len(steps), 0)
        if new.prompt_tokens:
            new = new._replace(prompt_seconds=seconds)
        elif steps:
            new = new._replace(seconds=seconds)
        self.work = done.plus(new)
        for step in steps:
            self.notify(self, step)
        return new


class Worker:
    """Runs the scheduler on a thread of its own, for as long as there are tasks."""

    def __init__(self, context: Context, queue: int) -> None:
        self.context, self.meter = context, Meter()
        self.tasks: tuple[Task, ...] = ()  # replaced whole, so that any thread may read it
        self._places, self._held = len(context.slots) + queue, 0
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="llmlab worker", daemon=True)
        self._thread.start()

    @contextmanager
    def places(self, count: int) -> Iterator[Callable[[list[Task]], None]]:
        """Reserve `count` places in the slots or the queue. Yields the function that puts tasks in them."""
        if count > self._places:
            raise InputError(
                f"prompt and n ask for {count:,} replies, and the slots and the queue hold "
                f"{self._places:,}."
            )
        with self._changed:
            if len(self.tasks) + self._held + count > self._places:
                raise ServerError("Every slot is busy and the queue is full. Try again soon.", 503)
            self._held += count
        ready: list[Task] = []
        try:
            yield ready.extend
        finally:
            with self._changed:
                self._held -= count
                self._start(ready)

    def close(self) -> None:
        """Cancel whatever is under way, and wait for it to end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _start(self, tasks: list[Task]) -> None:
        if tasks and self._is_closed:
            raise ServerError("The server is stopping.", 503)
        for task in tasks:
            task.sequence.run_to_end()  # it keeps its slot, however slowly its client reads
            self.context.scheduler.add(task.sequence)
        self.tasks += tuple(tasks)
        self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.tasks or self._is_closed)
                if not self.tasks:
                    return
                if self._is_closed:
                    for task in self.tasks:
                        task.sequence.cancel()
            self._step()

    def _step(self) -> None:
        started = time.perf_counter()
        try:
            self.context.scheduler.step()
        except Exception as error:  # outside any one request, so all fail, and the server goes on
            for task in self.tasks:
                task.sequence.cancel(error)
        seconds = time.perf_counter() - started
        # Found first, since a sequence that ends after this may yet have steps to pass on.
        ended = [task for task in self.tasks if task.sequence.run or task.sequence.error]
        longest = max(len(slot.cache) for slot in self.context.slots)
        self.meter.add([task.catch_up(seconds) for task in self.tasks], longest)
        with self._changed:
            self.tasks = tuple(task for task in self.tasks if task not in ended)
        for task in ended:
            task.notify(task, None)


class Meter:
    """Counts the work done, for /metrics. One thread adds to it, and any may read it."""

    def __init__(self) -> None:
        self._total, self._passes, self._busy, self._longest = Work(), 0, 0, 0
        self._prefills: deque[tuple[int, float]] = deque(maxlen=RECENT)
        self._decodes: deque[tuple[int, float]] = deque(maxlen=RECENT)

    def add(self, step: list[Work], longest: int) -> None:
        """Count one forward pass. `step` has the work that it did for each request."""
        if not (busy := [work for work in step if any(work)]):
            return
        whole = Work(*map(sum, zip(*busy, strict=True)))
        self._total, self._longest = self._total.plus(whole), max(self._longest, longest)
        self._passes, self._busy = self._passes + 1, self._busy + len(busy)
        if whole.prompt_seconds:
            self._prefills.append((whole.prompt_tokens, whole.prompt_seconds))
        if whole.seconds:  # a first token comes with its prompt, and takes no time of its own
            self._decodes.append((sum(work.tokens for work in busy if work.seconds), whole.seconds))

    def readings(self) -> dict[str, float]:
        return {
            "prompt_tokens_total": self._total.prompt_tokens,
            "prompt_seconds_total": self._total.prompt_seconds,
            "tokens_predicted_total": self._total.tokens,
            "tokens_predicted_seconds_total": self._total.seconds,
            "n_decode_total": self._passes,
            "n_tokens_max": self._longest,
            "prompt_tokens_seconds": _speed(list(self._prefills.copy())),
            "predicted_tokens_seconds": _speed(list(self._decodes.copy())),
            "n_busy_slots_per_decode": self._busy / max(self._passes, 1),
        }


def _speed(passes: list[tuple[int, float]]) -> float:
    return sum(tokens for tokens, _ in passes) / (sum(seconds for _, seconds in passes) or 1)


def as_prometheus(readings: Mapping[str, float]) -> bytes:
    return generate_latest(_Collector(readings))


@dataclass
class _Collector:
    readings: Mapping[str, float]

    def collect(self) -> Iterator[Metric]:
        for name, value in self.readings.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"llamacpp:{name}", MEANINGS[name], value)
