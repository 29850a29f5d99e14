"""How sure an accuracy is, and whether a difference between two is more than noise."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from llmlab.arrays import Bools

LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
DRAWS = 1000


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


def spread_by_chance(correct: Bools) -> float:  # [formats, items]
    """The mean gap from the best format to the worst that the luck of the items alone would give.

    Each format's own accuracy is taken away, and the items are drawn again and again (a bootstrap).
    """
    centred, items = correct - correct.mean(axis=1, keepdims=True), correct.shape[1]
    random = np.random.default_rng(0)
    draws = (np.bincount(random.integers(items, size=items), minlength=items) for _ in range(DRAWS))
    return float(np.mean([np.ptp(centred @ counts) for counts in draws]) / items)
