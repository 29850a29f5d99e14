"""The tokens that are still in the running."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmlab.arrays import Bools, Floats, Ints
from llmlab.ops.activations import softmax


@dataclass(frozen=True, eq=False)
class Candidates:
    ids: Ints  # [n]
    logits: Floats  # [n]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def probabilities(self) -> Floats:
        """float64 [n], shared out among these candidates alone."""
        return softmax(self.logits.astype(np.float64))

    def where(self, keep: Bools | Ints | slice) -> "Candidates":
        return Candidates(self.ids[keep], self.logits[keep])

    def best(self, count: int) -> "Candidates":
        """The `count` highest logits, best first. Among equals, the earlier one comes first."""
        return self.where(largest(self.logits, count))


def largest(values: Floats, count: int) -> Ints:
    """Where the `count` largest values are, largest first, without sorting all of them."""
    count = min(count, len(values))
    contenders = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]
