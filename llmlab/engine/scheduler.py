"""The generation loop. Everything that generates goes through `Scheduler.step`.

This is continuous batching: each forward pass advances every active sequence. There is no
background thread; the caller that wants a token runs the pass.
"""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import TypeAlias, TypeVar

import numpy as np

from llmlab.arrays import Floats
from llmlab.engine.drafting import LONG, SHORT, Drafter, draft_type
from llmlab.engine.prefill import BATCH_TOKENS, is_up_to_date, next_chunks
from llmlab.engine.sequence import Sequence
from llmlab.engine.slots import Slot, SlotPool
from llmlab.errors import InputError
from llmlab.kernels import name_in_use
from llmlab.layers.batch import Chunk
from llmlab.prompts.header import Header
from llmlab.records.log import Log
from llmlab.records.run import Run
from llmlab.stopping import StopKind

T = TypeVar("T")
Scheduled: TypeAlias = list[tuple[Sequence, list[Chunk]]]  # who is in a batch, with which tokens


class Scheduler:
    def __init__(self, model: Header, pool: SlotPool, drafter: Drafter | None = None) -> None:
        self.pool, self._drafter, self.draft_type = pool, drafter, draft_type(drafter)
        self.runs: Log[Run] = Log()
        self._model = model
        # Held weakly, so that a stream that its caller has dropped frees its slot.
        self._sequences: weakref.WeakValueDictionary[int, Sequence] = weakref.WeakValueDictionary()
        # In Python 3.14, Ctrl-C can leave a `with` block's lock held. Its thread must still get in.
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._thread: int | None = None  # the one that has the lock

    def add(self, sequence: Sequence) -> None:
        sequence.draft_type = self.draft_type
        self._sequences[id(sequence)] = sequence

    def step(self, is_needed: Callable[[], bool] = lambda: True) -> None:
        """Run one forward pass, and sample a token for each sequence that is ready for one.

        `is_needed` is asked once this thread has the lock, since another may just have done the work.
        """

        def work() -> None:
            for sequence in self._open():
                sequence.recover()
                if sequence.is_cancelled or sequence.stop:
                    self._finish(sequence)
            if not is_needed():
                return
            self._assign_slots()
            # A stream may get one step ahead of its reader, so that streams read in turn share passes.
            active = [s for s in self._open() if s.slot and (s.is_wanted or not s.has_news)]
            # A batch has one set of weights.
            for lora in dict.fromkeys(s.request.lora for s in active):
                self._advance([s for s in active if s.request.lora == lora])

        logged = self.runs.total
        self.locked(work)
        if self.runs.total != logged:
            self.runs.announce()

    def _advance(self, active: list[Sequence]) -> None:
        try:
            ready = self._forward(self._schedule(active))
        except Exception as error:
            for sequence in active:
                self._finish(sequence, error)
            return
        for sequence, logits in ready:
            self._sample(sequence, logits)

    def _assign_slots(self) -> None:
        """Give each waiting sequence a free slot. One that is wanted may take a paused one's."""
        sequences, free = self._open(), self.free_slots()
        paused = [s.slot for s in sequences if s.slot and not s.is_wanted]
        waiting = [s for s in sequences if not s.slot and (s.is_wanted or s.use.slot is None)]
        for sequence in sorted(waiting, key=lambda s: not s.is_wanted):
            request, prompt = sequence.request, sequence.so_far
            if among := _allowed(free, sequence) or (
                sequence.is_wanted and _allowed(paused, sequence)
            ):
                slot = self.pool.choose(among, prompt)
                (free if slot in free else paused).remove(slot)
                self.vacate(slot)
                use = self.pool.hand_over(slot, prompt, sequence.prefix, request.cache_prompt)
                caches = [slot.cache]
                if request.negative:
                    caches.append(sequence.decoder.new_cache(slot.cache.limit, slot.cache.type))
                sequence.take_slot(slot, use, caches)

    def _schedule(self, active: list[Sequence]) -> Scheduled:
        """Fill a batch. Decoding comes first, so that a long prompt does not hold up the replies."""
        batch, room = [], BATCH_TOKENS
        for s in sorted(active, key=lambda s: (not s.is_wanted, s.is_prefilling)):
            if room and (
                chunks := next_chunks(
                    s.decoder, s.caches, s.inputs, room, s.request.shift, s.request.hooks
                )
            ):
                # With others in the batch, the weights are already read for several tokens at once.
                started = time.perf_counter()
                s.guesses = self._guesses(s) if len(active) == 1 else []
                s.seconds += time.perf_counter() - started
                if s.guesses:
                    chunks = [replace(chunks[0], ids=[*chunks[0].ids, *s.guesses])]
                batch.append((s, chunks))
                room -= sum(len(chunk.ids) for chunk in chunks)
        return batch

    def _guesses(self, s: Sequence) -> list[int]:
        """A draft of the tokens that follow, if it is only decoding."""
        if not (self._drafter and s.slot and s.takes_guesses) or s.is_prefilling:
            return []
        if len(s.slot.cache.ids) != len(s.ids) - 1:  # it is catching up, in another slot
            return []
        space = s.slot.cache.limit - 2 - len(s.slot.cache)
        was_right = len(s.steps) >= SHORT + 1 and all(
            step.drafted for step in s.steps[-SHORT - 1 : -1]
        )
        most = min(LONG if was_right else SHORT, space)
        return self._drafter(s.ids, most, s.slot.number) if most > 0 else []

    def _forward(self, batch: Scheduled) -> list[tuple[Sequence, list[Floats]]]:
        """Run the model. Gives the sequences whose last token was in the batch, with their logits."""
        if not batch:
            return []
        decoder, kernels = batch[0][0].decoder, batch[0][0].request.prompt.model.kernels
        started = time.perf_counter() - decoder.budget.seconds  # dequantizing is no request's work
        chunks = [chunk for _, own in batch for chunk in own]
        outputs = decoder.forward(chunks, kernels)
        streams = {chunk.cache: x for chunk, x in zip(chunks, outputs, strict=True)}
        ready = [s for s, _ in batch if s.guesses or is_up_to_date(s.caches, s.inputs)]
        rows = [row for s in ready for c in s.caches for row in streams[c][-1 - len(s.guesses) :]]
        logits = iter(decoder.logits(np.stack(rows), kernels) if rows else ())

        seconds = time.perf_counter() - decoder.budget.seconds - started
        per_token = seconds / sum(len(chunk.ids) for chunk in chunks)
        for sequence, own in batch:
            sequence.seconds += per_token * sum(len(chunk.ids) for chunk in own)
            if sequence.is_prefilling and own[0].cache is sequence.caches[0]:
                sequence.prompt_seconds += per_token * len(own[0].ids)
            sequence.count_evaluated()
        return [(s, list(islice(logits, len(s.caches) + len(s.guesses)))) for s in ready]

    def _sample(self, sequence: Sequence, logits: list[Floats]) -> None:
        started = time.perf_counter()
        try:
            if sequence.guesses:
                sequence.check_guesses(logits)
            else:
                sequence.sample(*logits)
        except Exception as error:  # one request's sampler must not end the others
            self._finish(sequence, error)
            return
        sequence.seconds += time.perf_counter() - started
        if sequence.stop:
            self._finish(sequence)

    def _finish(self, sequence: Sequence, error: Exception | None = None) -> None:
        """Free its slot, and make its record."""
        sequence.recover()
        if sequence.stop is None:
            sequence.finish(StopKind.CANCELLED)
        assert sequence.stop is not None
        model, evictions = sequence.request.prompt.model, sequence.evictions
        holdings = sequence.slot.cache.holdings if sequence.slot else ()
        if sequence.slot:
            sequence.slot.reply = sequence.text
            self.vacate(sequence.slot)
        notes = [*self._model.notes, *sequence.notes]
        run = Run(
            text=sequence.text,
            stop=sequence.stop,
            cache=sequence.cache_use,
            steps=tuple(sequence.steps),
            request=sequence.request,
            model_name=self._model.name,
            kernels=name_in_use(model.kernels_name),
            cache_type=self.pool.slots[0].cache.type,
            slot_lengths=tuple(len(slot.cache) for slot in self.pool.slots),
            seconds=sequence.seconds,
            prompt_seconds=sequence.prompt_seconds,
            notes=tuple(dict.fromkeys(notes)),
            is_made_here=True,
            holdings=holdings,
            changes=(*model.changes, *sequence.request.parts[len(model.parts) :]),
            evictions=evictions,
            guesses=sequence.guessed,
        )
        sequence.error, sequence.run = error or sequence.error, run
        self._sequences.pop(id(sequence))
        self.runs.add(run)

    def finish_cancelled(self) -> None:
        self.step(is_needed=lambda: False)

    def free_slots(self) -> list[Slot]:
        taken = {sequence.slot for sequence in self._open()}
        return [slot for slot in self.pool.slots if slot not in taken]

    def vacate(self, slot: Slot) -> None:
        """Take a slot from its sequence. If that goes on later, it is prefilled again."""
        for sequence in self._open():
            if sequence.slot is slot:
                self.pool.touch(slot)
                sequence.slot, sequence.caches = None, []

    def locked(self, work: Callable[[], T]) -> T:
        """Do `work` while no other thread uses the slots. Ctrl-C may come anywhere in here."""
        if self._thread == threading.get_ident():
            raise InputError("A sampler cannot use the context that it runs in. Give it another.")
        # Queueing keeps a busy thread from taking the lock every time.
        with (
            self._queue,
            self._lock,
        ):
            pass
        with self._lock:
            try:
                self._thread = threading.get_ident()
                return work()
            finally:
                self._thread = None

    def _open(self) -> list[Sequence]:
        """The sequences that have not ended, oldest first."""
        return [s for ref in self._sequences.valuerefs() if (s := ref()) and s.run is None]


def _allowed(slots: list[Slot], sequence: Sequence) -> list[Slot]:
    return [slot for slot in slots if sequence.request.slot in (None, slot.number)]
