"""The tokens that are still in the running."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bools, Floats, Ints
from llmlab.kernels.numpy.activations import log_softmax, softmax

FEW, GROUPS = 256, 1024


@dataclass(frozen=True, eq=False)
class Candidates:
    """As in llama.cpp, a banned token stays on the list, with a logit of -inf."""

    ids: Ints  # [n]
    logits: Floats  # [n]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def probabilities(self) -> Floats:
        """float64 [n], shared out among these candidates alone."""
        return softmax(self.logits.astype(np.float64))

    @cached_property
    def surprises(self) -> Floats:
        """float64 [n]: minus the log of each probability."""
        return -log_softmax(self.logits.astype(np.float64))

    @cached_property
    def entropy(self) -> float:
        """The surprise to be expected, in nats."""
        return float(self.allowed.probabilities @ self.allowed.surprises)

    @cached_property
    def log_total(self) -> float:
        """A logit, less this, is a log-probability."""
        gaps = self.logits - (top := self.logits.max())
        return float(top) + float(np.log(np.exp(gaps, out=gaps).sum()))

    @property
    def allowed(self) -> "Candidates":
        """Those that are not banned."""
        return self if self.logits.min() > -np.inf else self.where(self.logits > -np.inf)

    def where(self, keep: Bools | Ints | slice) -> "Candidates":
        """Only some of them, chosen as numpy would index an array."""
        return Candidates(self.ids[keep], self.logits[keep])

    def with_logits(self, logits: ArrayLike) -> "Candidates":
        """The same ids, with other scores."""
        return Candidates(self.ids, np.asarray(logits))

    def best(self, count: int | None = None) -> "Candidates":
        """The `count` highest logits, or all, best first. Among equals, the earlier comes first."""
        return self.where(largest(self.logits, len(self) if count is None else count))

    def spread(self, ids: ArrayLike, amounts: ArrayLike) -> Floats:
        """[n]: for each candidate, the sum of the amounts given for its id."""
        totals = np.bincount(np.asarray(ids, int), amounts, minlength=self.ids.max() + 1)
        return totals.astype(np.float64, copy=False)[self.ids]


def largest(values: Floats, count: int) -> Ints:
    """Where the `count` largest values are, largest first, without sorting all of them."""
    if len(values) <= FEW:
        return np.argsort(-values, kind="stable")[:count]
    count, sample = min(count, len(values)), values
    if count < GROUPS // 2 and len(values) > 2 * GROUPS:
        # Any `count` values give a floor for the best `count`. The winners of groups give a high one.
        sample = values[: len(values) // GROUPS * GROUPS].reshape(-1, GROUPS).max(axis=0)
    contenders = np.flatnonzero(values >= np.partition(sample, -count)[-count])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]


def draw(candidates: Candidates, uniform: float) -> int:
    """Lay the probabilities end to end, and take the token that a point in [0, 1) falls on."""
    ends = np.cumsum(candidates.probabilities)
    return int(candidates.ids[np.searchsorted(ends, uniform * ends[-1], side="right")])


@runtime_checkable
class Vocabulary(Protocol):
    """The part of a tokenizer that the samplers use."""

    @property
    def stop_ids(self) -> frozenset[int]: ...
    @property
    def suppressed_ids(self) -> frozenset[int]: ...
    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...
    def encode(
        self,
        text: str,
        add_special: bool,
        parse_special: bool,
        *,
        on_drop: Callable[[str], None] = ...,
    ) -> list[int]: ...
    def decode(self, ids: Iterable[int], special: bool) -> str: ...
