"""The thread that runs the generation loop, and passes each new step to whoever asked for it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llmlab.context import Context
from llmlab.engine.sequence import Sequence
from llmlab.errors import InputError, ServerError
from llmlab.records.step import Step
from llmlab.server.metrics import Meter, Work


@dataclass(eq=False)
class Task:
    """One reply that a client is waiting for. Its seconds include the passes that it shared."""

    sequence: Sequence
    index: int  # among its request's replies
    notify: Callable[["Task", Step | None], None]  # of each step, and then of the end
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
    def __init__(self, context: Context, queue: int) -> None:
        self.context, self.meter = context, Meter()
        self.tasks: tuple[Task, ...] = ()  # replaced whole, so that any thread may read it
        self._places, self._held = len(context.slots) + queue, 0
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="llmlab worker", daemon=True)
        self._thread.start()

    @contextmanager
    def places(self, count: int) -> Iterator[Callable[[list[Task]], None]]:
        """Hold places while a request is made ready. Gives the function that fills them."""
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
