"""The generation loop. Everything that generates goes through here."""

import threading
import time
from dataclasses import replace
from typing import Self

from llmlab.arrays import Floats
from llmlab.engine.cache_use import CacheUse
from llmlab.engine.log import RunLog
from llmlab.engine.passes import prompt_bar
from llmlab.engine.reply import Reply
from llmlab.engine.run import Run
from llmlab.engine.slot import Slot
from llmlab.engine.step import Step
from llmlab.stopping.rules import StopKind


class Stream:
    """The steps of a reply, each computed only when it is asked for."""

    def __init__(self, reply: Reply, slot: Slot, log: RunLog, kernels: str) -> None:
        self.progress = True  # whether a long prompt shows a progress bar
        self._reply, self._slot, self._log, self._kernels = reply, slot, log, kernels
        self._given = list(reply.ids)  # the prompt, and for a branch the steps that it repeats
        self._use: CacheUse | None = None
        self._seconds = 0.0
        self._cancelled = False
        self._run: Run | None = None
        self._lock = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        with self._lock:
            started = time.perf_counter()
            try:
                step = self._advance()
            except KeyboardInterrupt:
                self._close()
                raise
            self._seconds += time.perf_counter() - started
            if step is None or self._reply.stop is not None:
                self._close()
        if step is None:
            raise StopIteration
        return step

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps so far."""
        return tuple(self._reply.steps)

    def cancel(self) -> None:
        """Stop before the next token. Any thread may call this."""
        self._cancelled = True

    def result(self) -> Run:
        """Generate whatever is left, and give the record of the whole reply."""
        for _ in self:
            pass
        return self._close()

    def _advance(self) -> Step | None:
        reply = self._reply
        if reply.stop is not None or self._cancelled:
            return None
        logits = self._read_prompt() if self._use is None else None
        while logits is None and not self._cancelled:
            logits = self._slot.evaluate(reply.ids)
        if logits is not None and reply.request.rules.max_tokens == 0:
            reply.finish(StopKind.LIMIT)  # the request only fills the cache
            return None
        return None if logits is None else reply.advance(logits)

    def _read_prompt(self) -> Floats | None:
        slot, logits = self._slot, None
        planned = slot.forecast(self._given)
        self._use, slot.prompt_length = replace(planned, evaluated=0), len(self._given)
        with prompt_bar(planned.evaluated, self.progress) as bar:
            while logits is None and not self._cancelled:
                logits = slot.evaluate(self._given)  # None until the last batch
                evaluated = min(len(slot.cache), len(self._given)) - planned.reused
                bar.update(evaluated - self._use.evaluated)
                self._use = replace(planned, evaluated=evaluated)
        return logits

    def _close(self) -> Run:
        if self._run is None:
            reply = self._reply
            if reply.stop is None:
                reply.finish(StopKind.CANCELLED)
            assert reply.stop is not None
            self._run = Run(
                text=reply.text,
                stop=reply.stop,
                cache=self._use or CacheUse(0, 0, self._slot.forecast(self._given).cause, lost=()),
                steps=self.steps,
                request=reply.request,
                kernels=self._kernels,
                seconds=self._seconds,
            )
            self._log.add(self._run)
        return self._run
