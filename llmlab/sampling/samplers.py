"""One short function for each sampler. Each takes candidates and gives candidates."""

import numpy as np

from llmlab.sampling.candidates import Candidates


def top_k(candidates: Candidates, k: int) -> Candidates:
    """Keep the `k` likeliest tokens."""
    return candidates.best(k)


def top_p(candidates: Candidates, p: float) -> Candidates:
    """Keep the fewest likeliest tokens that together have a probability of `p`."""
    ranked = candidates.best(len(candidates))
    still_short = int(np.searchsorted(np.cumsum(ranked.probabilities), p))
    return ranked.where(slice(still_short + 1))  # the token that reaches p stays too


def min_p(candidates: Candidates, p: float) -> Candidates:
    """Keep the tokens that are at least `p` times as likely as the best one."""
    floor = candidates.logits.max() + np.log(p)  # a ratio of probabilities is a gap in logits
    return candidates.where(candidates.logits >= floor)


def temperature(candidates: Candidates, t: float) -> Candidates:
    """Sharpen the distribution (`t` below 1) or flatten it (above 1). At 0 only the best stays."""
    if t == 0:
        return candidates.best(1)
    gaps = candidates.logits.astype(np.float64) - candidates.logits.max()
    with np.errstate(over="ignore"):  # a tiny t sends the others to -inf, which is right
        return Candidates(candidates.ids, gaps / t)


def draw(candidates: Candidates, uniform: float) -> int:
    """Lay the probabilities end to end, and take the token that a point in [0, 1) falls on."""
    ends = np.cumsum(candidates.probabilities)
    return int(candidates.ids[np.searchsorted(ends, uniform * ends[-1], side="right")])
