"""The record of one request, from its prompt to the reason that it stopped."""

from dataclasses import dataclass, field

from llmlab.engine.cache_use import CacheUse
from llmlab.engine.prompt import Prompt
from llmlab.engine.request import Request
from llmlab.engine.step import Step
from llmlab.sampling.settings import Sampling
from llmlab.stopping.rules import Stop


@dataclass(frozen=True)
class Run:
    """What `Context.complete` and `Context.chat` give."""

    text: str  # the reply, without any stop string or end token
    stop: Stop
    cache: CacheUse
    steps: tuple[Step, ...] = field(repr=False)
    request: Request = field(repr=False)
    kernels: str = field(repr=False)
    seconds: float = field(repr=False, compare=False)  # spent in the model and the samplers

    @property
    def ids(self) -> list[int]:
        """Every token generated, including those of a stop string and an end token."""
        return [step.token.id for step in self.steps]

    @property
    def prompt(self) -> Prompt:
        return self.request.prompt

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling
