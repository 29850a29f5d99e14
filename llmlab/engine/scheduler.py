"""The generation loop. Everything that generates goes through here.

It has no thread of its own. Whoever needs a token takes a turn, and a turn is one forward pass
for every request that can use it.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from llmlab.engine.job import Job
from llmlab.engine.lane import Lane
from llmlab.engine.log import Log
from llmlab.engine.pool import Pool
from llmlab.engine.run import Run
from llmlab.engine.slot import Slot
from llmlab.errors import InputError
from llmlab.transformer.batch import Feed
from llmlab.transformer.decoder import BATCH_TOKENS

T = TypeVar("T")


class Scheduler:
    def __init__(self, pool: Pool, log: Log[Run]) -> None:
        self._pool, self._log = pool, log
        # Held weakly, so that a stream that its caller has dropped frees its slot.
        self._jobs: weakref.WeakValueDictionary[int, Job] = weakref.WeakValueDictionary()
        # In Python 3.14, Ctrl-C can leave a `with` block's lock held. Its thread must still get in.
        self._line, self._lock = threading.RLock(), threading.RLock()
        self._thread: int | None = None  # whose turn it is

    def submit(self, job: Job) -> None:
        self._jobs[id(job)] = job

    def alone(self, work: Callable[[], T]) -> T:
        """Take a turn with the slots. Only plain `with` blocks, since Ctrl-C can come anywhere."""
        if self._thread == threading.get_ident():
            raise InputError("A sampler cannot use the context that it runs in. Give it another.")
        with self._line, self._lock:  # waiting in line keeps a busy thread from taking every turn
            pass
        with self._lock:
            try:
                self._thread = threading.get_ident()
                return work()
            finally:
                self._thread = None

    def work_for(self, job: Job) -> None:
        """Take one turn, unless somebody else's has already done what `job` needs."""
        self._take_turn(lambda: not job.has_news)

    def work(self) -> None:
        """Take one turn, for whichever jobs want it."""
        self._take_turn(lambda: True)

    def tidy(self) -> None:
        """End the jobs that have been cancelled."""
        self._take_turn(lambda: False)

    def free_slots(self) -> list[Slot]:
        taken = {job.slot for job in self._open_jobs()}
        return [slot for slot in self._pool.slots if slot not in taken]

    def vacate(self, slot: Slot) -> None:
        for job in self._open_jobs():
            if job.slot is slot:
                job.stand()

    def _open_jobs(self) -> list[Job]:
        """Oldest first."""
        return [job for ref in self._jobs.valuerefs() if (job := ref()) and job.run is None]

    def _take_turn(self, needs_a_pass: Callable[[], bool]) -> None:
        def work() -> None:
            for job in self._open_jobs():
                job.reply.mend()
                if job.cancelled or job.reply.stop:
                    self._close(job)
            if needs_a_pass():
                self._seat()
                self._step([job for job in self._open_jobs() if job.slot and _can_go_on(job)])

        logged = self._log.total
        self.alone(work)
        if self._log.total != logged:
            self._log.announce()

    def _seat(self) -> None:
        """A request that somebody is waiting for may take the slot of a stream that is paused."""
        jobs, free = self._open_jobs(), self.free_slots()
        paused = [job.slot for job in jobs if job.slot and not job.is_wanted]
        waiting = [job for job in jobs if not job.slot and (job.is_wanted or job.use is None)]
        for job in sorted(waiting, key=lambda job: not job.is_wanted):
            if among := _allowed(free, job) or (job.is_wanted and _allowed(paused, job)):
                slot = self._pool.choose(among, job.sequence)
                (free if slot in free else paused).remove(slot)
                self.vacate(slot)
                job.sit(slot)

    def _step(self, jobs: Sequence[Job]) -> None:
        try:
            self._forward(_batch(jobs))
        except Exception as error:
            for job in jobs:
                self._close(job, error)
            return
        for job in jobs:
            started = time.perf_counter()
            try:
                job.advance()
            except Exception as error:  # one request's sampler must not end the others
                self._close(job, error)
                continue
            job.seconds += time.perf_counter() - started
            if job.reply.stop:
                self._close(job)

    def _forward(self, batch: Sequence[tuple[Job, Lane, Feed]]) -> None:
        if not batch:
            return
        model, feeds = self._pool.model, [feed for *_, feed in batch]
        budget = model.decoder.budget
        started = time.perf_counter() - budget.seconds  # decoding the weights is no request's work
        results = model.decoder.forward(feeds, model.kernels)
        each = (time.perf_counter() - budget.seconds - started) / sum(len(f.ids) for f in feeds)
        for (job, lane, feed), logits in zip(batch, results, strict=True):
            lane.take(logits)
            job.seconds += each * len(feed.ids)
            if job.is_reading and job.slot and lane.cache is job.slot.cache:
                job.prompt_seconds += each * len(feed.ids)

    def _close(self, job: Job, error: Exception | None = None) -> None:
        job.reply.mend()
        job.error, job.run = error or job.error, job.finish()
        self._jobs.pop(id(job))
        self._log.add(job.run)


def _can_go_on(job: Job) -> bool:
    """A stream may get one step ahead of its reader, so that streams read in turn share passes."""
    return job.is_wanted or not job.has_news


def _allowed(slots: Sequence[Slot], job: Job) -> list[Slot]:
    return [slot for slot in slots if job.request.slot in (None, slot.number)]


def _batch(jobs: Sequence[Job]) -> list[tuple[Job, Lane, Feed]]:
    """Replies come first, so that a long prompt does not hold them up. Prompts get what is left."""
    batch, room = [], BATCH_TOKENS
    for job in sorted(jobs, key=lambda job: (not job.is_wanted, job.is_reading)):
        for lane, ids in job.behind():
            if room:
                batch.append((job, lane, feed := lane.feed(ids, room)))
                room -= len(feed.ids)
    return batch
