"""A reply, as its caller sees it while it is being made."""

import math
import threading
from typing import Self

from llmlab.engine.job import Job
from llmlab.engine.passes import prompt_bar
from llmlab.engine.run import Run
from llmlab.engine.scheduler import Scheduler
from llmlab.engine.step import Step


class Stream:
    """The steps of a reply, computed as they are asked for."""

    def __init__(self, job: Job, scheduler: Scheduler) -> None:
        self.progress = True  # whether a long prompt shows a progress bar
        self._job, self._scheduler = job, scheduler
        self._lock = threading.RLock()  # for the same reason as the scheduler's
        scheduler.submit(job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        try:
            step = self._next()
        except KeyboardInterrupt:
            self.close()
            raise
        if step:
            return step
        error = self._job.error
        if isinstance(error, StopIteration):  # it would pass for the stream's end
            raise RuntimeError("A sampler raised StopIteration.") from error
        raise error or StopIteration

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps so far."""
        return tuple(self._job.reply.steps)

    def start(self) -> Self:
        """Let it run to its end, in the same passes as the context's other requests.

        It keeps its slot until then, and its steps wait to be read.
        """
        self._job.wanted = math.inf
        return self

    def cancel(self) -> None:
        """Stop before the next token. Any thread may call this."""
        self._job.cancelled = True

    def close(self) -> None:
        """Cancel, and wait until the slot is free."""
        self.cancel()
        self._scheduler.tidy()

    def result(self) -> Run:
        """Generate whatever is left, and give the record of the whole reply."""
        try:
            for _ in self.start():
                pass
        except KeyboardInterrupt:
            self.close()
            raise
        assert self._job.run is not None
        return self._job.run

    def _next(self) -> Step | None:
        job = self._job
        with self._lock:
            job.wanted = max(job.wanted, job.read + 1)
            self._wait()
            if job.read == len(job.reply.steps):
                return None
            job.read += 1
            return job.reply.steps[job.read - 1]

    def _wait(self) -> None:
        job = self._job
        if job.is_reading:
            with prompt_bar(len(job.reply.ids), self.progress) as bar:
                while job.is_reading and not job.has_news:
                    self._scheduler.work_for(job)
                    bar.advance(job.use.reused + job.use.evaluated - bar.done if job.use else 0)
        while not job.has_news:
            self._scheduler.work_for(job)
