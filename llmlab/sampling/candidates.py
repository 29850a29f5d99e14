"""The candidate tokens that the samplers narrow down, and the draw that picks one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bools, Floats, Ints
from llmlab.kernels.numpy.activations import log_softmax, softmax

FEW = 256  # up to this many values, the plain way is the quickest
GROUPS = 1024  # how many groups `largest` splits a long row into


@dataclass(frozen=True, eq=False)
class Candidates:
    """Token ids with their logits. As in llama.cpp, a banned token stays, with a logit of -inf."""

    ids: Ints  # [n]
    logits: Floats  # [n]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def probabilities(self) -> Floats:
        """float64 [n]: the softmax over these candidates alone."""
        return softmax(self.logits.astype(np.float64))

    @cached_property
    def surprises(self) -> Floats:
        """float64 [n]: minus the log of each probability."""
        return -log_softmax(self.logits.astype(np.float64))

    @cached_property
    def entropy(self) -> float:
        """The expected surprise, in nats."""
        return float(self.allowed.probabilities @ self.allowed.surprises)

    @cached_property
    def log_total(self) -> float:
        """The log-sum-exp of the logits. Subtract it from a logit to get a log-probability."""
        gaps = self.logits - (top := self.logits.max())
        return float(top) + float(np.log(np.exp(gaps, out=gaps).sum()))

    @property
    def allowed(self) -> "Candidates":
        """The candidates that are not banned."""
        return self if self.logits.min() > -np.inf else self.where(self.logits > -np.inf)

    def where(self, keep: Bools | Ints | slice) -> "Candidates":
        """A subset, chosen by a mask, indices or a slice."""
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
    """The indices of the `count` largest values, largest first, found without a full sort."""
    if len(values) <= FEW:
        return np.argsort(-values, kind="stable")[:count]
    count, sample = min(count, len(values)), values
    if count < GROUPS // 2 and len(values) > 2 * GROUPS:
        # Any `count` values give a lower bound on the top `count`. Group maxima give a tight one.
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
