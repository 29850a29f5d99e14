"""The record of one generated token. It keeps a summary of the logits, never all of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from llmlab.sampling.candidates import FEW, largest
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.token import Token

Tokens: TypeAlias = Callable[[Iterable[int]], list[Token]]

TOP = 20  # how many of the likeliest tokens a step keeps
_DETAILS = ("alternatives", "samplers", "stops")


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """A candidate token at one step, with its probability before and after the samplers."""

    token: Token
    logprob: float  # the model's own, before any sampler
    chance: float  # its probability in the draw, after the samplers
    removed_by: str | None  # the sampler that took it out

    @property
    def probability(self) -> float:
        """The model's probability for it, before any sampler."""
        return math.exp(min(self.logprob, 0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self._facts())

    def _facts(self) -> tuple[object, ...]:
        """The fields to compare, with None for NaN, which means "unknown" and would not equal itself."""
        values = (getattr(self, each.name) for each in fields(self))
        return tuple(None if value != value else value for value in values)


@dataclass(frozen=True, slots=True, eq=False)
class StopToken(Choice):
    """A stop token's probability and rank at one step. The likeliest token has rank 1."""

    rank: int  # in the model's own order
    final_rank: int | None  # after the samplers; None if they removed it


@dataclass(frozen=True, slots=True)
class StageSummary:
    """What was left after one sampler."""

    name: str
    setting: str
    count: int
    mass: float  # how much of the model's own probability that is
    top: tuple[tuple[Token, float], ...] = field(repr=False)  # the best 20, and probabilities


Details: TypeAlias = dict[str, tuple[Any, ...]]  # a step's alternatives, samplers and stops


class _FilledLater:
    """Most steps are never looked at. So a step's details may be worked out when one is first read."""

    __slots__ = ("_details",)
    _details: Callable[[], Details]

    def fill_later(self, details: Callable[[], Details]) -> None:
        """Take the details from this function, once they are wanted."""
        object.__setattr__(self, "_details", details)
        for name in _DETAILS:
            object.__delattr__(self, name)

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            """Python calls this only for an attribute that has no value."""
            for each, value in self._details().items() if name in _DETAILS else ():
                object.__setattr__(self, each, value)
            if name in _DETAILS:
                object.__setattr__(self, "_details", dict)  # which lets the trace go
            return object.__getattribute__(self, name)


@dataclass(frozen=True, slots=True)
class Step(_FilledLater):
    """One token of a reply."""

    choice: Choice
    text: str  # what was sent at this step, which may include text held back before
    held: str  # what is held back, because it could still become a stop string
    alternatives: tuple[Choice, ...] = field(repr=False)  # the model's top 20, best first
    samplers: tuple[StageSummary, ...] = field(repr=False)
    stops: tuple[StopToken, ...] = field(repr=False)  # likeliest first, and at most 20
    forced: bool = False  # picked by the user, not drawn
    # The state of the user's own samplers after this step.
    states: Mapping[Any, Any] = field(
        default_factory=dict, repr=False, compare=False, metadata={"saved": False}
    )
    mean_p: float | None = field(default=None, repr=False)  # adaptive_p's state after it
    drafted: bool = field(default=False, repr=False, compare=False)  # a draft had guessed it

    @property
    def token(self) -> Token:
        """The token that was chosen."""
        return self.choice.token

    @property
    def logprob(self) -> float:
        """The model's log-probability for that token, before any sampler."""
        return self.choice.logprob

    @property
    def probability(self) -> float:
        """The model's probability for that token, before any sampler."""
        return self.choice.probability

    @property
    def is_reported(self) -> bool:
        """Whether the step came from a server, which does not report what the samplers did."""
        return math.isnan(self.choice.chance)

    @property
    def stop_probability(self) -> float:
        """The model's total probability for the stop tokens, before any sampler."""
        if self.is_reported and not self.stops:
            return math.nan
        return min(sum(stop.probability for stop in self.stops), 1.0)

    @property
    def stop_chance(self) -> float:
        """The stop tokens' total probability in the draw, after the samplers."""
        return math.nan if self.is_reported else min(sum(stop.chance for stop in self.stops), 1.0)

    @property
    def stop_overtaken_by(self) -> str | None:
        """The sampler that took the lead from a stop token, if one led before the samplers and not after."""
        ids = {stop.token.id for stop in self.stops}
        if not self.stops or self.stops[0].rank > 1:
            return None
        leads = [any(token.id in ids for token, _ in stage.top[:1]) for stage in self.samplers]
        return next((s.name for i, s in enumerate(self.samplers) if not any(leads[i:])), None)

    def pushed_down_by(self, choice: Choice) -> str | None:
        """The sampler that lowered a token's probability most without removing it, if any did."""
        culprit, worst, before = None, 0.99, choice.probability  # a fall of under 1% is no push
        for stage in takewhile(lambda stage: stage.name != choice.removed_by, self.samplers):
            shares = dict(stage.top)
            after = shares.get(choice.token, min(shares.values(), default=1))  # or less than that
            # Temperature lowers every token but the leaders, and never changes their order.
            if stage.name != "temperature" and after < worst * before:
                culprit, worst = stage.name, after / before
            before = shares.get(choice.token, 0.0)
        return culprit


def describe(trace: SamplerTrace, id: int, tokens: Tokens) -> tuple[Choice, Callable[[], Details]]:
    """The chosen token, and a function for the step's details. That does not hold on to the logits."""
    logits, first = trace.logits, trace.stages[0] if trace.stages else None
    # Our own top_k has ranked them already. A user's sampler of that name has no setting.
    is_ranked = first and first.name == "top_k" and first.setting and len(first.after) >= TOP
    best = (first.after.ids[:TOP] if first and is_ranked else largest(logits, TOP)).tolist()
    stops = sorted(sorted(trace.inputs.stop_ids or ()), key=lambda stop: -logits[stop])[:TOP]
    ranks = [1 + int(np.count_nonzero(logits > logits[stop])) for stop in stops]
    is_small = first and first.mask is None and len(first.after) <= FEW
    small = trace.narrowed([id, *best, *stops]) if is_small else trace

    def details() -> Details:
        return {
            "alternatives": tuple(describe_choices(small, best, tokens)),
            "samplers": summarise_stages(small, tokens),
            "stops": tuple(
                map(partial(_as_stop, small), describe_choices(small, stops, tokens), ranks)
            ),
        }

    [choice] = describe_choices(trace, [id], tokens)
    if is_small:
        return choice, details
    now = details()  # since the trace is too large to keep
    return choice, lambda: now


def describe_choices(trace: SamplerTrace, ids: Sequence[int], tokens: Tokens) -> list[Choice]:
    if not ids:
        return []
    logprobs, chances = trace.logprobs(ids).tolist(), trace.chances(ids).tolist()
    return list(map(Choice, tokens(ids), logprobs, chances, trace.removers(ids)))


def _as_stop(trace: SamplerTrace, choice: Choice, rank: int) -> StopToken:
    ahead = int(np.count_nonzero(trace.final.probabilities > choice.chance))
    facts = (choice.token, choice.logprob, choice.chance, choice.removed_by)
    return StopToken(*facts, rank, None if choice.removed_by else 1 + ahead)


def summarise_stages(trace: SamplerTrace, tokens: Tokens) -> tuple[StageSummary, ...]:
    summaries = []
    for stage in trace.stages:
        left = stage.after
        best = largest(left.logits, min(TOP, len(stage.kept)))
        if stage.mask is None:
            shares = left.probabilities[best]
        else:  # it may keep most of the vocabulary, so this spares a softmax
            shares = np.exp(np.minimum(left.logits[best].astype(np.float64) - left.log_total, 0))
        top = zip(tokens(left.ids[best].tolist()), shares.tolist(), strict=True)
        summaries.append(
            StageSummary(stage.name, stage.setting, len(stage.kept), trace.mass(stage), tuple(top))
        )
    return tuple(summaries)
