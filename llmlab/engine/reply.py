"""One reply in the making: it takes logits, and turns them into steps until a rule stops it."""

from collections.abc import Sequence

from llmlab.arrays import Floats
from llmlab.engine.request import Request
from llmlab.engine.step import TOP, Step, describe_choices, describe_stops, summarise_stages
from llmlab.sampling.candidates import draw
from llmlab.sampling.chain import run_chain
from llmlab.sampling.mirostat import next_mu
from llmlab.sampling.scene import Scene
from llmlab.sampling.trace import SamplerTrace
from llmlab.stopping.rules import Stop, StopKind, Watcher
from llmlab.tokenizer.tokenizer import Tokenizer


class Reply:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        earlier: Sequence[Step] = (),
        force: int | None = None,
    ) -> None:
        """A branch starts with the `earlier` steps of another run, then takes the token `force`."""
        self.request = request
        self.steps = list(earlier)
        self._tokenizer, self._force = tokenizer, force
        self._is_whole = False
        self.mend()

    def mend(self) -> None:
        """Work the rest out again from the steps, if Ctrl-C came while one was being added."""
        if self._is_whole:
            return
        request = self.request
        self.ids, self.text = request.prompt.ids, ""  # the ids grow: the prompt, then the reply
        # What the model must read. Under guidance, the same reply also follows the negative prompt.
        self.sequences = [self.ids, list(request.negative)] if request.negative else [self.ids]
        self._watcher, self._mu = Watcher(request.rules), 2 * request.sampling.mirostat_tau
        for step in self.steps:
            self._watcher.push(step.token.id, step.token.printed)
            self._follow(step)
        self._is_whole = True

    @property
    def stop(self) -> Stop | None:
        return self._watcher.stop

    def trace(self, logits: Floats, negative_logits: Floats | None = None) -> SamplerTrace:
        """What the samplers make of the next token's logits, [vocabulary]."""
        request = self.request
        states = self.steps[-1].states if self.steps else {}
        scene = Scene(
            tuple(self.ids), self._tokenizer, request.rules.ids, negative_logits, self._mu, states
        )
        return run_chain(request.sampling, logits, scene)

    def advance(self, logits: Floats, negative_logits: Floats | None = None) -> None:
        """Choose the next token, and apply the stop rules."""
        trace, tokens = self.trace(logits, negative_logits), self._tokenizer.tokens
        drawn = draw(trace.final, trace.scene.dice(trace.sampling.seed)[0])
        ids = [drawn if self._force is None else self._force, *trace.start.best(TOP).ids]
        choice, *alternatives = describe_choices(trace, ids, tokens)
        samplers, stops = summarise_stages(trace, tokens), describe_stops(trace, tokens)
        self._is_whole = False
        text = self._watcher.push(choice.token.id, choice.token.printed)
        forced, held = self._force is not None, self._watcher.held
        step = Step(choice, text, held, tuple(alternatives), samplers, stops, forced, trace.states)
        self._force = None
        self.steps.append(step)
        self._follow(step)
        self._is_whole = True

    def finish(self, kind: StopKind) -> None:
        """End between two tokens."""
        self._is_whole = False
        self.text += self._watcher.finish(kind)
        self._is_whole = True

    def _follow(self, step: Step) -> None:
        for ids in self.sequences:
            ids.append(step.token.id)
        self.text += step.text
        if (sampling := self.request.sampling).mirostat:
            tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
            self._mu = next_mu(self._mu, step.choice.chance, tau, eta)
