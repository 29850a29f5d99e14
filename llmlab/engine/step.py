"""The record of one generated token. It keeps a summary of the logits, never all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmlab.ops.activations import log_softmax
from llmlab.sampling.candidates import largest
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

TOP = 20


@dataclass(frozen=True, slots=True)
class Choice:
    """A token that could have come at some step."""

    token: Token
    logprob: float  # the model's own, before any sampler
    chance: float  # its share of the draw, after the samplers
    removed_by: str | None  # the sampler that took it out

    @property
    def probability(self) -> float:
        return math.exp(self.logprob)


@dataclass(frozen=True, slots=True)
class StageSummary:
    """What was left after one sampler."""

    name: str
    count: int
    mass: float  # how much of the model's own probability that is
    top: tuple[tuple[int, float], ...] = field(repr=False)  # the best ids, with their shares


@dataclass(frozen=True, slots=True)
class Step:
    """One token of a reply."""

    choice: Choice
    text: str  # what was sent at this step, which may include text held back before
    held: str  # what is held back, because it could still become a stop string
    alternatives: tuple[Choice, ...] = field(repr=False)  # the model's top 20, best first
    samplers: tuple[StageSummary, ...] = field(repr=False)
    forced: bool = False  # picked by the user, not drawn

    @property
    def token(self) -> Token:
        return self.choice.token

    @property
    def logprob(self) -> float:
        return self.choice.logprob

    @property
    def probability(self) -> float:
        return self.choice.probability


def describe_choices(trace: SamplerTrace, ids: Sequence[int], tokenizer: Tokenizer) -> list[Choice]:
    logprobs, chances = log_softmax(trace.start.logits), trace.probabilities
    return [
        Choice(t, float(logprobs[t.id]), float(chances[t.id]), trace.removed_by(t.id))
        for t in tokenizer.tokens(ids)
    ]


def summarise_stages(trace: SamplerTrace) -> tuple[StageSummary, ...]:
    summaries = []
    for stage in trace.stages:
        left = stage.after
        best = largest(left.logits, TOP)
        top = zip(left.ids[best].tolist(), left.probabilities[best].tolist(), strict=True)
        summaries.append(StageSummary(stage.name, len(left), trace.mass(stage), tuple(top)))
    return tuple(summaries)
