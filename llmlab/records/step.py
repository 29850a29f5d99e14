"""The record of one generated token. It keeps a summary of the logits, never all of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from llmlab.sampling.candidates import largest
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.token import Token

Tokens: TypeAlias = Callable[[Iterable[int]], list[Token]]

TOP = 20


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """A token that could have come at some step."""

    token: Token
    logprob: float  # the model's own, before any sampler
    chance: float  # its share of the draw, after the samplers
    removed_by: str | None  # the sampler that took it out

    @property
    def probability(self) -> float:
        """What the model gave it, before any sampler."""
        return math.exp(min(self.logprob, 0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self._facts())

    def _facts(self) -> tuple[object, ...]:
        """NaN stands for "unknown", and would not equal itself."""
        values = (getattr(self, each.name) for each in fields(self))
        return tuple(None if value != value else value for value in values)


@dataclass(frozen=True, slots=True, eq=False)
class StopToken(Choice):
    """How near one stop token came. The likeliest token has rank 1."""

    rank: int  # in the model's own order
    final_rank: int | None  # after the samplers; None if they removed it


@dataclass(frozen=True, slots=True)
class StageSummary:
    """What was left after one sampler."""

    name: str
    setting: str
    count: int
    mass: float  # how much of the model's own probability that is
    top: tuple[tuple[Token, float], ...] = field(repr=False)  # the best 20, with their shares


@dataclass(frozen=True, slots=True)
class Step:
    """One token of a reply."""

    choice: Choice
    text: str  # what was sent at this step, which may include text held back before
    held: str  # what is held back, because it could still become a stop string
    alternatives: tuple[Choice, ...] = field(repr=False)  # the model's top 20, best first
    samplers: tuple[StageSummary, ...] = field(repr=False)
    stops: tuple[StopToken, ...] = field(repr=False)  # likeliest first, and at most 20
    forced: bool = False  # picked by the user, not drawn
    # What the user's own samplers remembered after it.
    states: Mapping[Any, Any] = field(
        default_factory=dict, repr=False, compare=False, metadata={"saved": False}
    )

    @property
    def token(self) -> Token:
        """The one that was taken."""
        return self.choice.token

    @property
    def logprob(self) -> float:
        """What the model gave it, before any sampler."""
        return self.choice.logprob

    @property
    def probability(self) -> float:
        """The same, as a share."""
        return self.choice.probability

    @property
    def is_reported(self) -> bool:
        """Whether it is a server's account, which knows nothing of the samplers."""
        return math.isnan(self.choice.chance)

    @property
    def stop_probability(self) -> float:
        """What the model gave the stop tokens together."""
        if self.is_reported and not self.stops:
            return math.nan
        return min(sum(stop.probability for stop in self.stops), 1.0)

    @property
    def stop_chance(self) -> float:
        """Their share of the draw, after the samplers."""
        return math.nan if self.is_reported else min(sum(stop.chance for stop in self.stops), 1.0)

    @property
    def stop_overtaken_by(self) -> str | None:
        """If a stop token led before the samplers and none did after, the stage that did that."""
        ids = {stop.token.id for stop in self.stops}
        if not self.stops or self.stops[0].rank > 1:
            return None
        leads = [any(token.id in ids for token, _ in stage.top[:1]) for stage in self.samplers]
        return next((s.name for i, s in enumerate(self.samplers) if not any(leads[i:])), None)

    def pushed_down_by(self, choice: Choice) -> str | None:
        """Of the stages that a token survived, the one that cut its share most, if any did."""
        culprit, worst, before = None, 0.99, choice.probability  # a fall of under 1% is no push
        for stage in takewhile(lambda stage: stage.name != choice.removed_by, self.samplers):
            shares = dict(stage.top)
            after = shares.get(choice.token, min(shares.values(), default=1))  # or less than that
            # Temperature lowers every token but the leaders, and never changes their order.
            if stage.name != "temperature" and after < worst * before:
                culprit, worst = stage.name, after / before
            before = shares.get(choice.token, 0.0)
        return culprit


def describe_choices(trace: SamplerTrace, ids: Sequence[int], tokens: Tokens) -> list[Choice]:
    logprobs, chances = trace.logprobs(ids).tolist(), trace.chances(ids).tolist()
    return list(map(Choice, tokens(ids), logprobs, chances, trace.removers(ids)))


def describe_stops(trace: SamplerTrace, tokens: Tokens) -> tuple[StopToken, ...]:
    if not trace.inputs.stop_ids:
        return ()
    ids = trace.start.where(np.array(sorted(trace.inputs.stop_ids))).best(TOP).ids.tolist()
    stops = []
    for choice in describe_choices(trace, ids, tokens):
        rank = 1 + int(np.count_nonzero(trace.logits > trace.logits[choice.token.id]))
        ahead = int(np.count_nonzero(trace.final.probabilities > choice.chance))
        facts = (choice.token, choice.logprob, choice.chance, choice.removed_by)
        stops.append(StopToken(*facts, rank, None if choice.removed_by else 1 + ahead))
    return tuple(stops)


def summarise_stages(trace: SamplerTrace, tokens: Tokens) -> tuple[StageSummary, ...]:
    summaries = []
    for stage in trace.stages:
        left = stage.after
        best = largest(left.logits, min(TOP, len(stage.kept)))
        top = zip(tokens(left.ids[best].tolist()), left.probabilities[best].tolist(), strict=True)
        summaries.append(
            StageSummary(stage.name, stage.setting, len(stage.kept), trace.mass(stage), tuple(top))
        )
    return tuple(summaries)
