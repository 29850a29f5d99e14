"""A sequence: one request while it is being answered."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.shift import Shift
from llmlab.engine.request import guide_for
from llmlab.engine.slots import SharedPrefix, Slot
from llmlab.errors import InputError
from llmlab.images.tiling import ImageId
from llmlab.layers.decoder import Decoder
from llmlab.prompts.cache_use import CacheUse, Cause
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Request, Run
from llmlab.records.step import Step, describe
from llmlab.sampling.candidates import draw
from llmlab.sampling.chain import next_mean_p, run_chain
from llmlab.sampling.samplers import next_mu
from llmlab.sampling.trace import Mask, SamplerInputs, SamplerTrace
from llmlab.stopping import Stop, StopChecker, StopKind
from llmlab.tokenizer.tokenizer import Tokenizer


class Sequence:
    """A prompt, and the tokens that have been generated after it so far.

    A branch starts with the `earlier` steps of another run, and then takes the token `force`.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        prefix: SharedPrefix | None = None,
        earlier: Iterable[Step] = (),
        force: int | None = None,
    ) -> None:
        assert request.sampling is not None
        self.request, self.sampling, self.prefix = request, request.sampling, prefix
        self._tokenizer, self._force = tokenizer, force
        self.steps = list(earlier)
        self.slot: Slot | None = None
        self._follow_steps()
        for mask in self._masks() if force is not None else ():
            if not mask.allowed[force]:
                [token] = tokenizer.tokens([force or 0])
                raise InputError(
                    f"The stage {mask.name} does not allow {token.text!r} here. Choose a token that "
                    "it kept."
                )

        # Its place in the engine.
        self.caches: list[KVCache] = []  # the slot's, and with guidance one for the negative prompt
        self.draft_type = "none"  # what guesses ahead for it, in the words of --spec-type
        self.guesses: list[int] = []  # a draft of the next tokens, which is in the present pass
        self.guessed = 0  # all the guesses that were checked, right or wrong
        self.use = CacheUse(cause=Cause.COLD)  # as forecast when it got its slot
        self.prompt_length = len(self.ids)  # for a branch, with the steps that it repeats
        self.reused = self.evaluated = self.reread = 0  # tokens of the prompt, counted so far
        self.seconds = self.prompt_seconds = 0.0

        # Its reader.
        self.steps_read = len(self.steps)
        self.steps_wanted: float = 0
        self.is_cancelled = False
        self.run: Run | None = None  # once it has ended
        self.error: Exception | None = None

    @property
    def decoder(self) -> Decoder:
        """The network that answers it."""
        return self.request.prompt.model.decoder

    @property
    def takes_guesses(self) -> bool:
        """Guidance needs a second pass for each token, and a hook must not see a wrong guess."""
        return not (self.request.negative or self.request.hooks)

    # Generating

    def check_guesses(self, logits: list[Floats]) -> None:
        """Sample from each row in turn. A row is of use only if all the guesses before it were right."""
        self.guessed += len(self.guesses)
        try:
            for row, guess in zip(logits, [*self.guesses, None], strict=True):
                self.sample(row, guess=guess)
                if self.stop or self.is_cancelled or not self.steps[-1].drafted:
                    break
        finally:
            self.caches[0].keep(len(self.ids) - 1)

    def sample(
        self, logits: Floats, negative_logits: Floats | None = None, *, guess: int | None = None
    ) -> None:
        """Choose the next token from its logits, [vocabulary], and apply the stop rules."""
        if self.request.rules.max_tokens == 0:  # the request only fills the cache
            self.finish(StopKind.LIMIT)
            return
        trace, tokens = self.run_samplers(logits, negative_logits), self._tokenizer.tokens
        drawn = draw(trace.final, trace.inputs.uniforms(self.sampling.seed)[0])
        choice, details = describe(trace, drawn if self._force is None else self._force, tokens)

        self._is_consistent = False
        text = self._checker.push(choice.token.id, self.request.rules.printed(choice.token))
        forced, held = self._force is not None, self._checker.held
        states = trace.states, next_mean_p(trace, choice.token.id)
        step = Step(choice, text, held, (), (), (), forced, *states, choice.token.id == guess)
        step.fill_later(details)
        self._force = None
        self.steps.append(step)
        self._append(step)
        self._is_consistent = True

    def run_samplers(self, logits: Floats, negative_logits: Floats | None = None) -> SamplerTrace:
        inputs = SamplerInputs(
            history=self._history(),
            vocabulary=self._tokenizer,
            stop_ids=self.request.rules.ids,
            negative_logits=negative_logits,
            mu=self._mu,
            states=self.steps[-1].states if self.steps else {},
            masks=self._masks(),
            mean_p=self.steps[-1].mean_p if self.steps else None,
        )
        return run_chain(self.sampling, logits, inputs)

    def _history(self) -> tuple[int, ...]:
        """A picture's placeholders are no tokens, so no penalty may count them."""
        return (*self._prompt_history, *self.ids[len(self.request.prompt.tokens) :])

    @cached_property
    def _prompt_history(self) -> list[int]:
        return [id for id in self.request.prompt.ids if not isinstance(id, ImageId)]

    def _masks(self) -> tuple[Mask, ...]:
        return self._guide.masks() if self._guide else ()

    @property
    def notes(self) -> list[str]:
        """What was ignored or left unenforced, from its prompt on."""
        notes = [*self.request.prompt.notes, *self.request.constraint.notes]
        if self.draft_type != "none" and not self.takes_guesses:
            notes.append("The draft was not used, since this request has guidance or hooks.")
        return notes + self._guide.notes if self._guide else notes

    def finish(self, kind: StopKind) -> None:
        """End between two tokens, and release any text that was held back."""
        self._is_consistent = False
        self.text += self._checker.finish(kind)
        self._is_consistent = True

    @property
    def stop(self) -> Stop | None:
        return self._checker.stop

    def recover(self) -> None:
        """Rebuild all that follows from `steps`, if Ctrl-C came while one was being added."""
        if not self._is_consistent:
            self._follow_steps()

    def _follow_steps(self) -> None:
        """Work out the ids, the text, and the state of stop rules and grammar, from the steps."""
        request = self.request
        self.ids, self.text = request.prompt.ids, ""
        # What the model reads. With guidance, the same reply also follows the negative prompt.
        self.inputs = [self.ids, list(request.negative)] if request.negative else [self.ids]
        self._checker, self._mu = StopChecker(request.rules), 2 * self.sampling.mirostat_tau
        self._guide = guide_for(request, self._tokenizer)
        for step in self.steps:
            self._checker.push(step.token.id, request.rules.printed(step.token))
            self._append(step)
        self._is_consistent = True

    def _append(self, step: Step) -> None:
        for ids in self.inputs:
            ids.append(step.token.id)
        self.text += step.text
        if self._guide:
            self._guide.accept(step.token)
        if self.sampling.mirostat:
            tau, eta = self.sampling.mirostat_tau, self.sampling.mirostat_eta
            self._mu = next_mu(self._mu, step.choice.chance, tau, eta)
        if self.slot:
            self.slot.reply = self.text

    # Its slot

    @property
    def so_far(self) -> Prompt:
        """The prompt, with the tokens generated so far as part of it."""
        prompt, generated = self.request.prompt, [step.token for step in self.steps]
        return replace(prompt, tokens=(*prompt.tokens, *generated)) if generated else prompt

    @property
    def is_prefilling(self) -> bool:
        """Whether some of its prompt has still to go through the model."""
        return self.reused + self.evaluated < self.prompt_length

    def take_slot(self, slot: Slot, use: CacheUse, caches: list[KVCache]) -> None:
        """Move into a slot. If it lost an earlier one while it was paused, some work is done again."""
        cached = len(slot.cache.ids)
        slot.prompt, slot.reply = self.request.prompt, self.text
        if self.is_prefilling:
            self.use, self.reread = use, self.reread + self.evaluated
            self.reused, self.evaluated = cached, 0
        else:
            self.use = replace(self.use, slot=slot.number)
            self.reread += len(self.ids) - cached - 1
        self.slot, self.caches = slot, caches

    @property
    def evictions(self) -> tuple[Shift, ...]:
        """What a user's own rule has thrown out of its cache."""
        shift, first = self.request.shift, len(self.request.prompt.tokens) - 1
        cuts = self.slot.cache.cuts if self.slot and shift and shift.evict else ()
        return tuple(Shift(ids - first, keep, discard) for ids, keep, discard in cuts)

    def count_evaluated(self) -> None:
        """After a forward pass, note how far its prompt has got."""
        done = min(len(self.caches[0].ids), self.prompt_length) - self.reused
        self.evaluated = max(self.evaluated, done)

    @property
    def cache_use(self) -> CacheUse:
        unread = self.prompt_length - self.reused - self.evaluated
        return replace(
            self.use,
            reused=self.reused,
            evaluated=self.evaluated,
            reread=self.reread,
            unread=unread,
        )

    # Its reader

    def run_to_end(self) -> None:
        """Go on without waiting to be read, and keep the slot until the reply ends."""
        self.steps_wanted = math.inf

    def cancel(self, error: Exception | None = None) -> None:
        """Stop before the next token. Any thread may call this."""
        self.is_cancelled, self.error = True, error or self.error

    @property
    def is_wanted(self) -> bool:
        """Whether its reader is waiting for a step. If not, it is paused."""
        return len(self.steps) < self.steps_wanted

    @property
    def has_news(self) -> bool:
        """Whether it has ended, or has a step that has not been read."""
        return self.steps_read < len(self.steps) or self.run is not None
