"""The generation loop. Everything that generates goes through here."""

import time
from collections.abc import Iterator

from llmlab.engine.cache_use import CacheUse
from llmlab.engine.log import RunLog
from llmlab.engine.reply import Reply
from llmlab.engine.run import Run
from llmlab.engine.slot import Slot
from llmlab.engine.step import Step
from llmlab.stopping.rules import StopKind


class Stream:
    """The steps of a reply, each computed only when it is asked for."""

    def __init__(self, reply: Reply, slot: Slot, log: RunLog, kernels: str) -> None:
        self._reply, self._slot, self._log, self._kernels = reply, slot, log, kernels
        self._cache_use: CacheUse | None = None
        self._seconds = 0.0
        self._cancelled = False
        self._run: Run | None = None

    def __iter__(self) -> Iterator[Step]:
        """Leaving the loop early, by `break` or by Ctrl-C, cancels the reply."""
        try:
            yield from iter(self._next_step, None)
        finally:
            self._close()

    def __next__(self) -> Step:
        if (step := self._next_step()) is None:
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

    def _next_step(self) -> Step | None:
        reply, started, step = self._reply, time.perf_counter(), None
        self._begin()
        while step is None and reply.stop is None and not self._cancelled:
            logits = self._slot.evaluate(reply.ids)  # None while a long prompt is going through
            if logits is not None and reply.request.rules.max_tokens == 0:
                reply.finish(StopKind.LIMIT)  # the request only fills the cache
            elif logits is not None:
                step = reply.advance(logits)
        self._seconds += time.perf_counter() - started
        if step is None or reply.stop is not None:
            self._close()
        return step

    def _begin(self) -> CacheUse:
        if self._cache_use is None:
            self._cache_use = self._slot.begin(self._reply.request.prompt.ids)
        return self._cache_use

    def _close(self) -> Run:
        if self._run is None:
            reply = self._reply
            if reply.stop is None:
                reply.finish(StopKind.CANCELLED)
            assert reply.stop is not None
            self._run = Run(
                text=reply.text,
                stop=reply.stop,
                cache=self._begin(),
                steps=self.steps,
                request=reply.request,
                kernels=self._kernels,
                seconds=self._seconds,
            )
            self._log.add(self._run)
        return self._run
