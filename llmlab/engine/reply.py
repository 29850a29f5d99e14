"""One reply in the making: it takes logits, and turns them into steps until a rule stops it."""

from collections.abc import Sequence

import numpy as np

from llmlab.arrays import Floats
from llmlab.engine.request import Request
from llmlab.engine.step import TOP, Step, describe_choices, summarise_stages
from llmlab.sampling.samplers import draw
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
        self.steps: list[Step] = []
        self.text = ""
        self._tokenizer = tokenizer
        self._force = force
        self._watcher = Watcher(request.rules)
        self._random = np.random.default_rng(request.sampling.seed)
        for step in earlier:
            self._random.random()  # one number a step, as in the run that they came from
            self._watcher.push(step.token.id, step.token.printed)
            self._add(step)

    @property
    def stop(self) -> Stop | None:
        return self._watcher.stop

    def advance(self, logits: Floats) -> Step:
        """Choose the next token from logits [vocabulary], and apply the stop rules."""
        trace = self.request.sampling.apply(logits, history=self.ids)
        drawn = draw(trace.final, self._random.random())
        forced, self._force = self._force, None
        ids = [drawn if forced is None else forced, *trace.start.best(TOP).ids]
        choice, *alternatives = describe_choices(trace, ids, self._tokenizer)
        samplers = summarise_stages(trace)
        # Nothing has changed up to here, so Ctrl-C in the work above leaves the reply whole.
        text = self._watcher.push(choice.token.id, choice.token.printed)
        return self._add(
            Step(
                choice, text, self._watcher.held, tuple(alternatives), samplers, forced is not None
            )
        )

    def finish(self, kind: StopKind) -> None:
        """End between two tokens."""
        self.text += self._watcher.finish(kind)

    def _add(self, step: Step) -> Step:
        self.steps.append(step)
        self.ids.append(step.token.id)
        self.text += step.text
        return step
