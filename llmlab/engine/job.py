"""A request under way: its reply, the slot that it sits in, and how much of it has been asked for."""

from collections.abc import Sequence
from dataclasses import replace

from llmlab.engine.cache_use import CacheUse, Cause
from llmlab.engine.kernels import name_in_use
from llmlab.engine.lane import Lane
from llmlab.engine.pool import Pool
from llmlab.engine.prompt import Prompt, check_whole
from llmlab.engine.reply import Reply
from llmlab.engine.request import Request
from llmlab.engine.run import Run
from llmlab.engine.shared_prefix import SharedPrefix
from llmlab.engine.slot import Slot
from llmlab.sampling.bias import dropped
from llmlab.stopping.rules import StopKind
from llmlab.tokenizer.tokenizer import warn_of_dropped


class Job:
    def __init__(self, reply: Reply, pool: Pool, prefix: SharedPrefix | None) -> None:
        _check_biases(reply.request, pool)
        self.reply, self.request = reply, reply.request
        self.slot: Slot | None = None
        self.use: CacheUse | None = None  # set when it first gets a slot
        self.read: int = len(reply.steps)  # how many steps its stream has given out
        self.wanted: float = 0  # how many its stream is waiting for
        self.cancelled = False
        self.seconds = self.prompt_seconds = 0.0
        self.run: Run | None = None
        self.error: Exception | None = None
        self._pool, self._prefix = pool, prefix
        self._lanes: list[Lane] = []  # the slot's, and under guidance the negative prompt's
        self._given = len(reply.ids)  # the prompt, and for a branch the steps that it repeats

    @property
    def is_wanted(self) -> bool:
        return len(self.reply.steps) < self.wanted

    @property
    def has_news(self) -> bool:
        """Whether its stream could go on without more work."""
        return self.read < len(self.reply.steps) or self.run is not None

    @property
    def is_reading(self) -> bool:
        """Whether some of its prompt has still to go through the model."""
        return self.use is None or self.use.reused + self.use.evaluated < self._given

    @property
    def sequence(self) -> Prompt:
        """The prompt, with whatever has been generated as part of it."""
        prompt, generated = self.request.prompt, [step.token for step in self.reply.steps]
        return replace(prompt, tokens=(*prompt.tokens, *generated)) if generated else prompt

    def sit(self, slot: Slot) -> None:
        pool, request, sequence = self._pool, self.request, self.sequence
        use = pool.forecast(slot, sequence, self._prefix, request.cache_prompt)
        pool.hand_over(slot, sequence, self._prefix, use.reused)
        slot.prompt, slot.reply = request.prompt, self.reply.text
        caches = [slot.cache, pool.new_cache()] if request.negative else [slot.cache]
        self._lanes = [Lane(pool.model, cache, request.window) for cache in caches]
        if self.use and self.is_reading:  # what it had read of its prompt counts for nothing now
            use = replace(use, evaluated=0, reread=self.use.reread + self.use.evaluated)
        elif self.use:
            use = replace(self.use, slot=slot.number, reread=self.use.reread + use.evaluated - 1)
        else:
            use = replace(use, evaluated=0)
        self.slot, self.use = slot, use

    def stand(self) -> None:
        """Give up the slot. If the job goes on later, it must read its sequence again."""
        if self.slot:
            self._pool.touch(self.slot)
        self.slot, self._lanes = None, []

    def behind(self) -> list[tuple[Lane, Sequence[int]]]:
        """The lanes that need the model before the next token can be chosen."""
        pairs = zip(self._lanes, self.reply.sequences, strict=False)
        return [(lane, ids) for lane, ids in pairs if lane.logits_after(ids) is None]

    def advance(self) -> None:
        """Take account of a forward pass, and choose a token if its logits have come."""
        assert self.slot is not None
        assert self.use is not None
        evaluated = min(len(self.slot.cache.ids), self._given) - self.use.reused
        if evaluated > self.use.evaluated:
            self.use = replace(self.use, evaluated=evaluated)
        pairs = zip(self._lanes, self.reply.sequences, strict=True)
        logits = [row for lane, ids in pairs if (row := lane.logits_after(ids)) is not None]
        if len(logits) < len(self._lanes):
            return
        if self.request.rules.max_tokens == 0:
            self.reply.finish(StopKind.LIMIT)  # the request only fills the cache
        else:
            self.reply.advance(*logits)
            self.slot.reply = self.reply.text

    def finish(self) -> Run:
        reply, pool = self.reply, self._pool
        if reply.stop is None:
            reply.finish(StopKind.CANCELLED)
        assert reply.stop is not None
        if self.slot:
            self.slot.reply = reply.text
        self.stand()
        use = self.use or CacheUse(0, 0, Cause.COLD)
        return Run(
            text=reply.text,
            stop=reply.stop,
            cache=replace(use, unread=self._given - use.reused - use.evaluated),
            steps=tuple(reply.steps),
            request=self.request,
            model_name=pool.model.name,
            kernels=name_in_use(pool.model.kernels_name),
            cache_type=pool.cache_type,
            slot_lengths=tuple(len(slot.cache) for slot in pool.slots),
            seconds=self.seconds,
            prompt_seconds=self.prompt_seconds,
            notes=tuple(dict.fromkeys([*pool.model.notes, *self.request.prompt.notes])),
            is_made_here=True,
        )


def _check_biases(request: Request, pool: Pool) -> None:
    """Without its minus, a bias on "-5" would fall on "5". Only the server goes on, as llama.cpp does."""
    characters = dropped(request.sampling.logit_bias, pool.model.tokenizer)
    if not pool.as_llama_server:
        check_whole("logit_bias", characters)
    for character in characters:
        warn_of_dropped(character)
