"""The inputs of one step's samplers, and the record of what each of them did."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from llmlab.arrays import Bools, Floats, Ints
from llmlab.checks import check_count
from llmlab.sampling.candidates import FEW, Candidates, Vocabulary
from llmlab.sampling.settings import SamplerSettings


@dataclass(frozen=True, eq=False)
class Mask:
    """The tokens that a grammar or a reasoning budget allows at one step."""

    name: str
    setting: str
    allowed: Bools = field(repr=False)  # [vocabulary]


@dataclass(frozen=True, eq=False)
class SamplerInputs:
    """What the samplers need to know about a step, beyond its logits and their settings."""

    history: Sequence[int]  # the prompt, then the reply so far
    vocabulary: Vocabulary | None = None
    stop_ids: frozenset[int] | None = None  # None if they are not known
    negative_logits: Floats | None = None  # [vocabulary], after the negative prompt
    mu: float | None = None  # Mirostat's ceiling; None before its first step
    # The state of the user's own samplers after the previous step, by name and occurrence.
    states: Mapping[tuple[str, int], dict[Any, Any]] = field(default_factory=dict)
    masks: tuple[Mask, ...] = ()
    mean_p: float | None = None  # adaptive_p's moving mean; None before its first step

    def recent(self, count: int) -> Sequence[int]:
        """The last `count` ids, or all of them for -1."""
        return self.history if count < 0 else self.history[max(0, len(self.history) - count) :]

    def uniforms(self, seed: int | None) -> tuple[float, float]:
        """Two numbers in [0, 1): one for the draw, and one for XTC.

        They depend on the seed and the position alone, so any step can be worked out again.
        """
        for_draw, for_xtc = np.random.default_rng([seed or 0, len(self.history)]).random(2)
        return for_draw, for_xtc

    def generator(self, seed: int | None, stage: tuple[str, int]) -> np.random.Generator:
        """A random generator for a user's own sampler, seeded by position so that it can be replayed."""
        name, count = stage
        return np.random.default_rng([seed or 0, len(self.history), count, *name.encode()])


@dataclass(frozen=True, eq=False)
class Stage:
    """What one sampler did: the candidates that it was given, and those that it passed on."""

    name: str
    setting: str
    before: Candidates = field(repr=False)
    after: Candidates = field(repr=False)
    mask: Bools | None = field(default=None, repr=False)  # [vocabulary], if it applied one

    @cached_property
    def kept(self) -> Ints:
        """The ids that are still in the running."""
        return self.after.allowed.ids

    @cached_property
    def removed(self) -> Ints:
        """The ids that this stage took out."""
        return np.setdiff1d(self.before.allowed.ids, self.kept, assume_unique=True)


@dataclass(frozen=True, eq=False)
class SamplerTrace:
    """What each sampler did to one step's logits, as `Sampling.apply` gives it."""

    sampling: SamplerSettings
    stages: tuple[Stage, ...]
    start: Candidates = field(repr=False)  # the whole vocabulary, as the model scored it
    inputs: SamplerInputs = field(repr=False)
    states: Mapping[tuple[str, int], dict[Any, Any]] = field(repr=False)  # for the next step
    size: int = field(repr=False)  # of the vocabulary

    @property
    def logits(self) -> Floats:
        """[vocabulary]: the logits before any sampler."""
        return self.start.logits

    @property
    def final(self) -> Candidates:
        """The candidates that the draw is made from."""
        return self.stages[-1].after if self.stages else self.start

    @cached_property
    def probabilities(self) -> Floats:
        """[vocabulary]: the probabilities after all the samplers. A token that was removed has 0."""
        probabilities = np.zeros(len(self.start))
        probabilities[self.final.ids] = self.final.probabilities
        return probabilities

    def logprobs(self, ids: Ints | Sequence[int]) -> Floats:
        """The model's log-probabilities for `ids`, before any sampler."""
        places = ids if len(self.start) == self.size else np.searchsorted(self.start.ids, ids)
        return np.minimum(self.logits[places].astype(np.float64) - self.start.log_total, 0)

    def narrowed(self, ids: Sequence[int]) -> "SamplerTrace":
        """A small trace that knows only these ids, and those that the first stage kept."""
        known = {*ids, *self.stages[0].after.ids.tolist()}
        start = before = self.start.where(np.array(sorted(known)))
        vars(start)["log_total"] = self.start.log_total  # that of the whole vocabulary
        stages = []
        for stage in self.stages:  # copied, since a slice would keep the whole of its array alive
            after = Candidates(stage.after.ids.copy(), stage.after.logits.copy())
            stages.append(Stage(stage.name, stage.setting, before, after))
            before = after
        return SamplerTrace(self.sampling, tuple(stages), start, SamplerInputs(()), {}, self.size)

    def mass(self, stage: Stage) -> float:
        """How much of the model's own probability is still in the running after `stage`."""
        if len(stage.kept) == self.size:
            return 1.0
        if stage.mask is not None:  # masks come first, so the logits are still the model's
            return min(math.exp(stage.after.log_total - self.start.log_total), 1.0)
        return min(float(np.exp(self.logprobs(stage.kept)).sum()), 1.0)

    def chances(self, ids: Sequence[int]) -> Floats:
        """`probabilities[ids]`, without making a row for the whole vocabulary."""
        found = self.final.ids == np.array(ids)[:, None]  # [ids, candidates]
        return self.final.probabilities[found.argmax(axis=1)] * found.any(axis=1)

    def removed_by(self, id: int) -> str | None:
        """The name of the stage that took a token out, if one did."""
        check_count("id", id, high=len(self.start) - 1)
        return self.removers([id])[0]

    def removers(self, ids: Sequence[int]) -> list[str | None]:
        """For each id, the stage that took it out, if one did."""
        names: dict[int, str] = {}
        for stage in reversed(self.stages):
            names |= dict.fromkeys(set(ids) - _among(stage, ids), stage.name)
        return [names.get(id) for id in ids]


def _among(stage: Stage, ids: Sequence[int]) -> set[int]:
    """A set that includes whichever of `ids` a stage kept. A short list is quicker to take whole."""
    if stage.mask is not None:
        return {id for id in ids if stage.mask[id]}
    kept = stage.kept
    return set((kept if len(kept) <= FEW else kept[np.isin(kept, ids, kind="table")]).tolist())
