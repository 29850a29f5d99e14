"""How sure an accuracy is, and whether a difference between two is more than noise."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from llmlab.arrays import Bools

LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
SHUFFLES = 2000


def interval(right: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval, which holds for few items too, and near 0 or 1."""
    if not n:
        return math.nan, math.nan
    middle, total = right + _Z**2 / 2, n + _Z**2
    half = _Z * math.sqrt(right * (n - right) / n + _Z**2 / 4)
    return max((middle - half) / total, 0.0), min((middle + half) / total, 1.0)


def paired_p(wins: int, losses: int) -> float:
    """McNemar's exact test. If two formats are as good, each item on which they differ is a coin toss."""
    n = wins + losses
    tail = (
        math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)
        for k in range(min(wins, losses) + 1)
    )
    return min(2 * sum(map(math.exp, tail)), 1.0)


def corrected(ps: Sequence[float]) -> list[float]:
    """Holm's correction. Among many tests, some small p-value is to be expected by chance."""
    order = np.argsort(ps, kind="stable")
    raised = np.maximum.accumulate(np.array(ps)[order] * np.arange(len(ps), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()


def spread_by_chance(correct: Bools) -> tuple[float, float]:  # [formats, items]
    """The gap between the best and worst format that chance alone gives, and the real gap's p-value.

    If the format did not matter, each item's outcomes could be dealt out among the formats at random.
    """
    flips = correct[:, correct.any(axis=0) & ~correct.all(axis=0)]
    random = np.random.default_rng(0)
    gaps = np.array([np.ptp(random.permuted(flips, axis=0).sum(axis=1)) for _ in range(SHUFFLES)])
    as_wide = np.count_nonzero(gaps >= np.ptp(flips.sum(axis=1)))
    return float(gaps.mean() / correct.shape[1]), (as_wide + 1) / (SHUFFLES + 1)
