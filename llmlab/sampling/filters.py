"""The samplers that take tokens out of the running."""

import numpy as np

from llmlab.sampling.candidates import Candidates


def top_k(candidates: Candidates, k: int) -> Candidates:
    """Keep the `k` likeliest tokens."""
    return candidates.best(k)


def top_p(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Keep the fewest likeliest tokens that together have a probability of `p`."""
    ranked = candidates.best()
    still_short = int(np.searchsorted(np.cumsum(ranked.probabilities), p))
    return ranked.where(slice(max(still_short + 1, min_keep)))  # the one that reaches p stays too


def min_p(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Keep the tokens that are at least `p` times as likely as the best one."""
    floor = candidates.logits.max() + np.log(p)  # a ratio of probabilities is a gap in logits
    kept = candidates.where(candidates.logits >= floor)
    return kept if len(kept) >= min_keep else candidates.best(min_keep)


def top_n_sigma(candidates: Candidates, n: float) -> Candidates:
    """Ban the tokens whose logits are more than `n` standard deviations below the best."""
    floor = candidates.logits.max() - n * candidates.allowed.logits.std(dtype=np.float64)
    return candidates.with_logits(np.where(candidates.logits >= floor, candidates.logits, -np.inf))


def typical(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Like top-p, but start from the tokens that are about as surprising as is to be expected.

    The best token goes if it is too obvious.
    """
    oddness = np.abs(candidates.surprises - candidates.entropy)
    ranked = candidates.where(np.argsort(oddness, kind="stable"))
    still_short = int(np.searchsorted(np.cumsum(ranked.probabilities), p, side="right"))
    return ranked.where(slice(max(still_short + 1, min_keep)))


def tail_free(candidates: Candidates, z: float, min_keep: int = 0) -> Candidates:
    """Cut where the curve of sorted probabilities has done a share `z` of all its bending."""
    ranked = candidates.best()
    bends = np.abs(np.diff(ranked.probabilities, n=2))  # [n - 2]
    if bends.sum() < 1e-6:  # a straight line, give or take rounding, has no tail
        return ranked
    past = np.flatnonzero(np.cumsum(bends) / bends.sum() > z)
    past = past[past >= max(min_keep, 1)]
    return ranked.where(slice(past[0])) if len(past) else ranked


def xtc(candidates: Candidates, threshold: float, min_keep: int = 0) -> Candidates:
    """Exclude the top choices: of the tokens at `threshold` or above, only the weakest stays."""
    ranked = candidates.best()
    removed = int((ranked.probabilities >= threshold).sum()) - 1
    if removed < 1 or len(ranked) - removed < min_keep:
        return ranked
    return ranked.where(slice(removed, None))
