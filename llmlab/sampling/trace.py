"""The record of what each sampler did to one step's logits."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.sampling.candidates import Candidates


@dataclass(frozen=True, eq=False)
class Stage:
    """One sampler's turn: the candidates that it was given, and those that it passed on."""

    name: str
    before: Candidates = field(repr=False)
    after: Candidates = field(repr=False)

    @property
    def kept(self) -> Ints:
        """The ids that are still in the running."""
        return self.after.ids

    @cached_property
    def removed(self) -> Ints:
        """The ids that this stage took out."""
        return np.setdiff1d(self.before.ids, self.after.ids, assume_unique=True)


@dataclass(frozen=True, eq=False)
class SamplerTrace:
    """What `Sampling.apply` gives."""

    start: Candidates = field(repr=False)  # the whole vocabulary, as the model scored it
    stages: tuple[Stage, ...]

    @property
    def final(self) -> Candidates:
        return self.stages[-1].after if self.stages else self.start

    @cached_property
    def probabilities(self) -> Floats:
        """[vocabulary]: what the draw is made from. A token that was removed has 0."""
        probabilities = np.zeros(len(self.start))
        probabilities[self.final.ids] = self.final.probabilities
        return probabilities

    def mass(self, stage: Stage) -> float:
        """How much of the model's own probability is still in the running after `stage`."""
        return float(self.start.probabilities[stage.kept].sum())

    def removed_by(self, id: int) -> str | None:
        """The name of the stage that took a token out, if one did."""
        return next((stage.name for stage in self.stages if id not in stage.kept), None)
