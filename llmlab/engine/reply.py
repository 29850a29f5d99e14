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
        self.ids = request.prompt.ids  # grows: the prompt, then the reply
        # What the model must read. Under guidance, the same reply also follows the negative prompt.
        self.sequences = [self.ids, list(request.negative)] if request.negative else [self.ids]
        self.steps: list[Step] = []
        self.text = ""
        self._tokenizer = tokenizer
        self._force = force
        self._watcher = Watcher(request.rules)
        self._mu = 2 * request.sampling.mirostat_tau
        for step in earlier:
            self._watcher.push(step.token.id, step.token.printed)
            self._add(step)

    @property
    def stop(self) -> Stop | None:
        return self._watcher.stop

    def trace(self, logits: Floats, negative_logits: Floats | None = None) -> SamplerTrace:
        """What the samplers make of the next token's logits, [vocabulary]."""
        request = self.request
        scene = Scene(
            tuple(self.ids), self._tokenizer, request.rules.ids, negative_logits, self._mu
        )
        return run_chain(request.sampling, logits, scene)

    def advance(self, logits: Floats, negative_logits: Floats | None = None) -> None:
        """Choose the next token, and apply the stop rules."""
        trace, tokens = self.trace(logits, negative_logits), self._tokenizer.tokens
        drawn = draw(trace.final, trace.scene.dice(trace.sampling.seed)[0])
        ids = [drawn if self._force is None else self._force, *trace.start.best(TOP).ids]
        choice, *alternatives = describe_choices(trace, ids, tokens)
        samplers, stops = summarise_stages(trace, tokens), describe_stops(trace, tokens)
        # Nothing has changed up to here, so Ctrl-C in the work above leaves the reply whole.
        forced, self._force = self._force is not None, None
        text = self._watcher.push(choice.token.id, choice.token.printed)
        held = self._watcher.held
        self._add(Step(choice, text, held, tuple(alternatives), samplers, stops, forced))

    def finish(self, kind: StopKind) -> None:
        """End between two tokens."""
        self.text += self._watcher.finish(kind)

    def _add(self, step: Step) -> None:
        for ids in self.sequences:
            ids.append(step.token.id)
        self.text += step.text
        if (sampling := self.request.sampling).mirostat:
            tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
            self._mu = next_mu(self._mu, step.choice.chance, tau, eta)
        self.steps.append(step)
