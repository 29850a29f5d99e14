"""Context shift: when the cache is full, forget the middle of the sequence and go on."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmlab.arrays import Ints
from llmlab.checks import check_count
from llmlab.errors import InputError


@dataclass(frozen=True)
class Shift:
    """One context shift that happened."""

    step: int  # the first token that was chosen after it
    kept: int  # tokens at the start, which stayed
    discarded: int  # tokens after those, which went


@dataclass(frozen=True)
class ShiftRule:
    """When a cache shifts, and what it throws out."""

    size: int  # a cache with this many entries shifts before it takes another
    keep: int
    discard: int
    # A user's own rule, in place of those two. It is given the positions held, and picks those to keep.
    evict: Callable[[Ints], Any] | None = field(
        default=None, compare=False, metadata={"saved": False}
    )

    def __post_init__(self) -> None:
        check_count("n_discard", self.discard, low=1, high=self.size - self.keep)

    def cuts(self, positions: Ints) -> list[tuple[int, int]]:
        """The stretches to throw out of a full cache, the last first. Each is (start, length)."""
        if self.evict is None:
            return [(self.keep, self.discard)]
        kept = np.asarray(self.evict(positions.copy()))
        is_mask = kept.dtype == bool and kept.shape == positions.shape
        is_some = kept.ndim == 1 and kept.dtype != bool and np.isin(kept, positions).all()
        goes = ~kept if is_mask else ~np.isin(positions, kept) if is_some else None
        if goes is None or not goes.any():
            said = f"returned {reprlib.repr(kept.tolist())}" if goes is None else "kept them all"
            raise InputError(
                f"The rule evict is given {len(positions):,} positions. It must return some of them, but "
                f"not all, or a mask of those to keep. It {said}."
            )
        edges = np.flatnonzero(np.diff(goes, prepend=False, append=False)).reshape(-1, 2)
        return [(start, end - start) for start, end in edges.tolist()[::-1]]

    def shifts(self, prompt_length: int, steps: int) -> tuple[Shift, ...]:
        first = self.size - prompt_length + 1
        return tuple(
            Shift(step, self.keep, self.discard) for step in range(first, steps, self.discard)
        )


def shift_rule(
    n_ctx: int, prompt_length: int, fixed: int, n_keep: int, n_discard: int
) -> ShiftRule:
    """llama-server's rule. The `fixed` tokens (BOS and any shared prefix) stay as well as `n_keep`."""
    check_count("n_keep", n_keep, low=-1)
    check_count("n_discard", n_discard)
    wanted = prompt_length if n_keep == -1 else fixed + int(n_keep)
    keep = max(0, min(wanted, n_ctx - 4))
    rest = n_ctx - 1 - keep
    return ShiftRule(n_ctx - 1, keep, min(int(n_discard), rest) or max(rest // 2, 1))
