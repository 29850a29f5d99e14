"""The thread that turns the generation loop, and passes each new step to whoever asked for it."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llmlab.engine.context import Context
from llmlab.engine.job import Job
from llmlab.engine.step import Step
from llmlab.errors import InputError, ServerError
from llmlab.server.metrics import Meter, Work


@dataclass(eq=False)
class Ticket:
    """One reply. Its seconds are by the clock, so they include passes that it shared."""

    job: Job
    index: int  # among its request's replies
    tell: Callable[["Ticket", Step | None], None]  # of each step, and then of the end
    work: Work = Work()  # noqa: RUF009 (it is a tuple)

    def catch_up(self, seconds: float) -> Work:
        """Pass on what a turn of so many seconds did for it, and give that as work."""
        job, done = self.job, self.work
        steps, read = job.reply.steps[done.tokens :], job.use.evaluated if job.use else 0
        new = Work(read - done.prompt_tokens, 0, len(steps), 0)
        if new.prompt_tokens:
            new = new._replace(prompt_seconds=seconds)
        elif steps:
            new = new._replace(seconds=seconds)
        self.work = done.plus(new)
        for step in steps:
            self.tell(self, step)
        return new


class Worker:
    def __init__(self, context: Context, queue: int) -> None:
        self.context, self.meter = context, Meter()
        self.tickets: tuple[Ticket, ...] = ()  # replaced whole, so that any thread may read it
        self._places, self._held = len(context.slots) + queue, 0
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="llmlab worker", daemon=True)
        self._thread.start()

    @contextmanager
    def places(self, count: int) -> Iterator[Callable[[Sequence[Ticket]], None]]:
        """Hold places while a request is made ready. Gives the function that fills them."""
        if count > self._places:
            raise InputError(
                f"prompt and n ask for {count:,} replies, and the slots and the queue hold "
                f"{self._places:,}."
            )
        with self._changed:
            if len(self.tickets) + self._held + count > self._places:
                raise ServerError("Every slot is busy and the queue is full. Try again soon.", 503)
            self._held += count
        ready: list[Ticket] = []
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

    def _start(self, tickets: Sequence[Ticket]) -> None:
        if tickets and self._is_closed:
            raise ServerError("The server is stopping.", 503)
        for ticket in tickets:
            ticket.job.wanted = math.inf  # it keeps its slot, however slowly its client reads
            self.context.scheduler.submit(ticket.job)
        self.tickets += tuple(tickets)
        self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.tickets or self._is_closed)
                if not self.tickets:
                    return
                if self._is_closed:
                    for ticket in self.tickets:
                        ticket.job.cancelled = True
            self._turn()

    def _turn(self) -> None:
        started = time.perf_counter()
        try:
            self.context.scheduler.work()
        except Exception as error:  # outside any one request, so all fail, and the server goes on
            for ticket in self.tickets:
                ticket.job.cancelled, ticket.job.error = True, error
        seconds = time.perf_counter() - started
        # Found first, since a job that ends after this may yet have steps to pass on.
        ended = [ticket for ticket in self.tickets if ticket.job.run or ticket.job.error]
        longest = max(len(slot.cache) for slot in self.context.slots)
        self.meter.add([ticket.catch_up(seconds) for ticket in self.tickets], longest)
        with self._changed:
            self.tickets = tuple(ticket for ticket in self.tickets if ticket not in ended)
        for ticket in ended:
            ticket.tell(ticket, None)
